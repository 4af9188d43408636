//! A dropped engine leaves no thread behind, so its library can be unloaded.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Barrier, mpsc};
use std::time::Duration;

use petasos::{Engine, Rpc};
use petasos_tests::rig::{PATIENCE, until};

use crate::alone;

const WORK: Rpc<(), ()> = Rpc::new("threads.work");

/// The threads that may still run the program's code. One that was joined can be listed a moment
/// longer, but the kernel has by then marked it as exiting.
fn running_threads() -> usize {
    const EXITING: u64 = 4;
    let flags = |stat: String| stat.rsplit_once(')')?.1.split_whitespace().nth(6)?.parse().ok();
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let stats = tasks.filter_map(|it| std::fs::read_to_string(it.ok()?.path().join("stat")).ok());
    stats.filter_map(flags).filter(|flags: &u64| flags & EXITING == 0).count()
}

#[test]
fn dropped_engine_has_joined_every_thread() {
    alone(|| {
        let before = running_threads();
        for _ in 0..20 {
            let engine = Engine::builder().configure(|it| it.workers = 32).build().unwrap();
            engine.register_blocking(WORK, |_, ()| Ok(())).unwrap();
            engine.shutdown_on_signals(Duration::ZERO).unwrap();
            engine.local_peer().unwrap().call(WORK, &()).wait().unwrap();
            assert_eq!(running_threads(), before + 34);
            drop(engine);
            assert_eq!(running_threads(), before);
        }
    });
}

#[test]
fn drop_waits_for_a_handler_that_heeds_its_cancellation() {
    static ENDED: AtomicUsize = AtomicUsize::new(0);
    let engine = Engine::builder().configure(|it| it.limits.linger = PATIENCE).build().unwrap();
    let (began, has_begun) = mpsc::channel();
    let work = move |call: petasos::Call, ()| {
        began.send(()).unwrap();
        call.engine().closed().detach().wait()?;
        (0..1000).for_each(|_| std::thread::yield_now());
        Ok(_ = ENDED.fetch_add(1, SeqCst))
    };
    engine.register_blocking(WORK, work).unwrap();
    let _call = engine.local_peer().unwrap().call(WORK, &()).start();
    until(&engine, || has_begun.try_recv().is_ok());
    drop(engine);
    assert_eq!(ENDED.load(SeqCst), 1);
}

#[test]
fn drop_leaves_a_handler_that_does_not_end() {
    static MEETING: Barrier = Barrier::new(2);
    alone(|| {
        let engine = Engine::builder().configure(|it| it.limits.linger = Duration::ZERO);
        let engine = engine.build().unwrap();
        engine
            .register_blocking(WORK, |_, ()| Ok((0..2).for_each(|_| _ = MEETING.wait())))
            .unwrap();
        let _call = engine.local_peer().unwrap().call(WORK, &()).start();
        MEETING.wait();
        let during = running_threads();
        drop(engine);
        assert_eq!(during - running_threads(), 8, "seven workers, and the background thread");
        MEETING.wait();
    });
}
