//! The features that a `Hello` may announce: nesting, and lists of ranges.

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
