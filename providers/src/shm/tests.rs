//! Newcomers, and reads of lent memory, on `shm://` and on `gni+shm://` above it.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use petasos_na::ErrorKind;
use petasos_na::copy::LONG as COPY_TURN;
use petasos_na::provider::{Access, Arena, Direction, Endpoint, Role, Time};

use rustix::process::{Pid, Resource, Rlimit, WaitOptions, getrlimit, setrlimit, waitpid};

use crate::shm::{Shm, ShmConfig, name};
use crate::testing::{Side, pair, run};

fn shm() -> Shm {
    Shm::new(&ShmConfig::default()).unwrap()
}

fn new_name() -> Endpoint {
    Endpoint::new("shm", name(&Endpoint::new("shm", ""), Role::Listen).unwrap())
}

#[test]
fn frames_are_served_before_the_next_copy_but_do_not_stop_the_copying() {
    const TURNS: usize = 4;
    let (mut lent, mut copy) = (vec![7; TURNS * COPY_TURN], vec![0; TURNS * COPY_TURN]);
    let (mut sides, _) = pair(|| Side::new(Box::new(shm())), &new_name());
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
    let (mut sides, _) = pair(open, &new_name());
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
    for is_pool in [true, false] {
        cut_short(|| Side::new(Box::new(shm())), is_pool);
        cut_short(|| Side::new(crate::gni::over_shm(shm(), 4).unwrap()), is_pool);
    }
}

#[test]
fn heap_that_the_kernel_read_too_late_never_reaches_exposed_memory() {
    let (mut source, mut target, cleared) = (vec![2; 100], vec![1; 100], 0u64);
    let (mut sides, _) = pair(|| Side::new(Box::new(shm())), &new_name());
    sides[0].send(&[0]).unwrap();
    run(&mut sides, |sides| sides[1].log.frames.pop().is_some());
    let (_, mut grant) = sides[0].lend(&mut source, Access::RemoteRead);
    // The kernel finds the grant's word cleared, as if that had happened during the read.
    grant.extra = (&raw const cleared).expose_provenance() as u64;
    let op = sides[1].start(Direction::Pull, &mut target, grant);
    run(&mut sides, |sides| sides[1].log.completed.contains_key(&op));
    assert!(sides[1].log.completed[&op].is_err());
    assert_eq!(target, [1; 100]);
}

#[test]
fn closed_connection_leaves_nothing_to_the_next_in_its_slot() {
    let mut target = vec![0; 8];
    let (mut sides, at) = pair(|| Side::new(Box::new(shm())), &new_name());
    let client = &mut sides[0];
    let op = client.start(Direction::Pull, &mut target, Default::default());
    let conn = client.conn();
    for _ in 0..2 {
        client.provider.close(conn);
        assert_eq!(client.provider.connect(&at, Time::now()), Ok(conn));
    }
    run(&mut sides, |sides| sides[0].log.completed.contains_key(&op));
    assert_eq!(sides[0].log.completed[&op].as_ref().unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(sides[0].log.ups.len(), 2);
}

/// Runs `test` in a forked child, whose limits are its own.
fn in_a_child(test: fn()) {
    // SAFETY: the child takes only the allocator's locks, which the C library resets.
    let Some(child) = Pid::from_raw(unsafe { libc::fork() }) else {
        // SAFETY: nothing of the other tests runs here, and they need their descriptors to close.
        unsafe {
            (3..1024).for_each(|inherited| _ = libc::close(inherited));
            libc::_exit(std::panic::catch_unwind(test).is_err().into())
        }
    };
    let (_, ending) = waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap();
    assert_eq!(ending.exit_status(), Some(0));
}

/// Takes every descriptor that this process may still open.
fn hoard() -> Vec<std::fs::File> {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.current.min(Some(1024)), ..limit })
        .unwrap();
    std::iter::from_fn(|| std::fs::File::open("/dev/null").ok()).collect()
}

/// A server, and that many clients that have each dialed it and sent a frame.
fn dialed(clients: usize) -> Vec<Side> {
    let mut sides: Vec<_> = (0..=clients).map(|_| Side::new(Box::new(shm()))).collect();
    let at = sides[0].provider.listen(&new_name()).unwrap();
    for client in &mut sides[1..] {
        client.provider.connect(&at, Time::now()).unwrap();
        client.poll(Time::now());
        client.send(&[0]).unwrap();
    }
    sides
}

#[test]
fn newcomer_waits_until_there_is_a_descriptor_for_its_segment() {
    in_a_child(|| {
        let mut sides = dialed(1);
        sides[0].poll(Time::now());
        assert_eq!(sides[0].log.ups.len(), 1);
        let hoard = hoard();
        sides.iter_mut().for_each(|side| side.poll(Time::NEVER));
        assert!(sides.iter().all(|side| side.log.downs.is_empty() && side.log.frames.is_empty()));
        drop(hoard);
        crate::testing::spin(&mut sides, || Time::NEVER, |sides| !sides[0].log.frames.is_empty());
    });
}

#[test]
fn crowd_leaves_a_descriptor_for_its_segments() {
    in_a_child(|| {
        let (mut sides, mut hoard) = (dialed(5), hoard());
        hoard.truncate(hoard.len() - 3);
        run(&mut sides, |sides| sides[0].log.frames.len() == 2);
        drop(hoard);
        run(&mut sides, |sides| sides[0].log.frames.len() == 5);
    });
}

#[test]
fn connection_at_rest_gives_back_the_pages_of_frames_that_were_read() {
    in_a_child(|| {
        let shared_kib = || {
            let all = std::fs::read_to_string("/proc/self/smaps_rollup").unwrap();
            let (_, rest) = all.split_once("Pss_Shmem:").unwrap();
            rest.split_whitespace().next().unwrap().parse::<usize>().unwrap()
        };
        let rest = |side: &mut Side| side.provider.rest(side.conn());
        let (mut sides, _) = pair(|| Side::new(Box::new(shm())), &new_name());
        let (frame, before) = (vec![7; 10 << 10], shared_kib());
        for _ in 0..3 {
            (0..8).for_each(|_| sides[0].send(&frame).unwrap());
            rest(&mut sides[0]);
            assert!(shared_kib() >= before + 64);
            run(&mut sides, |sides| sides[1].log.frames.len() == 8);
            assert!(sides[1].log.frames.drain(..).all(|it| it == frame));
            sides[1].provider.arm(Time::now());
            rest(&mut sides[0]);
            assert!(shared_kib() <= before + 16);
        }
    });
}
