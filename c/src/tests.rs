//! What a C program cannot bring about: a panic, and the faults of a simulated fabric. The other tests
//! are in C, under `tests/`.

use std::ffi::CStr;
use std::mem::MaybeUninit;
use std::ptr::null;
use std::time::Duration;

use petasos::{Sim, SimFabric, SimFaults};

use crate::boundary::enter;
use crate::engine::Engine;
use crate::handle::{Handle, PETASOS_READ};
use crate::memory::{
    Memory, petasos_engine_expose, petasos_memory_free, petasos_memory_new, petasos_memory_reclaim,
};
use crate::peer::Peer;
use crate::status::{
    PETASOS_INVALID_INPUT, PETASOS_OK, PETASOS_OTHER, PETASOS_QUARANTINED, PETASOS_TIMED_OUT,
    petasos_error_text,
};
use crate::transfer::petasos_peer_pull;

const LEN: usize = 100_000;

fn error_text() -> String {
    // SAFETY: it is text that lasts until this thread next fails.
    unsafe { CStr::from_ptr(petasos_error_text()) }.to_str().unwrap().to_owned()
}

/// The test leaves `bytes` alone while they are in use.
fn describe(bytes: &mut [u8]) -> Box<Memory> {
    let mut memory = MaybeUninit::uninit();
    // SAFETY: those are the bytes' start and length, and success yields a box.
    unsafe {
        let status = petasos_memory_new(bytes.as_mut_ptr().cast(), bytes.len(), Some(&mut memory));
        assert_eq!(status, PETASOS_OK);
        Box::from_raw(memory.assume_init())
    }
}

/// An engine that listens, and one that is linked to it.
fn pair(sim: &Sim) -> (petasos::Engine, petasos::Engine, petasos::Peer) {
    let owner = sim.engine().listen("sim://owner").build().unwrap();
    let borrower = sim.engine().build().unwrap();
    let peer = borrower.peer(owner.addr()).unwrap();
    peer.ping().wait().unwrap();
    (owner, borrower, peer)
}

#[test]
fn panic_becomes_a_status() {
    assert_eq!(enter(|| panic!("out of {}", "order")), PETASOS_OTHER);
    assert_eq!(error_text(), "a bug in Petasos: out of order");
}

#[test]
fn memory_of_a_timed_out_pull_is_quarantined_until_its_late_completion() {
    let sim = Sim::with_fabric(1, SimFabric::ReadWrite);
    let (owner, borrower, peer) = pair(&sim);
    let mut late = SimFaults::default();
    (late.late_completions, late.lateness) = (1.0, Duration::from_secs(10));
    sim.set_faults(late);

    let (source, mut bytes) = (owner.expose_read(vec![7; LEN]).unwrap(), vec![0; LEN]);
    let (peer, from) = (Peer::Own(peer.into(), borrower.handle()), Handle::Read(source.handle()));
    let pull = |into: &mut Memory| {
        petasos_peer_pull(Some(&peer), Some(&from), 0, Some(into), 0, LEN as u64, 10)
    };
    let mut memory = describe(&mut bytes);
    assert_eq!(pull(&mut memory), PETASOS_TIMED_OUT);
    for timeout_ms in [0, 10] {
        assert_eq!(petasos_memory_reclaim(Some(&mut memory), timeout_ms), PETASOS_QUARANTINED);
        assert!(error_text().contains("100000 bytes are quarantined"), "{}", error_text());
    }
    assert_eq!(pull(&mut memory), PETASOS_INVALID_INPUT);
    assert_eq!(petasos_memory_reclaim(Some(&mut memory), 20_000), PETASOS_OK);
    assert_eq!(borrower.stats().counters.quarantined_bytes, 0);

    // Freeing it waits for the same proof.
    assert_eq!(pull(&mut memory), PETASOS_TIMED_OUT);
    assert_eq!(petasos_memory_free(Some(memory)), PETASOS_OK);
    assert_eq!(borrower.stats().counters.quarantined_bytes, 0);
}

#[test]
fn memory_lent_across_a_partition_stays_quarantined_after_its_engine() {
    let sim = Sim::with_fabric(1, SimFabric::Unfenced);
    let (owner, borrower, peer) = pair(&sim);
    let (mut memory, mut handle) = (describe(vec![7; LEN].leak()), MaybeUninit::new(null()));
    let engine = Engine::new(owner.handle());
    let status =
        petasos_engine_expose(Some(&engine), Some(&mut memory), PETASOS_READ, Some(&mut handle));
    assert_eq!(status, PETASOS_OK);
    // SAFETY: the handle is lent until the memory is freed.
    let from = unsafe { &*handle.assume_init() }.reader().unwrap();
    let _pull = peer.pull(&from, vec![0; LEN]).start();
    while sim.audit().loans == 0 {
        sim.sleep(Duration::from_micros(1)).unwrap();
    }
    sim.partition(&owner, &borrower).unwrap();

    assert_eq!(petasos_memory_reclaim(Some(&mut memory), 10), PETASOS_QUARANTINED);
    assert_eq!(petasos_memory_reclaim(Some(&mut memory), 100_000), PETASOS_QUARANTINED);
    drop(owner);
    assert_eq!(petasos_memory_free(Some(memory)), PETASOS_QUARANTINED);
}
