//! RPC ids, handles, errors and address files.

use petasos::{Device, Error, ErrorKind, FileRange, RemoteRead, Rpc, addr_file};
use petasos_tests::device::GuardedMemory;
use serde_json::json;

use crate::wire::{bytes, decode, hex, rig};

const HANDLE: &str = "01 01 00 00 1111111111111111 \
                      07000000 0000000000000000 1000000000000000 33333333333333333333333333333333 \
                      0000000000000000 1000000000000000 0700 'shm://a'";

#[test]
fn rpc_id_is_the_fnv_1a_hash_of_the_name() {
    let ids = ["", "a", "foobar"].map(|name| Rpc::<(), ()>::new(name).id());
    assert_eq!(ids, [0xcbf2_9ce4_8422_2325, 0xaf63_dc4c_8601_ec8c, 0x8594_4171_f739_67e8]);
}

#[test]
fn handle_and_its_slices_have_these_bytes() {
    let whole: RemoteRead = decode(HANDLE).unwrap();
    assert_eq!((whole.len(), json!(whole)), (16, json!(bytes(HANDLE))));

    let window = "07000000 0200000000000000 0800000000000000";
    let hash = blake3::hash(&bytes(&format!("{window} {}", "33".repeat(16))));
    let head = format!("01 01 00 01 1111111111111111 {window} {}", hex(&hash.as_bytes()[..16]));
    let slice = whole.slice(2..10).unwrap();
    for (handle, range) in [
        (&slice, "0200000000000000 0800000000000000"),
        (&slice.slice(1..4).unwrap(), "0300000000000000 0300000000000000"),
    ] {
        assert_eq!(json!(handle), json!(bytes(&format!("{head} {range} 0700 'shm://a'"))));
    }
}

#[test]
fn handle_says_whether_its_memory_is_a_file_or_a_device() {
    let engine = rig().client();
    let file = engine.expose_read(FileRange::new(tempfile::tempfile().unwrap(), 0..1)).unwrap();
    let device = engine.expose_read(Device::new(GuardedMemory::new(b"a"))).unwrap();
    assert_eq!([file.handle(), device.handle()].map(|handle| json!(handle)[2].clone()), [1, 2]);
}

#[test]
fn handle_of_an_unknown_version_is_refused_with_both_numbers() {
    let error = decode::<RemoteRead>("02").unwrap_err().to_string();
    assert!(error.contains("has version 2, and this side knows version 1"), "{error}");
}

#[test]
fn error_kinds_have_these_codes() {
    use ErrorKind::*;
    let kinds = [
        [Other, InvalidInput, Unsupported, Unreachable, Disconnected, TimedOut],
        [Cancelled, ShutDown, Protocol, VersionMismatch, PermissionDenied, UnknownRpc],
        [Encoding, HandlerFailed, TooLarge, Exhausted, Revoked, OutOfRange],
        [Corrupted, Fabric, Io, AlreadyExists, WrongContext, Quarantined],
    ];
    for (code, kind) in (1..).zip(kinds.concat()) {
        assert_eq!(json!(Error::new(kind, "text")), json!([code, false, null, "text"]));
    }
}

#[test]
fn address_file_is_one_line() {
    let (file, text) = (tempfile::NamedTempFile::new().unwrap(), "shm://a,tcp://[::1]:7");
    addr_file::write(&file, &text.parse().unwrap()).unwrap();
    assert_eq!(std::fs::read_to_string(&file).unwrap(), format!("{text}\n"));
}
