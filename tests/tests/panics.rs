//! Panics of the awkward kinds: in a drop, in a waker, and with a payload that panics in its turn.

use std::hint::black_box;
use std::panic::resume_unwind;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::{fmt, io};

use petasos::{Config, Device, DeviceMemory, Engine, ErrorKind, PeerEvent, Rpc};
use petasos_tests::rig::{Mode, Rig, is_idle};

/// Panics when it is dropped, with another of its kind as the payload.
#[derive(Debug)]
struct Bomb;

impl std::error::Error for Bomb {}

impl fmt::Display for Bomb {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a bomb")
    }
}

impl Drop for Bomb {
    fn drop(&mut self) {
        explode()
    }
}

fn explode<T>() -> T {
    resume_unwind(Box::new(Bomb))
}

#[test]
fn payload_that_panics_fails_only_its_call_with_any_kind_of_handler() {
    const RPCS: [Rpc<bool, ()>; 3] = [Rpc::new("async"), Rpc::new("blocks"), Rpc::new("defers")];
    let work = |panics: bool| if panics { explode() } else { Ok(()) };
    let mut config = Config::default();
    config.workers = 1;
    let engine = Engine::builder().config(config).background(false).build().unwrap();
    engine.register(RPCS[0], async move |_, panics| work(panics)).unwrap();
    engine.register_blocking(RPCS[1], move |_, panics| work(panics)).unwrap();
    engine.register_deferred(RPCS[2], move |_, panics, reply| reply.send(work(panics))).unwrap();
    let own = engine.local_peer().unwrap();
    for rpc in RPCS {
        let [bad, good] = [true, false].map(|panics| own.call(rpc, &panics).start());
        assert_eq!(petasos::Error::from(bad.wait().unwrap_err()).kind(), ErrorKind::HandlerFailed);
        good.wait().unwrap();
    }
}

#[test]
fn waker_that_panics_keeps_no_other_from_hearing_that_the_engine_has_closed() {
    struct Counted(AtomicUsize);
    impl Wake for Counted {
        fn wake(self: Arc<Self>) {
            self.0.fetch_add(1, Relaxed);
            explode()
        }
    }
    let engine = Engine::builder().background(false).build().unwrap();
    let (own, woken) = (engine.local_peer().unwrap(), Arc::new(Counted(0.into())));
    let waker = Waker::from(woken.clone());
    let mut calls = [(); 3].map(|()| own.call(Rpc::<(), ()>::new("none"), &()).start());
    for call in &mut calls {
        assert!(Pin::new(call).poll(&mut Context::from_waker(&waker)).is_pending());
    }
    drop(engine);
    assert_eq!(woken.0.load(Relaxed), calls.len());
}

#[test]
fn handler_that_panics_again_in_its_drop_costs_no_other_call() {
    const TWICE: Rpc<(), ()> = Rpc::new("twice");
    struct Twice;
    impl Future for Twice {
        type Output = petasos::Result<()>;

        fn poll(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Self::Output> {
            resume_unwind(Box::new("polled"))
        }
    }
    impl Drop for Twice {
        fn drop(&mut self) {
            resume_unwind(Box::new("dropped"))
        }
    }
    let engine = Engine::builder().background(false).build().unwrap();
    engine.register(TWICE, |_, ()| Twice).unwrap();
    let own = engine.local_peer().unwrap();
    for call in [(); 3].map(|()| own.call(TWICE, &()).start()) {
        assert_eq!(petasos::Error::from(call.wait().unwrap_err()).kind(), ErrorKind::HandlerFailed);
    }
    assert!(is_idle(&engine));
}

#[test]
fn task_that_panics_in_its_drop_aborts_nothing_whether_it_ends_or_the_engine_does() {
    const WAIT: Rpc<bool, ()> = Rpc::new("wait");
    let engine = Engine::builder().background(false).build().unwrap();
    let handler = |_, ends: bool| {
        let (bomb, mut waited) = (Bomb, false);
        std::future::poll_fn(move |context| {
            let _held = &bomb;
            if std::mem::replace(&mut waited, true) && ends {
                return Poll::Ready(Ok(()));
            } else if ends {
                context.waker().wake_by_ref();
            }
            Poll::Pending
        })
    };
    engine.register(WAIT, handler).unwrap();
    let own = engine.local_peer().unwrap();
    let endless = own.call(WAIT, &false).start();
    own.call(WAIT, &true).wait().unwrap();
    drop(engine);
    assert!(endless.wait().is_err());
}

#[test]
fn observer_that_panics_keeps_the_event_from_no_other() {
    const NOTHING: Rpc<(), ()> = Rpc::new("nothing");
    let rig = Rig::new("shm://", Mode::Background);
    let (server, (told, events)) = (rig.server(|_| ()), mpsc::channel());
    server.on_peer_event(|_| explode()).unwrap();
    server.on_peer_event(move |event| _ = told.send(event)).unwrap();
    server.register(NOTHING, async |_, ()| Ok(())).unwrap();
    let client = rig.builder().build().unwrap();
    client.peer(server.addr()).unwrap().call(NOTHING, &()).wait().unwrap();
    assert!(matches!(events.try_recv(), Ok(PeerEvent::Connected { .. })));
}

#[test]
fn handlers_and_observers_that_all_panic_in_their_drops_abort_nothing() {
    let (engine, alive) = (Engine::builder().background(false).build().unwrap(), Arc::new(()));
    for rpc in [Rpc::<(), ()>::new("first"), Rpc::new("second")] {
        let [handlers, observers] = [(); 2].map(|()| (alive.clone(), Bomb));
        engine.register_deferred(rpc, move |_, (), _| _ = black_box(&handlers)).unwrap();
        engine.on_peer_event(move |_| _ = black_box(&observers)).unwrap();
    }
    drop(engine);
    assert_eq!(Arc::strong_count(&alive), 1);
}

#[test]
fn error_of_a_device_that_panics_in_its_drop_fails_only_its_transfer() {
    struct Broken;
    impl DeviceMemory for Broken {
        fn size(&self) -> u64 {
            1
        }

        fn copy_to_host(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
            Err(io::Error::other(Bomb))
        }

        fn copy_from_host(&self, _: u64, _: &[u8]) -> io::Result<()> {
            Err(io::Error::other(Bomb))
        }
    }
    let pair = Rig::new("shm://", Mode::Background).pair();
    let source = pair.server.expose_read(vec![7]).unwrap();
    let failed = pair.peer.pull(&source.handle(), Device::new(Broken)).wait().map(drop);
    assert_eq!(failed.unwrap_err().kind(), ErrorKind::Io);
    assert_eq!(pair.peer.pull(&source.handle(), vec![0]).wait().unwrap(), [7]);
}
