//! The features that a `Hello` may announce: nesting, lists of ranges, and advance grants.

use petasos::{Call, Engine, Peer, RemoteRead, Rpc};

use crate::memory::{CHECKSUM, KEY, handle, key_of};
use crate::wire::{HELLO, Wire, decode, rig};

const RPC: Rpc<(), ()> = Rpc::new("a");
/// 100 s, and the header of `RPC`.
const REQUEST: &str = "0c000000 00e8764817000000 8cec01864cdc63af 0000 0100";

/// A link to a peer that grants one call, and has these `features` after its address.
pub fn link(engine: &Engine, features: &str) -> (Wire, Peer) {
    let (mut wire, peer, call) = Wire::from(engine, |peer| peer.call(RPC, &()).start());
    wire.expect("01 00 0000 'PTSO' 0100 0100 ?8 ?16 ?4 ?2 0000 ?8");
    wire.send(&format!("{} {features}", HELLO.replace("00100004 0001", "00100004 0100")));
    wire.expect("06 00 0000 ...");
    wire.send("08 00 0000 01000000 00");
    call.wait().unwrap();
    (wire, peer)
}

fn calling_back() -> Engine {
    let engine = rig().client();
    let handler = async |call: Call, ()| Ok(call.peer().call(RPC, &()).await?);
    engine.register(RPC, handler).unwrap();
    engine
}

#[test]
fn nested_request_has_its_depth_in_its_flag_and_a_slot_beyond_the_credits() {
    let engine = calling_back();
    let (mut wire, peer) = link(&engine, "0100000000000000");
    let _holds_the_credit = peer.call(RPC, &()).start();
    wire.expect("06 00 0000 ...");
    // Depth 2, in the first slot beyond the engine's 256.
    wire.send(&format!("06 04 0001 {REQUEST}"));
    wire.expect("06 06 0100 0c000000 ...");
    wire.send("08 00 0100 01000000 00");
    wire.expect("08 00 0001 01000000 00");
}

#[test]
fn nested_request_has_no_depth_for_a_peer_without_the_feature() {
    let engine = calling_back();
    for features in ["", "0200000000000000"] {
        let (mut wire, _peer) = link(&engine, features);
        wire.send(&format!("06 00 0000 {REQUEST}"));
        wire.expect("06 00 0000 0c000000 ...");
    }
}

#[test]
fn requester_sends_a_list_only_to_a_peer_with_the_feature() {
    let engine = rig().client();
    let from: RemoteRead = decode(&handle(1, 8)).unwrap();
    let pull = |peer: &Peer| peer.pull(&from, vec![0; 3]).ranges([(5..7, 0), (1..2, 2)]).start();

    let (mut wire, peer) = link(&engine, "0200000000000000");
    let listed = pull(&peer);
    let list = "0d00000000000000 02000000 0900000000000000 01000000";
    wire.expect(&format!("0c 10 0000 03000000 {KEY} 0000000000000000 {list}"));
    wire.send("0f 01 0000 00000000 'abc'");
    wire.send("12 00 0000 00000000 0000000000000000");
    assert_eq!(listed.wait().unwrap(), b"abc");

    for features in ["", "0100000000000000"] {
        let (mut wire, peer) = link(&engine, features);
        let _apart = pull(&peer);
        wire.expect(&format!("0c 00 0000 02000000 {KEY} 0d00000000000000"));
        wire.expect(&format!("0c 00 0100 01000000 {KEY} 0900000000000000"));
    }
}

#[test]
fn owner_serves_a_list_end_to_end() {
    let engine = rig().client();
    let (mut wire, peer) = link(&engine, "0200000000000000");
    let source = engine.expose_read(b"c.ab").unwrap();
    let key = key_of(&mut wire, &peer, source.handle(), "01 ...");
    let list = "0200000000000000 02000000 0000000000000000 01000000";
    wire.send(&format!("0c 12 0400 03000000 {key} 0000000000000000 {list}"));
    wire.expect("0f 01 0400 00000000 'abc'");
    wire.expect(&format!("12 00 0400 00000000 {CHECKSUM}"));
}

/// Grant 5, to read 8 bytes at offset 0 of what `KEY` opens, with a request in `slot`.
fn lend(slot: &str) -> String {
    let grant = "00".repeat(24);
    let advance = format!("0500 00 {KEY} 0000000000000000 0800000000000000 {grant}");
    format!("14 00 0000 01000000 {advance} 06 00 {slot} {REQUEST}")
}

/// A request in slot 0, whose 12 bytes are to be pulled.
fn parcel() -> String {
    let key = format!("07000000 0000000000000000 0c00000000000000 {}", "33".repeat(16));
    format!("17 00 0000 00000000 {key} 06 00 0000 0c000000 00e8764817000000")
}

#[test]
fn parcel_is_pulled_and_said_to_be_taken_before_its_answer() {
    let engine = rig().client();
    engine.register(RPC, async |_, ()| Ok(())).unwrap();
    let (mut wire, _peer) = link(&engine, "0400000000000000");
    wire.send(&parcel());
    wire.expect("0c 00 0000 0c000000 07000000 ?32 0000000000000000");
    wire.send("0f 01 0000 00000000 8cec01864cdc63af 0000 0100");
    wire.send("12 00 0000 00000000 0000000000000000");
    wire.expect("18 00 0000 00000000");
    wire.expect("08 00 0000 01000000 00");
}

/// An engine whose handler of `RPC` answers only if its call is cancelled.
fn waiting() -> Engine {
    let engine = rig().client();
    engine.register(RPC, async |call, ()| call.cancelled().await).unwrap();
    engine
}

#[test]
fn advance_grant_is_returned_before_the_answer_or_when_it_is_recalled() {
    let engine = waiting();
    let (mut wire, _peer) = link(&engine, "0400000000000000");
    let returned = "15 00 0500 00000000 0000000000000000";
    wire.send(&lend("0000"));
    wire.send("0b 00 0000 00000000");
    wire.expect(returned);
    wire.expect("0a 07 0000 ...");
    // The first recall has crossed the return.
    wire.send("16 00 0500 00000000");
    wire.send(&lend("0000"));
    wire.send("16 00 0500 00000000");
    wire.expect(returned);
}

#[test]
fn grant_or_parcel_that_is_repeated_unannounced_or_malformed_ends_the_link() {
    let (engine, feature) = (waiting(), "0400000000000000");
    for (features, frames) in [
        (feature, vec![lend("0000"), lend("0100")]),
        ("0300000000000000", vec![lend("0000")]),
        (feature, vec![lend("0000").replacen(" 0500 ", " 4000 ", 1)]),
        (feature, vec![lend("0000").replacen("01000000", "ffffffff", 1)]),
        (feature, vec![lend("0000").replacen(" 06 00 ", " 08 00 ", 1)]),
        (feature, vec![parcel(), parcel()]),
        (feature, vec![parcel(), "07 00 0000 00000000 00".into()]),
        (feature, vec!["18 00 0000 00000000".into()]),
        (feature, vec!["18 01 0000 00000000".into()]),
        (feature, vec!["15 00 0500 00000000 0000000000000000".into()]),
    ] {
        let (mut wire, _peer) = link(&engine, features);
        frames.iter().for_each(|frame| wire.send(frame));
        let bye = std::iter::repeat_with(|| wire.expect("...")).find(|frame| frame[0] != 12);
        assert_eq!(bye.unwrap()[..2], [3, 9], "{frames:?}");
    }
}
