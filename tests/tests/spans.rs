//! The `tracing` span of each call. It has a process to itself, as it sets the global subscriber.

use std::cell::RefCell;
use std::fmt::{Debug, Write};
use std::sync::Mutex;
use std::time::Duration;

use petasos::{Call, Rpc, TraceContext};
use petasos_tests::rig::{Mode, Rig};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

/// Each span's name and fields. Its id is its position, from 1.
static SPANS: Mutex<Vec<String>> = Mutex::new(Vec::new());

thread_local! {
    static ENTERED: RefCell<Vec<u64>> = const { RefCell::new(Vec::new()) };
}

struct Recorder;

impl Subscriber for Recorder {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_span()
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        let mut text = span.metadata().name().to_owned();
        span.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(text, " {field}={value:?}").unwrap();
        });
        let mut spans = SPANS.lock().unwrap();
        spans.push(text);
        Id::from_u64(spans.len() as u64)
    }

    fn enter(&self, span: &Id) {
        ENTERED.with_borrow_mut(|entered| entered.push(span.into_u64()));
    }

    fn exit(&self, _: &Id) {
        ENTERED.with_borrow_mut(Vec::pop);
    }

    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn event(&self, _: &Event<'_>) {}
}

/// The spans that this thread is in, and who is calling.
type Seen = (Vec<u64>, String);

fn seen(call: &Call) -> petasos::Result<Seen> {
    Ok((ENTERED.with_borrow(Vec::clone), call.caller().to_string()))
}

#[test]
fn every_kind_of_handler_runs_in_one_span_that_names_the_rpc_and_the_peer() {
    tracing::subscriber::set_global_default(Recorder).unwrap();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let rpcs @ [prompt, waiting, blocking, deferred] =
        ["prompt", "waiting", "blocking", "deferred"].map(Rpc::<(), Seen>::new);
    for (listen, spawned) in [("tcp://", false), ("shm://", false), ("shm://", true)] {
        let (rig, runtime) = (Rig::new(listen, Mode::Background), runtime.handle().clone());
        let server = rig.drive(match spawned {
            true => rig.listening().spawner(move |task| drop(runtime.spawn(task))),
            false => rig.listening(),
        });
        server.register(prompt, async |call, ()| seen(&call)).unwrap();
        let after_a_wait = async |call: Call, ()| {
            call.engine().sleep(Duration::from_millis(1)).await?;
            seen(&call)
        };
        server.register(waiting, after_a_wait).unwrap();
        server.register_blocking(blocking, |call, ()| seen(&call)).unwrap();
        server.register_deferred(deferred, |call, (), reply| reply.send(seen(&call))).unwrap();
        let client = rig.client();
        for rpc in rpcs {
            SPANS.lock().unwrap().clear();
            let (entered, peer) =
                client.peer(server.addr()).unwrap().call(rpc, &()).wait().unwrap();
            let expected = format!("call rpc={:?} peer={peer}", rpc.name());
            assert_eq!((entered, SPANS.lock().unwrap().clone()), (vec![1], vec![expected]));

            SPANS.lock().unwrap().clear();
            let (trace, server) = (TraceContext::random(), client.peer(server.addr()).unwrap());
            let (entered, _) = trace.in_scope(|| server.call(rpc, &())).wait().unwrap();
            let (id, root) = (format!("trace_id={:032x}", trace.trace_id()), trace.span_id());
            let spans = SPANS.lock().unwrap().clone();
            assert_eq!((entered, &spans[0]), (vec![2], &format!("trace {id} span_id={root:016x}")));
            assert!(
                spans[1].contains(&id) && spans[1].ends_with(&format!("parent_id={root:016x}"))
            );
        }
    }
}
