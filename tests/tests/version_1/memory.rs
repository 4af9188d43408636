//! Transfers and atomics, as the requester and as the owner.

use petasos::{Engine, ErrorKind, Peer, RemoteAtomics, RemoteRead, RemoteWrite, Rpc};
use serde::Serialize;

use crate::wire::{Wire, decode, hex, rig};

pub const KEY: &str = "07000000 0000000000000000 1000000000000000 33333333333333333333333333333333";
/// The CRC-32 of "abc".
pub const CHECKSUM: &str = "c241243500000000";

/// A handle of the hand-played peer's, to `len` bytes from offset 8.
pub fn handle(purpose: u8, len: u8) -> String {
    let (owner, offset) = ("1111111111111111", "0800000000000000");
    format!("01 {purpose:02x} 00 00 {owner} {KEY} {offset} {len:02x}00000000000000 0000")
}

fn link(engine: &Engine) -> (Wire, Peer) {
    let first = |peer: &Peer| peer.call(Rpc::<(), ()>::new("a"), &()).start();
    let (mut wire, peer, call) = Wire::from(engine, first);
    wire.greet();
    wire.expect("06 ...");
    wire.send("08 00 0000 01000000 00");
    call.wait().unwrap();
    (wire, peer)
}

#[test]
fn requester_of_a_transfer_sends_and_understands_these_frames() {
    let engine = rig().client();
    let (mut wire, peer) = link(&engine);
    let from: RemoteRead = decode(&handle(1, 3)).unwrap();
    let pull = peer.pull(&from, vec![0; 3]).checksum(true).start();
    wire.expect(&format!("0c 02 0000 03000000 {KEY} 0800000000000000"));
    wire.send("0f 01 0000 00000000 'ab'");
    wire.send("0f 01 0000 02000000 'c'");
    wire.send(&format!("12 00 0000 00000000 {CHECKSUM}"));
    assert_eq!(pull.wait().unwrap(), b"abc");

    let into: RemoteWrite = decode(&handle(2, 3)).unwrap();
    let push = peer.push(b"abc", &into).start();
    wire.expect(&format!("0c 01 0000 03000000 {KEY} 0800000000000000"));
    wire.expect("0f 00 0000 00000000 'abc'");
    wire.send("12 11 0000 00000000 'gone'");
    assert_eq!(push.wait().unwrap_err().kind(), ErrorKind::Revoked);

    let pull = peer.pull(&from, vec![0; 3]).start();
    wire.expect("0c 00 0000 ...");
    drop(pull);
    wire.expect("11 00 0000 00000000");
}

#[test]
fn each_atomic_has_its_code() {
    let engine = rig().client();
    let (mut wire, peer) = link(&engine);
    let word = peer.word(&decode::<RemoteAtomics<u32>>(&handle(3, 8)).unwrap(), 1);
    for (operation, code, operands) in [
        (word.load(), "01", "0000000000000000 0000000000000000"),
        (word.swap(5), "02", "0500000000000000 0000000000000000"),
        (word.fetch_add(5), "03", "0500000000000000 0000000000000000"),
        (word.fetch_and(5), "04", "0500000000000000 0000000000000000"),
        (word.fetch_or(5), "05", "0500000000000000 0000000000000000"),
        (word.fetch_xor(5), "06", "0500000000000000 0000000000000000"),
        (word.compare_and_swap(6, 5), "07", "0500000000000000 0600000000000000"),
    ] {
        let pending = operation.start();
        wire.expect(&format!("13 {code} 0000 04000000 {KEY} 0400000000000000 {operands}"));
        wire.send("12 00 0000 00000000 0900000000000000");
        assert_eq!(pending.wait(), Ok(9));
    }
}

/// Has the engine send `handle` in a call, checks it from its purpose on, and returns its key.
#[track_caller]
pub fn key_of<H: Serialize>(wire: &mut Wire, peer: &Peer, handle: H, words: &str) -> String {
    let call = peer.call(Rpc::<H, ()>::new("a"), &handle).start();
    let frame = wire.expect(&format!("06 00 0000 ?4 ?8 ?12 ?8 01 {words}"));
    wire.send("08 00 0000 01000000 00");
    call.wait().unwrap();
    hex(&frame[48..84])
}

#[test]
fn owner_sends_and_understands_these_frames() {
    let engine = rig().client();
    let (mut wire, peer) = link(&engine);
    let whole = |len| format!("00 00 ?8 ?4 0000000000000000 {len} ?16 0000000000000000 {len} 0000");
    let (three, sixteen) = (whole("0300000000000000"), whole("1000000000000000"));

    // Small read-only data follows its handle.
    let source = engine.expose_read(b"abc").unwrap();
    let key = key_of(&mut wire, &peer, source.handle(), &format!("01 {three} 'abc'"));
    // It asks for a grant, which tcp cannot give.
    wire.send(&format!("0c 06 0400 03000000 {key} 0000000000000000"));
    wire.expect("0e 01 0400 00000000");
    wire.expect("0f 01 0400 00000000 'abc'");
    wire.expect(&format!("12 00 0400 00000000 {CHECKSUM}"));

    let sink = engine.expose_write(*b"...").unwrap();
    let key = key_of(&mut wire, &peer, sink.handle(), &format!("02 {three}"));
    // It offers a grant, which tcp cannot use.
    wire.send(&format!("0c 09 0400 02000000 {key} 0100000000000000 {}", "44".repeat(24)));
    wire.expect("0e 01 0400 00000000");
    wire.send("0f 00 0400 00000000 'bc'");
    wire.expect("12 00 0400 00000000 0000000000000000");
    assert_eq!(&sink.reclaim().wait().unwrap(), b".bc");

    let words = engine.expose_atomics([1u64, 2]).unwrap();
    let key = key_of(&mut wire, &peer, words.handle(), &format!("04 {sixteen}"));
    let add = |offset| format!("13 03 0400 08000000 {key} {offset} 0500000000000000 {:016}", 0);
    wire.send(&add("0800000000000000"));
    wire.expect("12 00 0400 00000000 0200000000000000");
    // A misaligned word is out of range.
    wire.send(&add("0400000000000000"));
    wire.expect("12 12 0400 00000000 ...");
    assert_eq!(words.reclaim().wait().unwrap(), [1, 7]);
}
