//! The handshake, and calls in both directions.

use petasos::{CallError, ErrorKind, Rpc};

use crate::wire::{HELLO, Wire, bytes, hex, rig};

const RPC: Rpc<(u16, String), u32, bool> = Rpc::new("a").service(3).version(2);
const HEADER: &str = "8cec01864cdc63af 0300 0200";
const ARGUMENTS: &str = "0701 0200000000000000 'hi'";
/// 100 s.
const REMAINING: &str = "00e8764817000000";

#[test]
fn hello_has_versions_limits_and_the_address() {
    let server = rig().server(|_| {});
    let addr = server.addr().to_string();
    let mut wire = Wire::to(&server);
    let len = addr.len();
    let known = format!("01 00 0000 'PTSO' 0100 0100 ?8 ?16 00100004 0001 {len:02x}00 '{addr}'");
    // The features follow, where version 1 reads no further.
    wire.expect(&format!("{known} ?8"));
    wire.send(HELLO);
    wire.send("04 00 0000 00000000");
    wire.expect("05 00 0000 00000000");
    drop(server);
    wire.expect("03 08 0000 00000000 ...");
}

#[test]
fn unknown_version_is_refused_by_either_side_with_both_numbers() {
    // Nothing after the versions is read.
    let later = "01 00 0000 'PTSO' 0200 0300";
    let both = "version 2 to 3 and the other version 1";
    let server = rig().server(|_| {});
    let mut wire = Wire::to(&server);
    wire.expect("01 ...");
    wire.send(later);
    let bye = wire.expect("03 0a 0000 00000000 ...");
    assert!(String::from_utf8_lossy(&bye).contains(both), "{bye:?}");

    let (mut wire, _, call) = Wire::from(&server, |peer| peer.call(RPC, &(0, "".into())).start());
    wire.send(later);
    let error = call.wait().unwrap_err();
    assert_eq!(error.kind(), Some(ErrorKind::VersionMismatch));
    assert!(error.to_string().contains(both), "{error}");
}

#[test]
fn secret_is_proved_by_a_keyed_hash_of_both_hellos() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "sixteen bytes or more\n").unwrap();
    let server = rig().server(|config| config.secret_file = Some(file.path().into()));
    let mut wire = Wire::to(&server);
    let (ours, theirs) = (HELLO.replacen("01 00", "01 01", 1), wire.expect("01 01 ..."));
    let key = blake3::derive_key("petasos link secret, version 1", b"sixteen bytes or more");
    let hellos = [bytes(&ours), theirs].map(|hello| *blake3::hash(&hello).as_bytes());
    let proof = |dialer: u8| {
        let hash = blake3::keyed_hash(&key, &[&[dialer], hellos.as_flattened()].concat());
        format!("02 00 0000 00000000 {}", hex(hash.as_bytes()))
    };
    wire.send(&ours);
    wire.send(&proof(1));
    wire.expect(&proof(0));
}

#[test]
fn caller_sends_and_understands_these_frames() {
    let (client, arguments) = (rig().client(), (0x0107, "hi".to_owned()));
    let request = |one_way| format!("06 {one_way} 0000 18000000 ?8 {HEADER} {ARGUMENTS}");
    let (mut wire, peer, call) = Wire::from(&client, |peer| peer.call(RPC, &arguments).start());
    wire.greet();
    let remaining = u64::from_le_bytes(wire.expect(&request("00"))[8..16].try_into().unwrap());
    assert!((200_000_000_000..=240_000_000_000).contains(&remaining), "{remaining} ns");
    wire.send("08 00 0000 05000000 00 0403");
    wire.send("09 00 0000 00000000 0201");
    assert_eq!(call.wait(), Ok(0x0102_0304));

    let mut answered = |answer| {
        let call = peer.call(RPC, &arguments).start();
        wire.expect(&request("00"));
        wire.send(answer);
        call.wait().unwrap_err()
    };
    assert_eq!(answered("08 00 0000 02000000 01 01"), CallError::App(true));
    let CallError::Failed(error) = answered("0a 0e 0000 01000000 'oops'") else { panic!() };
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::HandlerFailed, true));
    assert!(error.to_string().contains("oops"), "{error}");

    peer.notify(RPC, &arguments).wait().unwrap();
    wire.expect(&request("01"));
    // The one-way call holds slot 0 until it is answered.
    let call = peer.call(RPC, &arguments).start();
    wire.expect("06 00 0100 ...");
    drop(call);
    wire.expect("0b 00 0100 00000000");
}

#[test]
fn server_sends_and_understands_these_frames() {
    let server = rig().server(|_| {});
    let handler = async |call: petasos::Call, (number, text): (u16, String)| match number {
        0 => Err(true),
        1 => call.cancelled().await.map(|()| 0).map_err(|_| false),
        _ => Ok(u32::from(number) << 8 | text.len() as u32),
    };
    server.register(RPC, handler).unwrap();
    let mut wire = Wire::to(&server);
    wire.greet();

    wire.send(&format!("06 00 0500 18000000 {REMAINING} {HEADER}"));
    wire.send(&format!("07 00 0500 00000000 {ARGUMENTS}"));
    wire.expect("08 00 0500 05000000 00 02070100");

    wire.send(&format!("06 00 0500 16000000 {REMAINING} {HEADER} 0000 0000000000000000"));
    wire.expect("08 00 0500 02000000 01 01");

    wire.send(&format!("06 01 0500 18000000 {REMAINING} {HEADER} {ARGUMENTS}"));
    wire.expect("08 00 0500 01000000 00");

    wire.send(&format!("06 00 0500 0c000000 {REMAINING} 0000000000000000 0000 0100"));
    wire.expect("0a 0c 0500 00000000 ...");

    wire.send(&format!("06 00 0500 16000000 {REMAINING} {HEADER} 0100 0000000000000000"));
    wire.send("0b 00 0500 00000000");
    wire.expect("0a 07 0500 ...");
}
