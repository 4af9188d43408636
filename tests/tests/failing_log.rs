//! A `tracing` subscriber that panics, as the usual one does once its output is closed. This has a
//! process to itself, as it sets the global subscriber.

use std::sync::atomic::{AtomicU32, Ordering};

use petasos::Rpc;
use petasos_tests::rig::{Mode, Rig};
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

static EVENTS: AtomicU32 = AtomicU32::new(0);

struct Broken;

impl Subscriber for Broken {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event()
    }

    fn event(&self, _: &Event<'_>) {
        EVENTS.fetch_add(1, Ordering::Relaxed);
        std::panic::resume_unwind(Box::new("the log is closed"));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

#[test]
fn engines_serve_while_every_event_panics() {
    const DOUBLE: Rpc<u32, u32> = Rpc::new("double");
    tracing::subscriber::set_global_default(Broken).unwrap();
    let pair = Rig::new("tcp://", Mode::Background).pair();
    pair.server.register(DOUBLE, async |_, number| Ok(2 * number)).unwrap();
    assert_eq!(pair.peer.call(DOUBLE, &2).wait(), Ok(4));
    assert!(EVENTS.load(Ordering::Relaxed) >= 2);
}
