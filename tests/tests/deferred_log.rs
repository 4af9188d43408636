//! Events reach the `tracing` subscriber later, outside the engine's lock. This has a process to
//! itself, as it sets the global subscriber.

use std::cell::RefCell;
use std::fmt::{Debug, Write};
use std::sync::Once;

use petasos_na::log;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};

thread_local! {
    /// A line for each call of `enabled`, and for each event.
    static HEARD: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

struct Recorder;

impl Subscriber for Recorder {
    fn register_callsite(&self, _: &'static Metadata<'static>) -> Interest {
        Interest::sometimes()
    }

    fn max_level_hint(&self) -> Option<tracing::level_filters::LevelFilter> {
        Some(Level::DEBUG.into())
    }

    fn enabled(&self, _: &Metadata<'_>) -> bool {
        HEARD.with_borrow_mut(|heard| heard.push("enabled".into()));
        true
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = event.metadata().level().to_string();
        event.record(&mut |field: &tracing::field::Field, value: &dyn Debug| {
            write!(line, " {field}={value:?}").unwrap();
        });
        HEARD.with_borrow_mut(|heard| heard.push(line));
    }

    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }

    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
}

fn subscribe() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| tracing::subscriber::set_global_default(Recorder).unwrap());
}

#[test]
fn subscriber_hears_nothing_until_events_are_emitted() {
    subscribe();
    let (name, count) = (String::from("a"), 2);
    log!(trace, unwanted = %std::fmt::from_fn(|_| panic!("it was formatted")));
    assert!(!log::has_deferred());
    log!(debug, %name, ?count, b = %count, c = ?name, d = name.as_str(), e = 5, "{name} {}", 7);
    log!(warn, count);
    drop(name);
    assert!(log::has_deferred() && HEARD.take().is_empty());
    log::emit_deferred();
    let first = r#"DEBUG message=a 7 name=a count=2 b=2 c="a" d="a" e=5"#;
    assert_eq!(HEARD.take(), ["enabled", first, "enabled", "WARN count=2"]);
    assert!(!log::has_deferred());
}

#[test]
fn events_beyond_the_bound_are_only_counted() {
    subscribe();
    (0..1030).for_each(|_| log!(info, "again"));
    log::emit_deferred();
    let heard = HEARD.take();
    assert_eq!(heard.iter().filter(|line| line.ends_with("again")).count(), 1024);
    assert!(heard.last().unwrap().ends_with("lost=6"));
}
