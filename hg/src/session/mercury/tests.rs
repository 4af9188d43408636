//! The bytes here were recorded from Mercury 2.3.1 and 2.4.1 with Margo 0.24, over `ofi+tcp`.

use petasos_bulk::{RemoteRead, Typed};
use petasos_na::provider::Label;
use petasos_na::{Error, ErrorKind};

use super::headers::{self, Reply};
use super::rig::{ADD, Rig, TASK, fuzz_mercury};
use super::sender::read_overflow;
use crate::dialect::Dialect;
use crate::limits::Limits;
use crate::rpc::Rpc;

fn hex(text: &str) -> Vec<u8> {
    (0..text.len() / 2).map(|at| u8::from_str_radix(&text[2 * at..][..2], 16).unwrap()).collect()
}

fn rig() -> Rig {
    Rig::new(Limits::default())
}

fn last_message(rig: &Rig) -> &[u8] {
    &rig.wire.0.last().unwrap()[size_of::<Label>()..]
}

/// For each build: its server's answer to our first question; and `add(50, -8)` at provider 7, as its
/// client asks that and as its server answers.
const BUILDS: [[&str; 3]; 7] = [
    // 2.4.1 without checksums.
    [
        "0000000000000000000000000000000002000000",
        "d705c8c9c5c800000007000000000000ffff00000000000032000000f8ffffff",
        "00000000000000000000000000000000000000002a000000",
    ],
    // 2.4.1 with them, at the levels `rpc_payload`, `rpc_headers` and `none`.
    [
        "00800000848100000000000000000000f700684602000000",
        "d705c8c9c5c80000000780005c2900006944e5bcffff00000000000032000000f8ffffff",
        "00800000848100000000000000000000122ee666000000002a000000",
    ],
    [
        "008000008481000000000000000000000000000002000000",
        "d705c8c9c5c80000000780005c29000000000000ffff00000000000032000000f8ffffff",
        "0080000084810000000000000000000000000000000000002a000000",
    ],
    [
        "008000000000000000000000000000000000000002000000",
        "d705c8c9c5c80000000780000000000000000000ffff00000000000032000000f8ffffff",
        "0080000000000000000000000000000000000000000000002a000000",
    ],
    // 2.3.1 with them, at the same.
    [
        "00000000000000000000000000000000f700684602000000",
        "d705c8c9c5c8000000070000631a00006944e5bcffff00000000000032000000f8ffffff",
        "00000000000000000000000000000000122ee666000000002a000000",
    ],
    [
        "000000000000000000000000000000000000000002000000",
        "d705c8c9c5c8000000070000631a000000000000ffff00000000000032000000f8ffffff",
        "0000000000000000000000000000000000000000000000002a000000",
    ],
    [
        "000000000000000000000000000000000000000002000000",
        "d705c8c9c5c80000000700000000000000000000ffff00000000000032000000f8ffffff",
        "0000000000000000000000000000000000000000000000002a000000",
    ],
];

/// We fill in each checksum that a peer might check. So our bytes are those of a build that checks all.
const STRICTEST: [usize; 7] = [0, 1, 1, 1, 4, 4, 4];

/// `sum(1, 98, handle)` of 100 bytes of 3, which come with it. 2.4.1.
const EAGER: &str = "d7051c8857ad0000ffff000000000000ffff00000000000001000000000000006200000000000000bc00000000\
     0000006400000000000000010000000500000010eb32e916560000640000000000000030000000000000005700\
     00000000000064000000000000000100000000000000010000000000000010eb32e91656000064000000000000\
     000303030303030303030303030303030303030303030303030303030303030303030303030303030303030303\
     030303030303030303030303030303030303030303030303030303030303030303030303030303030303030303\
     0303030303030303030303";

/// `sum(1, 70999, handle)` of three segments, bound to their owner. 2.3.1 with checksums.
const BOUND: &str = "d7051c8857ad0000ffff00000000000000000000ffff0000000000000100000000000000571501000000000019\
     0100000000000059150100000000000300000021000000c055cfdaba550000e803000000000000404dcfdaba55\
     000001000000000000003000d0daba550000701101000000000030000000000000003000000000000000300000\
     00000000006400000000000000e80300000000000001000000000000000100000000000000c055cfdaba550000\
     e8030000000000006500000000000000010000000000000001000000000000000100000000000000404dcfdaba\
     550000010000000000000066000000000000007011010000000000010000000000000001000000000000003000\
     d0daba550000701101000000000028000000000000001800000000000000100000000000000002008a897f0000\
     010000000000000000000000000000000000";

/// A request of 4,061 bytes, which overflows. 2.3.1 with checksums.
const OVERFLOW: &str = "d705e1fdae520000ffff010000000000000000005800000000000000dd0f000000000000010000000100000000\
     70cfdaba550000dd0f00000000000030000000000000000100000000000000dd0f000000000000010000000000\
     000001000000000000000070cfdaba550000dd0f000000000000";

#[test]
fn ids_are_those_of_margo_thallium_and_mercury() {
    let id = |rpc: Rpc<(), ()>| rpc.alias().id;
    assert_eq!(id(Rpc::new("add").service(7)), 0xc8c9_c5c8_0000_0007);
    assert_eq!(id(Rpc::new("call_back")), 0x2217_d848_0000_ffff);
    assert_eq!(id(Rpc::new("__shutdown__")), 0x788d_d320_0000_ffff);
    assert_eq!(id(Rpc::new("count").dialect(Dialect::Thallium)), 0xd055_c1f2_0000_0000);
    assert_eq!(id(Rpc::new("length").dialect(Dialect::Mercury)), 0x0b2d_eac7);
}

#[test]
fn client_of_each_build_gets_the_bytes_that_its_server_sends() {
    for ([_, request, reply], strictest) in BUILDS.into_iter().zip(STRICTEST) {
        let mut rig = rig();
        rig.receive(Label::UNEXPECTED, 9, &hex(request));
        let call = rig.requests.pop().unwrap();
        assert_eq!(call.arguments(), Ok((50, -8)));
        rig.answer(call, Ok(42));
        let expected = if request[24..28] == *"0000" { reply } else { BUILDS[strictest][2] };
        assert_eq!((rig.last_tag(), last_message(&rig)), (9, &hex(expected)[..]), "{request}");
    }
}

#[test]
fn server_of_each_build_gets_the_bytes_that_its_client_sends() {
    for ([identity, _, reply], strictest) in BUILDS.into_iter().zip(STRICTEST) {
        let mut rig = rig();
        rig.call(ADD, &(50, -8));
        rig.receive(Label::EXPECTED, rig.last_tag(), &hex(identity));
        assert_eq!(last_message(&rig), hex(BUILDS[strictest][1]), "{identity}");
        rig.receive(Label::EXPECTED, rig.last_tag() + 4096, &hex(reply));
        assert!(rig.results.is_empty(), "a reply with another tag was taken");
        rig.receive(Label::EXPECTED, rig.last_tag(), &hex(reply));
        assert_eq!(rig.results.pop().unwrap().unwrap()[..], [0, 42, 0, 0, 0]);
    }
}

#[test]
fn unknown_rpc_is_refused_as_mercury_does_and_that_shows_the_layout() {
    let refusals = [(0, format!("02{}", "00".repeat(23))), (6, format!("02{}", "00".repeat(31)))];
    for (build, refusal) in refusals {
        let (mut rig, mut request) = (rig(), hex(BUILDS[build][1]));
        request[2] = 1;
        rig.receive(Label::UNEXPECTED, 1, &request);
        assert_eq!(last_message(&rig), hex(&refusal));
        assert_eq!(Reply::layout_of_identity(&hex(&refusal)).unwrap().long, build == 6);
    }
}

#[test]
fn request_without_margo_has_long_headers_if_the_setting_says_so() {
    for (checksums, padding) in [(false, 4), (true, 8)] {
        let mut rig = rig();
        rig.cx.mercury_checksums = checksums;
        let zeros = "00".repeat(padding);
        let request = format!("d705000000000b2deac70000{zeros}0400000000000000616263000000");
        rig.receive(Label::UNEXPECTED, 1, &hex(&request));
        assert_eq!(rig.requests[0].arguments(), Ok("abc".to_owned()));
    }
}

#[test]
fn request_that_a_handler_made_shows_its_layout_too() {
    for (padding, long) in [("00000000", false), ("0000000000000000", true)] {
        let request = hex(&format!("d705c8c9c5c8000000070000{padding}ffff000048d8172232000000"));
        assert_eq!(headers::Request::read(&request, !long).unwrap().0.layout.long, long);
    }
}

#[test]
fn handles_have_their_data_their_owner_and_their_length() {
    let mut rig = rig();
    [EAGER, BOUND].iter().for_each(|it| rig.receive(Label::UNEXPECTED, 1, &hex(it)));
    let [eager, bound] =
        [0, 1].map(|it| rig.requests[it].arguments::<(u64, u64, RemoteRead)>().unwrap().2);
    assert_eq!(eager.as_handle().carried(TASK), Some(&[3; 100][..]));
    let owner = bound.as_handle().descriptor().unwrap().owner().unwrap();
    let owner = petasos_providers::read_mercury_name(owner).unwrap();
    assert_eq!((bound.len(), owner.to_string()), (71_001, "127.0.0.1:35465".into()));

    let message = hex(OVERFLOW);
    let (request, body) = headers::Request::read(&message, false).unwrap();
    assert!(request.layout.long && request.framing.overflows);
    assert_eq!(read_overflow(body, &rig.cx).unwrap().1, 4061);
}

#[test]
fn wrong_checksums_run_no_handler_and_yield_no_reply() {
    let [identity, request, reply] = BUILDS[1].map(hex);
    for at in [5, 13, 17, 30] {
        let (mut rig, mut damaged) = (rig(), request.clone());
        damaged[at] ^= 1;
        rig.receive(Label::UNEXPECTED, 1, &damaged);
        assert!(rig.requests.is_empty(), "{at}");
    }
    let (mut rig, mut damaged) = (rig(), reply);
    damaged[25] ^= 1;
    rig.call(ADD, &(50, -8));
    [identity, damaged].iter().for_each(|it| rig.receive(Label::EXPECTED, rig.last_tag(), it));
    assert_eq!(rig.results.pop().unwrap().unwrap_err(), (ErrorKind::Corrupted, true));
}

#[test]
fn flood_takes_only_its_share_of_the_bytes() {
    let mut rig =
        Rig::new(Limits { max_calls_per_peer: 2, max_buffered: 100_000, ..Limits::default() });
    (0..1000).for_each(|tag| rig.receive(Label::UNEXPECTED, tag, &hex(BUILDS[0][1])));
    assert!((49_000..=50_300).contains(&rig.cx.buffered), "{}", rig.cx.buffered);
    assert_eq!((rig.requests.len(), last_message(&rig)[0]), (2, 8));
    while let Some(request) = rig.requests.pop() {
        rig.answer(request, Ok(0));
    }
    assert_eq!((rig.wire.0.len(), rig.cx.buffered), (1000, 0));
}

#[test]
fn link_that_ends_answers_each_call_since_its_peer_would_wait_for_ever() {
    let mut rig = Rig::new(Limits { max_calls_per_peer: 1, ..Limits::default() });
    (0..2).for_each(|tag| rig.receive(Label::UNEXPECTED, tag, &hex(BUILDS[0][1])));
    rig.session.say_goodbye(&Error::new(ErrorKind::ShutDown, "the end"), &mut rig.wire);
    // Only the one that waited is known not to have run.
    assert_eq!(rig.wire.0.iter().map(|frame| frame[8]).collect::<Vec<_>>(), [7, 10]);
}

#[test]
fn silence_ends_a_link_only_when_nobody_waits_for_the_peer() {
    let mut rig = rig();
    rig.call(ADD, &(1, 2));
    rig.receive(Label::EXPECTED, rig.last_tag(), &hex(BUILDS[0][0]));
    assert!((0..100).all(|_| rig.session.tick(true, &mut rig.cx) == Ok(true)));

    let mut rig = self::rig();
    assert_eq!(rig.session.tick(false, &mut rig.cx), Ok(false));
    rig.session.probe();
    assert_eq!((0..100).position(|_| rig.session.tick(false, &mut rig.cx).is_err()), Some(11));
}

#[test]
fn every_cut_and_every_changed_byte_of_real_messages_is_survived() {
    for message in [BUILDS[1][1], EAGER, BOUND, OVERFLOW].map(hex) {
        for (at, value) in (0..message.len()).flat_map(|at| [0, 1, 0x7f, 0xff].map(|it| (at, it))) {
            let mut changed = message.clone();
            changed[at] = value;
            for message in [&changed[..], &message[..at]] {
                let len = message.len() / 2;
                fuzz_mercury(&[&[0, len as u8], &message[..2 * len], &[6, 0]].concat());
                let mut rig = rig();
                rig.receive(Label::UNEXPECTED, 1, message);
                rig.requests.iter().for_each(|it| _ = it.arguments::<(u64, u64, RemoteRead)>());
            }
        }
    }
}
