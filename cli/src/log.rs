//! A subscriber that writes the library's events to standard error, one a line.

use std::fmt::{Debug, Write};

use petasos::{Error, Result};
use tracing::field::Field;
use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::{Event, Metadata, Subscriber};

use crate::output::{complain, usage};

const VARIABLE: &str = "PETASOS_LOG";

pub fn install() -> Result<()> {
    let level = match std::env::var_os(VARIABLE).unwrap_or_default().to_string_lossy().trim() {
        "" => LevelFilter::WARN,
        text => text.parse().map_err(|_| {
            usage(format!("{VARIABLE} is \"{text}\"; use off, error, warn, info, debug or trace"))
        })?,
    };
    tracing::subscriber::set_global_default(Log(level)).map_err(Error::other)
}

struct Log(LevelFilter);

impl Subscriber for Log {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.is_event() && *metadata.level() <= self.0
    }

    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(self.0)
    }

    fn event(&self, event: &Event<'_>) {
        let mut line = format!("{}:", event.metadata().level().as_str().to_lowercase());
        event.record(&mut |field: &Field, value: &dyn Debug| {
            let _ = match field.name() {
                "message" => write!(line, " {value:?}"),
                name => write!(line, " {name}={value:?}"),
            };
        });
        complain(line);
    }

    // No span is ever enabled.
    fn new_span(&self, _: &Attributes<'_>) -> Id {
        Id::from_u64(1)
    }
    fn record(&self, _: &Id, _: &Record<'_>) {}
    fn record_follows_from(&self, _: &Id, _: &Id) {}
    fn enter(&self, _: &Id) {}
    fn exit(&self, _: &Id) {}
}
