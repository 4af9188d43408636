//! Errors: a kind to match on, and a text that explains.

use std::cell::Cell;
use std::fmt::{self, Display, Write as _};
use std::io;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// The result of a Petasos operation.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// The most characters of a peer's text that are kept.
const MAX_PEER_TEXT: usize = 2048;

macro_rules! kinds {
    ($($(#[$doc:meta])* $name:ident = $code:literal,)*) => {
        /// What went wrong, for programs to match on.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum ErrorKind { $($(#[$doc])* $name,)* }

        /// The number that stands for `kind` on the wire. It is never 0, which means success.
        pub(crate) fn kind_to_code(kind: ErrorKind) -> u8 {
            match kind { $(ErrorKind::$name => $code,)* }
        }

        /// The kind for a number from the wire. A kind from a later release reads as `Other`.
        pub(crate) fn kind_from_code(code: u8) -> ErrorKind {
            match code { $($code => ErrorKind::$name,)* _ => ErrorKind::Other }
        }
    };
}

kinds! {
    /// Anything else, including errors made by [`Error::other`].
    Other = 1,
    /// An address, setting or argument is not valid.
    InvalidInput = 2,
    /// The transport or method is not available here.
    Unsupported = 3,
    /// No link to the peer could be made.
    Unreachable = 4,
    /// The link to the peer ended.
    Disconnected = 5,
    /// The deadline passed.
    TimedOut = 6,
    /// The call that this work belongs to was cancelled.
    Cancelled = 7,
    /// This engine, or the peer's, is shutting down or has closed.
    ShutDown = 8,
    /// The peer broke the wire protocol.
    Protocol = 9,
    /// The two sides have different versions of the wire protocol or of an RPC.
    VersionMismatch = 10,
    /// The peer is not admitted, or the memory is not exposed for this access.
    PermissionDenied = 11,
    /// The peer has no handler for the RPC.
    UnknownRpc = 12,
    /// Arguments or a reply could not be encoded or decoded.
    Encoding = 13,
    /// The handler panicked, or ended without a reply.
    HandlerFailed = 14,
    /// A message is over the size limit.
    TooLarge = 15,
    /// Descriptors, memory or room in a queue ran out. Trying again later may work.
    Exhausted = 16,
    /// The memory behind a handle was reclaimed, or its owner restarted.
    Revoked = 17,
    /// A range lies outside its memory, or a word is misaligned.
    OutOfRange = 18,
    /// The checksums of the two ends of a transfer differ.
    Corrupted = 19,
    /// The fabric reported an error, or its ports do not fit together; see [`Error::vendor_code`].
    Fabric = 20,
    /// The operating system, a file or a device reported an error.
    Io = 21,
    /// The address or RPC name is already taken.
    AlreadyExists = 22,
    /// The call is not allowed here: a blocking wait in an async handler, or any use after `fork`.
    WrongContext = 23,
    /// Memory cannot be returned, because nothing proves that the peer has let go of it.
    Quarantined = 24,
}

/// A failure, with a text that names the operation, the peer and the likely cure.
///
/// It can be serialized, and is the default error type of an RPC. Two are equal if their kinds, texts
/// and vendor codes are.
#[derive(Clone)]
pub struct Error(Box<Inner>);

#[derive(Clone)]
struct Inner {
    kind: ErrorKind,
    message: String,
    may_have_run: bool,
    vendor_code: Option<i32>,
}

impl Error {
    /// An error of the given kind.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Display) -> Self {
        let message = message.to_string();
        Self(Box::new(Inner { kind, message, may_have_run: false, vendor_code: None }))
    }

    /// An error of kind [`ErrorKind::Other`].
    pub fn other(message: impl Display) -> Self {
        Self::new(ErrorKind::Other, message)
    }

    /// What went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Whether the failed call or atomic may have taken effect. If not, it is safe to repeat.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// The device's own error number, if a fabric reported one.
    pub fn vendor_code(&self) -> Option<i32> {
        self.0.vendor_code
    }

    /// Puts `context` and a colon before the text.
    #[must_use]
    pub fn context(mut self, context: impl Display) -> Self {
        self.0.message = format!("{context}: {}", self.0.message);
        self
    }
}

/// Ways to build errors that only the library itself needs.
pub trait ErrorExt {
    /// Changes the kind, and keeps the text.
    fn with_kind(self, kind: ErrorKind) -> Self;
    /// Records the device's error number.
    fn with_vendor_code(self, code: i32) -> Self;
    /// Records that a handler started, for the caller to be told.
    fn mark_as_run(self) -> Self;
    /// Records, and says in the text, whether the operation may have taken effect.
    fn with_fate(self, may_have_run: bool) -> Self;
}

impl ErrorExt for Error {
    fn with_kind(mut self, kind: ErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    fn with_vendor_code(mut self, code: i32) -> Self {
        self.0.vendor_code = Some(code);
        self
    }

    fn mark_as_run(mut self) -> Self {
        self.0.may_have_run = true;
        // That was said of an operation which the handler started, and not of its own call.
        if self.0.message.contains(NOT_RUN) {
            self.0.message = self.0.message.replace(NOT_RUN, " (that one never started)");
        }
        self
    }

    fn with_fate(mut self, may_have_run: bool) -> Self {
        self.0.may_have_run = false;
        self = if may_have_run { self.mark_as_run() } else { self };
        self.0.message += if may_have_run { " (it may have run)" } else { NOT_RUN };
        self
    }
}

const NOT_RUN: &str = " (it did not run)";

thread_local! {
    static FROM_HANDLER: Cell<bool> = const { Cell::new(false) };
}

/// Runs `convert`, which encodes or decodes what a handler failed with. That handler ran, so no
/// [`Error`] in there, however deep, may tell the caller that its call is safe to repeat.
pub fn as_handler_error<R>(convert: impl FnOnce() -> R) -> R {
    struct Restore(bool);
    impl Drop for Restore {
        fn drop(&mut self) {
            FROM_HANDLER.set(self.0);
        }
    }
    let _restore = Restore(FROM_HANDLER.replace(true));
    convert()
}

/// The error for `len` bytes that could not be allocated.
#[cold]
pub fn out_of_memory(len: usize) -> Error {
    let text = format!("cannot allocate {len} bytes; the process or the host is out of memory");
    Error::new(ErrorKind::Exhausted, text)
}

/// Fails unless `len` bytes could be allocated now. It is for code that would abort otherwise.
pub fn check_room(len: usize) -> Result<()> {
    let mut trial = Vec::<u8>::new();
    trial.try_reserve_exact(len).map_err(|_| out_of_memory(len))?;
    // The compiler takes an allocation that nothing uses to have succeeded.
    Ok(drop(std::hint::black_box(trial)))
}

impl PartialEq for Error {
    fn eq(&self, other: &Self) -> bool {
        (self.kind(), self.vendor_code()) == (other.kind(), other.vendor_code())
            && self.0.message == other.0.message
    }
}

impl Eq for Error {}

/// Makes a peer's text safe for logs and terminals: bounded, with nothing unprintable in it.
pub fn printable(text: &[u8]) -> String {
    let bounded = &text[..text.len().min(4 * MAX_PEER_TEXT)];
    let mut safe = String::new();
    for character in String::from_utf8_lossy(bounded).chars().take(MAX_PEER_TEXT) {
        match character {
            '"' | '\'' | '\\' => safe.push(character),
            _ => drop(write!(safe, "{}", character.escape_debug())),
        }
    }
    safe
}

impl Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

// `main` and `unwrap` print this form, so it carries the whole explanation.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.0.kind, self.0.message)
    }
}

impl std::error::Error for Error {}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        let (kind, cure) = match error.raw_os_error() {
            Some(libc::EMFILE | libc::ENFILE) => {
                (ErrorKind::Exhausted, "; raise the descriptor limit with \"ulimit -n\"")
            }
            Some(libc::ENOMEM | libc::ENOBUFS) => {
                (ErrorKind::Exhausted, "; the process or the host is out of memory")
            }
            Some(libc::EFBIG) => (ErrorKind::Io, "; raise the limit with \"ulimit -f\""),
            Some(libc::EADDRINUSE) => (ErrorKind::AlreadyExists, "; pick another port or name"),
            Some(libc::ECONNREFUSED) => (ErrorKind::Unreachable, "; is the server running?"),
            Some(libc::EHOSTUNREACH | libc::ENETUNREACH) => (ErrorKind::Unreachable, ""),
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format_args!("{error}{cure}"))
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error.kind() {
            ErrorKind::TimedOut => io::ErrorKind::TimedOut,
            ErrorKind::InvalidInput => io::ErrorKind::InvalidInput,
            ErrorKind::PermissionDenied => io::ErrorKind::PermissionDenied,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}

impl Serialize for Error {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let marked = FROM_HANDLER.get().then(|| self.clone().mark_as_run());
        let Inner { kind, message, may_have_run, vendor_code } =
            &*marked.as_ref().unwrap_or(self).0;
        (kind_to_code(*kind), may_have_run, vendor_code, message).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Error {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let (code, may_have_run, vendor_code, text): (u8, _, _, String) =
            Deserialize::deserialize(deserializer)?;
        let (kind, message) = (kind_from_code(code), printable(text.as_bytes()));
        let error = Self(Box::new(Inner { kind, message, may_have_run, vendor_code }));
        Ok(if FROM_HANDLER.get() { error.mark_as_run() } else { error })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn peer_text_cannot_drive_a_terminal() {
        let text = "a\x1b[2J\n\u{202e}\"é\"";
        assert_eq!(printable(text.as_bytes()), "a\\u{1b}[2J\\n\\u{202e}\"é\"");
        assert_eq!(printable(&[b'x'; 100_000]).len(), MAX_PEER_TEXT);
    }

    #[test]
    fn kind_from_a_later_release_reads_as_other() {
        assert_eq!(kind_from_code(200), ErrorKind::Other);
        assert_eq!(kind_from_code(kind_to_code(ErrorKind::Revoked)), ErrorKind::Revoked);
    }
}
