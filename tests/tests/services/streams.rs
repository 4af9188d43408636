//! Streams in the simulator.

use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Arc, Mutex};

use petasos::{
    Bytes, Engine, ErrorKind, Group, Limits, Peer, Rpc, Sim, StreamSender, Streaming, TraceContext,
};
use petasos_tests::rig::{PATIENCE, is_idle, until};

use crate::{SECOND, stormy};

/// This many numbered items of 1 KiB.
const COUNT: Rpc<u32, Streaming<(u32, Bytes)>> = Rpc::new("test.count");
/// What the test sends.
const EVENTS: Rpc<(), Streaming<Bytes>> = Rpc::new("test.events");
const PING: Rpc<(), ()> = Rpc::new("test.ping");

struct Stage {
    sim: Sim,
    server: Engine,
    client: Engine,
    peer: Peer,
    sent: Arc<AtomicU32>,
    senders: Arc<Mutex<Vec<StreamSender<Bytes>>>>,
}

fn stage(sim: Sim, limit: impl Fn(&mut Limits)) -> Stage {
    let engine = || sim.engine().configure(|config| limit(&mut config.limits));
    let (server, client) = (engine().listen("sim://").build().unwrap(), engine().build().unwrap());
    let (sent, senders) = (Arc::new(AtomicU32::new(0)), Arc::new(Mutex::new(Vec::new())));
    let (counter, list) = (sent.clone(), senders.clone());
    let count = async move |sender: StreamSender<_>, end| {
        for number in 0..end {
            sender.send(&(number, vec![0; 1024].into())).await?;
            counter.fetch_add(1, SeqCst);
        }
        Ok(())
    };
    server.register_stream(COUNT, count).unwrap();
    server.register_stream(EVENTS, async move |it, ()| Ok(list.lock().unwrap().push(it))).unwrap();
    server.register(PING, async |_, ()| Ok(())).unwrap();
    Stage { peer: client.peer(server.addr()).unwrap(), sim, server, client, sent, senders }
}

#[test]
fn thousand_idle_or_stalled_subscribers_hold_little_and_delay_nobody() {
    let it = stage(Sim::new(1), |limits| (limits.max_calls, limits.max_calls_per_peer) = (4, 4));
    let idle: Vec<_> = (0..500).map(|_| it.peer.subscribe(EVENTS, &()).wait().unwrap()).collect();
    let mut stalled: Vec<_> =
        (0..500).map(|_| it.peer.subscribe(COUNT, &999).wait().unwrap()).collect();
    it.sim.sleep(SECOND).unwrap();
    assert!(it.sent.load(SeqCst) <= 500 * 64);
    assert_eq!(it.server.stats().counters.serving, 0);
    it.peer.call(PING, &()).timeout(SECOND / 1000).wait().unwrap();
    for expected in 0..999 {
        assert_eq!(stalled[7].next().wait().unwrap().unwrap().0, expected);
    }
    drop((idle, stalled));
    until(&it.client, || is_idle(&it.server) && is_idle(&it.client));
}

#[test]
fn stream_outlives_timeouts_and_ends_on_both_sides_with_a_silent_link() {
    let it = stage(Sim::new(1), |_| {});
    let mut events = it.peer.subscribe(EVENTS, &()).wait().unwrap();
    let sender = it.senders.lock().unwrap().pop().unwrap();
    assert_eq!(events.next().timeout(SECOND).wait().unwrap_err().kind(), Some(ErrorKind::TimedOut));
    let dropped = events.next().start();
    it.sim.sleep(3600 * SECOND).unwrap();
    sender.send(&"late".into()).wait().unwrap();
    until(&it.client, || dropped.is_finished());
    drop(dropped);
    assert_eq!(events.next().wait(), Ok(Some("late".into())));

    it.sim.partition(&it.client, &it.server).unwrap();
    let began = it.sim.elapsed();
    assert_eq!(events.next().wait().unwrap_err().kind(), Some(ErrorKind::Disconnected));
    sender.closed().wait().unwrap();
    assert_eq!(sender.try_send(&"".into()).unwrap_err().kind(), ErrorKind::Disconnected);
    assert!(it.sim.elapsed() - began <= 60 * SECOND);
}

#[test]
fn publisher_need_not_wait_and_waiting_sends_keep_their_order() {
    let it = stage(Sim::new(1), |_| {});
    let mut events = it.peer.subscribe(EVENTS, &()).wait().unwrap();
    let (sender, item) = (it.senders.lock().unwrap().pop().unwrap(), |n| vec![n; 40_000].into());
    let sends: Vec<_> = (0..9).map(|number| sender.send(&item(number)).start()).collect();
    assert_eq!(sender.try_send(&item(99)).unwrap_err().kind(), ErrorKind::Exhausted);
    drop(sender);
    (0..9).for_each(|number| assert_eq!(events.next().wait(), Ok(Some(item(number)))));
    assert_eq!(events.next().wait(), Ok(None));
    sends.into_iter().for_each(|send| send.wait().unwrap());
}

#[test]
fn peer_gets_only_its_share_of_the_streams() {
    let it = stage(Sim::new(1), |limits| limits.max_streams = 8);
    let mut own: Vec<_> = (0..4).map(|_| it.peer.subscribe(EVENTS, &()).wait().unwrap()).collect();
    let error = it.peer.subscribe(EVENTS, &()).wait().unwrap_err();
    assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::Exhausted, false));
    let other = it.sim.engine().build().unwrap();
    drop(other.peer(it.server.addr()).unwrap().subscribe(EVENTS, &()).wait().unwrap());
    own.pop();
    it.sim.sleep(SECOND).unwrap();
    own.push(it.peer.subscribe(EVENTS, &()).wait().unwrap());
}

#[test]
fn handler_that_holds_the_only_place_can_read_a_stream() {
    const READ: Rpc<(), u32> = Rpc::new("test.read");
    let it = stage(Sim::new(1), |limits| limits.max_calls = 1);
    let source = it.peer.clone();
    let read = async move |_, ()| {
        let (mut items, mut count) = (source.subscribe(COUNT, &300).await?, 0);
        while items.next().await?.is_some() {
            count += 1;
        }
        Ok(count)
    };
    it.client.register(READ, read).unwrap();
    let _link = it.peer.subscribe(EVENTS, &()).wait().unwrap();
    let client = it.senders.lock().unwrap()[0].peer();
    assert_eq!(client.call(READ, &()).wait(), Ok(300));
}

#[test]
fn handler_that_holds_the_only_place_gets_an_item_that_waits_on_another_core() {
    const READ: Rpc<(), Option<Bytes>> = Rpc::new("test.read");
    let engine = |cores| {
        let builder = Engine::builder().configure(|config| {
            // No heartbeat, and no look at a link, comes to help.
            let limits = &mut config.limits;
            (limits.peer_timeout, limits.connect_timeout) = (10 * PATIENCE, 10 * PATIENCE);
            limits.max_calls = 1;
        });
        builder.listen("tcp://127.0.0.1:0").cores(cores).build().unwrap()
    };
    // Each round has new engines. Just after a handler has waited, the next item may need no place.
    for _ in 0..6 {
        let (source, reader, sender) = (engine(1), engine(3), Arc::new(Mutex::new(None)));
        let slot = sender.clone();
        let keep = async move |it, ()| Ok(*slot.lock().unwrap() = Some(it));
        source.register_stream(EVENTS, keep).unwrap();
        // Threads get cores in turn.
        let subscribe = || reader.peer(source.addr()).unwrap().subscribe(EVENTS, &()).wait();
        let stream = std::thread::scope(|it| it.spawn(subscribe).join().unwrap()).unwrap();
        let stream = Arc::new(Mutex::new(Some(stream)));
        let read = async move |call: petasos::Call, ()| {
            let mut items = stream.lock().unwrap().take().unwrap();
            sender.lock().unwrap().take().unwrap().try_send(&Bytes::from("item"))?;
            while call.engine().status().queues.waiting_for_place == 0 {
                call.engine().sleep(SECOND / 50).await?;
            }
            Ok(items.next().await?)
        };
        reader.register(READ, read).unwrap();
        let call = source.peer(reader.addr()).unwrap().call(READ, &()).timeout(PATIENCE);
        assert_eq!(call.wait(), Ok(Some("item".into())));
    }
}

#[test]
fn mistakes_end_only_their_stream_and_say_why() {
    const PANIC: Rpc<(), Streaming<()>> = Rpc::new("test.panic");
    let it = stage(Sim::new(1), |limits| limits.max_message_size = 100_000);
    assert_eq!(it.peer.subscribe(PANIC, &()).wait().unwrap_err().kind(), ErrorKind::UnknownRpc);
    it.server.register_stream(PANIC, async |_, ()| panic!("on purpose")).unwrap();
    let error = it.peer.subscribe(PANIC, &()).wait().unwrap().next().wait().unwrap_err();
    assert!(error.to_string().contains("panicked: on purpose"), "{error}");

    let mut events = it.peer.subscribe(EVENTS, &()).wait().unwrap();
    it.senders.lock().unwrap()[0].try_send(&vec![0; 200_000].into()).unwrap();
    assert_eq!(events.next().wait().unwrap_err().kind(), Some(ErrorKind::TooLarge));
    it.peer.call(PING, &()).wait().unwrap();
}

#[test]
fn stream_is_whole_or_fails_after_a_prefix_while_links_break() {
    let run = |seed| {
        let (it, mut ends) = (stage(stormy(seed), |_| {}), [0, 0]);
        for _ in 0..30 {
            let Ok(mut items) = it.peer.retrying().subscribe(COUNT, &200).wait() else { continue };
            let mut count = 0;
            while let Ok(Some((number, _))) = items.next().wait() {
                assert_eq!(number, count, "seed {seed}");
                count += 1;
            }
            let is_whole = items.next().wait().is_ok();
            assert!(count == 200 || !is_whole, "seed {seed}");
            ends[usize::from(is_whole)] += 1;
        }
        assert!(ends[0] > 0 && ends[1] > 0, "seed {seed}: {ends:?}");
        until(&it.client, || is_idle(&it.server) && is_idle(&it.client));
        it.sim.audit().history
    };
    assert_eq!([1, 2, 3].map(run), [1, 2, 3].map(run));
}

#[test]
fn handler_runs_on_the_spawner_and_subscriber_under_tokio() {
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let handle = runtime.handle().clone();
    let server = Engine::builder().listen("tcp://").spawner(move |task| drop(handle.spawn(task)));
    let (server, client) = (server.build().unwrap(), Engine::new().unwrap());
    let count = async |sender: StreamSender<_>, end| {
        for number in 0..end {
            // This panics outside tokio.
            tokio::time::sleep(SECOND / 1000).await;
            sender.send(&(number, Bytes::default())).await?;
        }
        Ok(())
    };
    server.register_stream(COUNT, count).unwrap();
    let subscribe = client.peer(server.addr()).unwrap().subscribe(COUNT, &3);
    let task = runtime.spawn(async {
        let (mut items, mut seen) = (subscribe.await.unwrap(), Vec::new());
        while let Some((number, _)) = items.next().await.unwrap() {
            seen.push(number);
        }
        seen
    });
    assert_eq!(runtime.block_on(task).unwrap(), [0, 1, 2]);
}

#[test]
fn items_that_each_fit_in_a_message_arrive_although_together_they_do_not() {
    let it = stage(Sim::new(1), |limits| limits.max_message_size = 2000);
    let mut items = it.peer.subscribe(COUNT, &200).wait().unwrap();
    (0..200).for_each(|number| assert_eq!(items.next().wait().unwrap().unwrap().0, number));
    assert_eq!(items.next().wait(), Ok(None));

    let mut events = it.peer.subscribe(EVENTS, &()).wait().unwrap();
    let sender = it.senders.lock().unwrap().pop().unwrap();
    [1, 9000].into_iter().for_each(|len| sender.try_send(&vec![0; len].into()).unwrap());
    assert_eq!(events.next().wait(), Ok(Some(vec![0].into())));
    assert_eq!(events.next().wait().unwrap_err().kind(), Some(ErrorKind::TooLarge));
}

#[test]
fn large_items_that_a_peer_does_not_take_hold_only_its_share_of_memory() {
    let it = stage(Sim::new(1), |it| (it.max_message_size, it.max_buffered) = (1 << 20, 8 << 20));
    let (other, item) = (it.sim.engine().build().unwrap(), Bytes::from(vec![0; 1 << 20]));
    let peers = [&it.peer; 6].map(Peer::clone).into_iter().chain(other.peer(it.server.addr()));
    let mut streams: Vec<_> = peers.map(|it| it.subscribe(EVENTS, &()).wait().unwrap()).collect();
    let senders = it.senders.lock().unwrap();
    let taken = Vec::from_iter(senders.iter().map(|it| it.try_send(&item).is_ok()));
    assert_eq!(taken, [true, true, true, true, false, false, true]);
    assert_eq!(senders[4].send(&item).wait().unwrap_err().kind(), ErrorKind::Exhausted);
    it.sim.sleep(SECOND).unwrap();
    senders[4].send(&item).wait().unwrap();
    assert_eq!(streams[4].next().wait(), Ok(Some(item)));
}

#[test]
fn loop_over_sends_that_fail_at_once_lets_the_engine_go_on() {
    const SPIN: Rpc<(), bool> = Rpc::new("test.spin");
    let it = stage(Sim::new(1), |_| {});
    let _events = it.peer.subscribe(EVENTS, &()).wait().unwrap();
    let sender = it.senders.lock().unwrap().pop().unwrap();
    sender.end(Ok(()));
    let spin = async move |call: petasos::Call, ()| {
        let next_round = call.engine().sleep(std::time::Duration::ZERO).start();
        for _ in 0..1000 {
            sender.send(&Bytes::default()).await.unwrap_err();
        }
        Ok(next_round.is_finished())
    };
    it.server.register(SPIN, spin).unwrap();
    assert_eq!(it.peer.call(SPIN, &()).wait(), Ok(true));
}

#[test]
fn handler_of_a_stream_stays_in_its_subscribers_trace() {
    const WHICH: Rpc<(), Streaming<Option<u128>>> = Rpc::new("test.which");
    let (it, trace) = (stage(Sim::new(1), |_| {}), TraceContext::random());
    let which = async |sender: StreamSender<_>, ()| {
        sender.engine().sleep(SECOND).await?;
        sender.send(&TraceContext::current().map(|it| it.trace_id())).await
    };
    it.server.register_stream(WHICH, which).unwrap();
    let mut items = trace.in_scope(|| it.peer.subscribe(WHICH, &())).wait().unwrap();
    assert_eq!(items.next().wait(), Ok(Some(Some(trace.trace_id()))));
}

#[test]
fn statistics_list_only_the_programs_rpcs_and_a_limit_on_calls_is_refused() {
    const MORE: Rpc<(), Streaming<()>> = Rpc::new("test.more");
    let it = stage(Sim::new(1), |_| {});
    let error = it.server.register_stream(MORE.max_calls(1), async |_, ()| Ok(())).unwrap_err();
    assert!(error.to_string().contains("limits.max_streams"), "{error}");
    Group::from_list(&it.server, [it.server.addr()]).unwrap().join(0).unwrap();
    let names = Vec::from_iter(it.server.stats().rpcs.iter().map(|rpc| rpc.name));
    assert_eq!(names, ["test.count", "test.events", "test.ping"]);
}

#[test]
fn forked_child_that_ends_a_stream_drops_no_handler_of_its_parent() {
    const HOLD: Rpc<(), Streaming<Bytes>> = Rpc::new("test.hold");
    let it = stage(Sim::new(1), |_| {});
    let (held, list) = (Arc::new(()), it.senders.clone());
    let weak = Arc::downgrade(&held);
    let hold = async move |sender: StreamSender<Bytes>, ()| {
        let _held = weak.upgrade();
        list.lock().unwrap().push(sender.clone());
        sender.closed().await
    };
    it.server.register_stream(HOLD, hold).unwrap();
    let _items = it.peer.subscribe(HOLD, &()).wait().unwrap();
    it.sim.sleep(SECOND).unwrap();
    let (sender, mut status) = (it.senders.lock().unwrap().pop().unwrap(), -1);
    // SAFETY: the child takes no lock that another thread has, and ends without unwinding.
    unsafe {
        match libc::fork() {
            0 => {
                sender.end(Ok(()));
                drop(sender);
                libc::_exit(Arc::strong_count(&held) as i32)
            }
            child => libc::waitpid(child, &raw mut status, 0),
        }
    };
    assert_eq!(libc::WEXITSTATUS(status), 2);
}
