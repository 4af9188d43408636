//! Reads of lent memory, on `shm://` and on `gni+shm://` above it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use petasos_na::ErrorKind;
use petasos_na::copy::LONG as COPY_TURN;
use petasos_na::provider::{Access, Arena, Direction, Endpoint, Role, Time};

use crate::shm::{Shm, ShmConfig, name};
use crate::testing::{Side, pair, run};

#[test]
fn frames_are_served_before_the_next_copy_but_do_not_stop_the_copying() {
    const TURNS: usize = 4;
    let (mut lent, mut copy) = (vec![7; TURNS * COPY_TURN], vec![0; TURNS * COPY_TURN]);
    let at = Endpoint::new("shm", name(&Endpoint::new("shm", ""), Role::Listen).unwrap());
    let (mut sides, _) =
        pair(|| Side::new(Box::new(Shm::new(&ShmConfig::default()).unwrap())), &at);
    sides[0].send(&[0]).unwrap();
    run(&mut sides, |sides| sides[1].log.frames.pop().is_some());
    let [owner, reader] = &mut sides;
    let (_, grant) = owner.lend(&mut lent, Access::RemoteRead);
    let op = reader.start(Direction::Pull, &mut copy, grant);
    for polls in 1..=2 * TURNS {
        assert!(reader.log.completed.is_empty());
        owner.send(&[0]).unwrap();
        reader.poll(Time::NEVER);
        assert_eq!(reader.log.frames.len(), polls);
    }
    assert!(reader.log.completed[&op].is_ok() && copy == lent);
}

/// The lender ends its grant at some moment of a read into exposed memory, and writes at once.
fn cut_short(open: fn() -> Side, is_pool: bool) {
    const LEN: usize = 8 * COPY_TURN + 2;
    let [old, lent, later] = [1, 2, 3];
    let (arena, mut target) = (Arc::new(Arena::new(LEN + 8).unwrap()), vec![0; LEN]);
    let source = arena.span().part(1, LEN).unwrap();
    let at = Endpoint::new("shm", name(&Endpoint::new("shm", ""), Role::Listen).unwrap());
    let (mut sides, _) = pair(open, &at);
    sides[0].send(&[0]).unwrap();
    run(&mut sides, |sides| sides[1].log.frames.pop().is_some());
    let [lender, reader] = &mut sides;
    let (conn, rma, mut failures) = (lender.conn(), lender.provider.rma().unwrap(), 0);
    while failures < 20 {
        target.fill(old);
        // SAFETY: the arena outlives the providers, and is written only while it is not lent.
        let grant = unsafe {
            source.as_mut_slice().fill(lent);
            let registration = rma.register(source, Access::RemoteRead).unwrap();
            rma.lend(conn, registration, source, is_pool.then_some(&arena)).unwrap()
        };
        let op = reader.start(Direction::Pull, &mut target, grant);
        let polls = std::sync::atomic::AtomicU32::new(0);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                while !reader.log.completed.contains_key(&op) {
                    polls.fetch_add(1, Relaxed);
                    reader.poll(Time::now());
                }
            });
            while polls.load(Relaxed) < 2 {
                std::hint::spin_loop();
            }
            rma.recall(conn, grant);
            // SAFETY: as above.
            unsafe { source.as_ptr().write_bytes(later, LEN) };
        });
        match &reader.log.completed[&op] {
            Ok(()) => assert!(target == vec![lent; LEN]),
            Err(error) => {
                assert_eq!(error.kind(), ErrorKind::Revoked);
                assert!(!target.contains(&0) && !target.contains(&later));
                failures += 1;
            }
        }
    }
}

#[test]
fn push_that_is_cut_short_leaves_only_old_and_lent_bytes() {
    fn shm() -> Shm {
        Shm::new(&ShmConfig::default()).unwrap()
    }
    for is_pool in [true, false] {
        cut_short(|| Side::new(Box::new(shm())), is_pool);
        cut_short(|| Side::new(crate::gni::over_shm(shm(), 4).unwrap()), is_pool);
    }
}
