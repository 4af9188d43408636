//! Transfers to and from files.

use std::time::Duration;

use petasos::{ErrorKind, FileRange};
use petasos_tests::rig::{Mode, PATIENCE, Rig, is_idle, until};

#[test]
fn transfers_into_boundless_files_fail_together() {
    let pair = Rig::new("tcp://", Mode::Manual).pair();
    let source = pair.server.expose_read(vec![7; 100]).unwrap();
    drop(pair.server);
    let boundless = || FileRange::new(tempfile::tempfile().unwrap(), 0..u64::MAX);
    for pull in [(); 2].map(|()| pair.peer.pull(&source.handle(), boundless()).start()) {
        assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::Unreachable);
    }
    assert!(is_idle(&pair.client));
}

#[test]
fn stalled_readers_of_a_file_do_not_hold_up_its_owner() {
    let rig = Rig::new("shm://", Mode::Manual);
    let owner = rig.server(|config| config.limits.peer_timeout = 2 * PATIENCE);
    let file = || FileRange::new(tempfile::tempfile().unwrap(), 0..32 << 20);
    let source = file();
    source.file().set_len(source.len()).unwrap();
    let source = owner.expose_read(source).unwrap();

    let reader = rig.builder().configure(|config| config.limits.bulk_window = 32 << 20);
    let reader = reader.build().unwrap();
    let peer = reader.peer(owner.addr()).unwrap();
    peer.pull(&source.handle().slice(..1).unwrap(), vec![0]).wait().unwrap();
    // The reader asks for all of it, and makes no progress from here on.
    let _stalled = peer.pull(&source.handle(), vec![0; 32 << 20]).start();
    reader.flush();
    until(&owner, || owner.stats().counters.pieces == 64);

    let small = owner.expose_read(vec![7; 100]).unwrap();
    let copy = owner.local_peer().unwrap().pull(&small.handle(), file());
    let copy = copy.timeout(Duration::from_secs(20)).wait().unwrap();
    assert_eq!(copy.file().metadata().unwrap().len(), 100);
}

#[test]
fn file_open_for_appending_is_not_written_in_the_wrong_place() {
    let pair = Rig::new("tcp://", Mode::Background).pair();
    let source = pair.server.expose_read(*b"new").unwrap();
    let path = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&path, "old").unwrap();
    let file = std::fs::File::options().append(true).open(&path).unwrap();
    let error = pair.peer.pull(&source.handle(), FileRange::new(file, 0..3)).wait().unwrap_err();
    assert!(error.to_string().contains("open for appending"), "{error}");
    assert_eq!(std::fs::read(&path).unwrap(), b"old");
}
