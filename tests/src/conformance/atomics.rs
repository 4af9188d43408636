//! Remote atomics.

use std::sync::atomic::Ordering::SeqCst;

use petasos::{ErrorKind, Peer, RemoteAtomics, Word};

use super::refusal;
use crate::rig::Rig;

fn check_operations<W: Word + From<u8> + PartialEq>(rig: &Rig, largest: W) {
    let (pair, word) = (rig.pair(), W::from);
    let exposed = pair.server.expose_atomics([word(1), largest, word(2)]).unwrap();
    let middle = pair.peer.word(&exposed.handle(), 1);
    assert_eq!(exposed.handle().len(), 3);
    assert_eq!(middle.load().wait(), Ok(largest));
    assert_eq!(middle.fetch_add(word(13)).wait(), Ok(largest));
    assert_eq!(middle.fetch_and(word(0b1010)).wait(), Ok(word(0b1100)));
    assert_eq!(middle.fetch_or(word(0b1001)).wait(), Ok(word(0b1000)));
    assert_eq!(middle.fetch_xor(word(0b0011)).wait(), Ok(word(0b1001)));
    assert_eq!(middle.compare_and_swap(word(0), word(7)).wait(), Ok(word(0b1010)));
    assert_eq!(middle.compare_and_swap(word(0b1010), largest).wait(), Ok(word(0b1010)));
    assert_eq!(middle.swap(word(40)).wait(), Ok(largest));
    middle.store(word(50)).wait().unwrap();
    // The second would wrap around to word 0 as a byte offset.
    for index in [3, 1 << 62, u64::MAX] {
        let result = pair.peer.word(&exposed.handle(), index).swap(word(0)).wait();
        assert!(!refusal(result, ErrorKind::OutOfRange, "atomic at").may_have_run());
    }
    assert_eq!(exposed.reclaim().wait().unwrap(), [1, 50, 2].map(word));
    refusal(middle.load().wait(), ErrorKind::Revoked, "reclaimed");
    pair.assert_idle();
}

pub fn atomics_of_both_sizes_yield_the_old_value(rig: &Rig) {
    check_operations(rig, u32::MAX);
    check_operations(rig, u64::MAX);
}

pub fn remote_and_local_additions_are_all_counted_once(rig: &Rig) {
    let pair = rig.pair();
    let counter = pair.server.expose_atomics([0u64]).unwrap();
    let word = pair.peer.word(&counter.handle(), 0);
    let remote: Vec<_> = (0..500).map(|_| word.fetch_add(1).start()).collect();
    let both =
        remote.into_iter().flat_map(|add| [counter[0].fetch_add(1, SeqCst), add.wait().unwrap()]);
    let mut seen: Vec<_> = both.collect();
    seen.sort_unstable();
    assert!(seen.into_iter().eq(0..1000));
}

/// Takes the lock in word 0 by spinning, and adds one to word 1 in two steps, `times` times.
pub fn count_under_lock(owner: &Peer, words: &RemoteAtomics<u64>, times: u64) {
    let (lock, counter) = (owner.word(words, 0), owner.word(words, 1));
    for _ in 0..times {
        while lock.compare_and_swap(0, 1).wait().unwrap() != 0 {}
        counter.store(counter.load().wait().unwrap() + 1).wait().unwrap();
        lock.store(0).wait().unwrap();
    }
}

pub fn owner_spinning_on_its_own_word_lets_a_remote_unlock_through(rig: &Rig) {
    // Nothing but its own waits drives the owner.
    let owner = rig.listening().background(false).build().unwrap();
    let (words, remote) = (owner.expose_atomics([1u64, 0]).unwrap(), rig.drive(rig.builder()));
    let unlock = remote.peer(owner.addr()).unwrap().word(&words.handle(), 0).store(0).start();
    let own = owner.peer(owner.addr()).unwrap();
    if rig.mode == crate::rig::Mode::Virtual {
        // A spin takes no virtual time, so it would never see a delayed message.
        crate::rig::until(&owner, || unlock.is_finished());
    }
    count_under_lock(&own, &words.handle(), 1);
    crate::rig::until(&owner, || unlock.is_finished());
    assert_eq!((unlock.wait(), words[1].load(SeqCst)), (Ok(()), 1));
}
