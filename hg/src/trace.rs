//! Following a chain of calls through several servers, as one trace.

use std::cell::Cell;
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::str::FromStr;

use petasos_na::provider::Time;
use petasos_na::{Error, ErrorKind, Result};
use tracing::Span;
use tracing::span::EnteredSpan;

const SAMPLED: u8 = 1;

thread_local! {
    /// Whether the next is in force. It stands apart, as a progress loop sets it aside each round.
    static IS_TRACED: Cell<bool> = const { Cell::new(false) };
    static CURRENT: Cell<Option<TraceContext>> = const { Cell::new(None) };
}

/// A place in a trace: the trace's id, and the id of one span in it.
///
/// A call that is made [in its scope](Self::in_scope) carries it. That call's handler runs in a
/// `tracing` span of the same trace, and the calls that the handler makes carry that on. As text it
/// is a W3C `traceparent`, which OpenTelemetry reads and writes.
///
/// ```
/// use petasos::{Engine, Rpc, TraceContext};
///
/// const WHICH: Rpc<(), Option<u128>> = Rpc::new("example.which");
///
/// let engine = Engine::new()?;
/// engine.register(WHICH, async |_, ()| Ok(TraceContext::current().map(|it| it.trace_id())))?;
/// let (peer, trace) = (engine.local_peer()?, TraceContext::random());
/// assert_eq!(trace.in_scope(|| peer.call(WHICH, &())).wait()?, Some(trace.trace_id()));
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct TraceContext {
    trace: [u8; 16],
    span: u64,
    flags: u8,
}

/// It is never 0. The clock tells a forked child's ids from its parent's.
fn random_id() -> u64 {
    RandomState::new().hash_one(Time::now()).max(1)
}

impl TraceContext {
    /// The root of a new trace.
    pub fn random() -> Self {
        let trace = u128::from(random_id()) << 64 | u128::from(random_id());
        Self { trace: trace.to_be_bytes(), span: random_id(), flags: SAMPLED }
    }

    /// The one that calls carry if they are made now: that of the handler or scope that is running.
    #[inline]
    pub fn current() -> Option<Self> {
        if IS_TRACED.get() { CURRENT.get() } else { None }
    }

    /// Runs `work` in this place of the trace. A call carries it if it is made there, wherever it is
    /// awaited.
    pub fn in_scope<R>(self, work: impl FnOnce() -> R) -> R {
        let span = tracing::info_span!(
            "trace",
            trace_id = format_args!("{:032x}", self.trace_id()),
            span_id = format_args!("{:016x}", self.span),
        );
        let _entered = CallSpan { span, trace: Some(self) }.enter();
        work()
    }

    /// The id of the whole trace.
    pub fn trace_id(&self) -> u128 {
        u128::from_be_bytes(self.trace)
    }

    /// The id of this span.
    pub fn span_id(&self) -> u64 {
        self.span
    }

    pub(crate) fn to_bytes(self) -> [u8; 25] {
        let mut bytes = [self.flags; 25];
        bytes[..16].copy_from_slice(&self.trace);
        bytes[16..24].copy_from_slice(&self.span.to_be_bytes());
        bytes
    }

    pub(crate) fn from_bytes(bytes: &[u8; 25]) -> Option<Self> {
        let (trace, rest) = bytes.split_first_chunk()?;
        Self::checked(
            u128::from_be_bytes(*trace),
            u64::from_be_bytes(*rest.first_chunk()?),
            bytes[24],
        )
    }

    fn checked(trace: u128, span: u64, flags: u8) -> Option<Self> {
        (trace != 0 && span != 0).then(|| Self { trace: trace.to_be_bytes(), span, flags })
    }
}

impl fmt::Display for TraceContext {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "00-{:032x}-{:016x}-{:02x}", self.trace_id(), self.span, self.flags)
    }
}

impl FromStr for TraceContext {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let hex = |field: &str, digits| {
            let is_hex = field.len() == digits && field.bytes().all(|it| it.is_ascii_hexdigit());
            u128::from_str_radix(field, 16).ok().filter(|_| is_hex)
        };
        let parse = || match text.trim().split('-').collect::<Vec<_>>()[..] {
            ["00", trace, span, flags] => {
                Self::checked(hex(trace, 32)?, hex(span, 16)? as u64, hex(flags, 2)? as u8)
            }
            _ => None,
        };
        parse().ok_or_else(|| {
            let form = "00-TRACE-SPAN-FLAGS, with 32, 16 and 2 hex digits and neither id zero";
            Error::new(ErrorKind::InvalidInput, format!("{text:?} is not a traceparent: {form}"))
        })
    }
}

/// What each step of a handler runs in: its call's span, and its place in a trace.
pub(crate) struct CallSpan {
    span: Span,
    trace: Option<TraceContext>,
}

impl CallSpan {
    pub const NONE: Self = Self { span: Span::none(), trace: None };

    /// The one that this thread is in.
    pub fn current() -> Self {
        Self { span: Span::current(), trace: TraceContext::current() }
    }

    /// For a call that came from `parent`, if it is traced.
    pub fn of_call(rpc: &str, peer: &dyn fmt::Display, parent: Option<TraceContext>) -> Self {
        let Some(parent) = parent else {
            return Self { span: tracing::debug_span!("call", rpc, %peer), trace: None };
        };
        let trace = TraceContext { span: random_id(), ..parent };
        let span = tracing::info_span!(
            "call",
            rpc,
            %peer,
            trace_id = format_args!("{:032x}", trace.trace_id()),
            span_id = format_args!("{:016x}", trace.span),
            parent_id = format_args!("{:016x}", parent.span),
        );
        Self { span, trace: Some(trace) }
    }

    pub fn enter(&self) -> Entered {
        let span = self.span.clone().entered();
        let outer = (IS_TRACED.replace(true), CURRENT.replace(self.trace));
        Entered { span, trace: self.trace, outer }
    }
}

/// Such a span, while this thread is in it.
pub(crate) struct Entered {
    span: EnteredSpan,
    trace: Option<TraceContext>,
    outer: (bool, Option<TraceContext>),
}

impl Entered {
    pub fn scope(&self) -> CallSpan {
        CallSpan { span: self.span.clone(), trace: self.trace }
    }
}

impl Drop for Entered {
    fn drop(&mut self) {
        IS_TRACED.set(self.outer.0);
        CURRENT.set(self.outer.1);
    }
}

/// While it lives this thread is in no trace, as it does other calls' work.
pub(crate) struct Untraced(bool);

impl Untraced {
    #[inline]
    pub fn enter() -> Self {
        Self(IS_TRACED.replace(false))
    }
}

impl Drop for Untraced {
    #[inline]
    fn drop(&mut self) {
        IS_TRACED.set(self.0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TEXT: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

    #[test]
    fn traceparent_is_read_as_people_paste_it_and_written_in_lower_case() {
        for text in [TEXT.to_owned(), format!(" {}\r\n", TEXT.to_uppercase())] {
            let trace: TraceContext = text.parse().unwrap();
            assert_eq!(
                (trace.span_id(), trace.to_string()),
                (0xb7ad_6b71_6920_3331, TEXT.to_owned())
            );
        }
        let zero = TEXT.replace("b7ad6b7169203331", &"0".repeat(16));
        for text in ["", &TEXT[1..], &TEXT[..54], &TEXT.replace("-b", "-+"), &zero] {
            assert!(text.parse::<TraceContext>().is_err(), "{text}");
        }
    }

    #[test]
    fn scopes_nest_and_a_progress_loop_is_in_none() {
        let (outer, inner) = (TraceContext::random(), TraceContext::random());
        assert_ne!(outer.trace_id(), inner.trace_id());
        outer.in_scope(|| {
            let untraced = Untraced::enter();
            assert_eq!(inner.in_scope(TraceContext::current), Some(inner));
            assert_eq!(TraceContext::current(), None);
            drop(untraced);
            assert_eq!(TraceContext::current(), Some(outer));
        });
        assert_eq!(TraceContext::current(), None);
    }
}
