//! Statuses, and the last error of each thread.

use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use petasos::{CallError, Error, ErrorKind};

use crate::boundary::{enter, invalid, text};

/// PETASOS_OK, or what went wrong. A later release may add more.
pub type Status = i32;

/// Success.
pub const PETASOS_OK: Status = 0;
/// The handler failed with an error of the RPC's own type; see petasos_rpc_set_app_errors.
pub const PETASOS_APP_ERROR: Status = -1;
/// Anything else.
pub const PETASOS_OTHER: Status = 1;
/// An address, setting or argument is not valid.
pub const PETASOS_INVALID_INPUT: Status = 2;
/// The transport or method is not available here.
pub const PETASOS_UNSUPPORTED: Status = 3;
/// No link to the peer could be made.
pub const PETASOS_UNREACHABLE: Status = 4;
/// The link to the peer ended.
pub const PETASOS_DISCONNECTED: Status = 5;
/// The deadline passed.
pub const PETASOS_TIMED_OUT: Status = 6;
/// The call that this work belongs to was cancelled.
pub const PETASOS_CANCELLED: Status = 7;
/// This engine, or the peer's, is shutting down or has closed.
pub const PETASOS_SHUT_DOWN: Status = 8;
/// The peer broke the wire protocol.
pub const PETASOS_PROTOCOL: Status = 9;
/// The two sides have different versions of the wire protocol or of an RPC.
pub const PETASOS_VERSION_MISMATCH: Status = 10;
/// The peer is not admitted, or the memory is not exposed for this access.
pub const PETASOS_PERMISSION_DENIED: Status = 11;
/// The peer has no handler for the RPC.
pub const PETASOS_UNKNOWN_RPC: Status = 12;
/// Arguments or a reply could not be encoded or decoded.
pub const PETASOS_ENCODING: Status = 13;
/// The handler ended without a reply.
pub const PETASOS_HANDLER_FAILED: Status = 14;
/// A message is over the size limit.
pub const PETASOS_TOO_LARGE: Status = 15;
/// Descriptors, memory or room in a queue ran out. Trying again later may work.
pub const PETASOS_EXHAUSTED: Status = 16;
/// The memory behind a handle was reclaimed, or its owner restarted.
pub const PETASOS_REVOKED: Status = 17;
/// A range lies outside its memory, or a word is misaligned.
pub const PETASOS_OUT_OF_RANGE: Status = 18;
/// The checksums of the two ends of a transfer differ.
pub const PETASOS_CORRUPTED: Status = 19;
/// The fabric reported an error, or its ports do not fit together.
pub const PETASOS_FABRIC: Status = 20;
/// The operating system, a file or a device reported an error.
pub const PETASOS_IO: Status = 21;
/// The address or RPC name is already taken.
pub const PETASOS_ALREADY_EXISTS: Status = 22;
/// The call is not allowed here: a wait in a handler that must not block, or any use after fork.
pub const PETASOS_WRONG_CONTEXT: Status = 23;
/// Memory cannot be returned, because nothing proves that the peer has let go of it.
pub const PETASOS_QUARANTINED: Status = 24;

const KINDS: [(Status, ErrorKind); 24] = [
    (PETASOS_OTHER, ErrorKind::Other),
    (PETASOS_INVALID_INPUT, ErrorKind::InvalidInput),
    (PETASOS_UNSUPPORTED, ErrorKind::Unsupported),
    (PETASOS_UNREACHABLE, ErrorKind::Unreachable),
    (PETASOS_DISCONNECTED, ErrorKind::Disconnected),
    (PETASOS_TIMED_OUT, ErrorKind::TimedOut),
    (PETASOS_CANCELLED, ErrorKind::Cancelled),
    (PETASOS_SHUT_DOWN, ErrorKind::ShutDown),
    (PETASOS_PROTOCOL, ErrorKind::Protocol),
    (PETASOS_VERSION_MISMATCH, ErrorKind::VersionMismatch),
    (PETASOS_PERMISSION_DENIED, ErrorKind::PermissionDenied),
    (PETASOS_UNKNOWN_RPC, ErrorKind::UnknownRpc),
    (PETASOS_ENCODING, ErrorKind::Encoding),
    (PETASOS_HANDLER_FAILED, ErrorKind::HandlerFailed),
    (PETASOS_TOO_LARGE, ErrorKind::TooLarge),
    (PETASOS_EXHAUSTED, ErrorKind::Exhausted),
    (PETASOS_REVOKED, ErrorKind::Revoked),
    (PETASOS_OUT_OF_RANGE, ErrorKind::OutOfRange),
    (PETASOS_CORRUPTED, ErrorKind::Corrupted),
    (PETASOS_FABRIC, ErrorKind::Fabric),
    (PETASOS_IO, ErrorKind::Io),
    (PETASOS_ALREADY_EXISTS, ErrorKind::AlreadyExists),
    (PETASOS_WRONG_CONTEXT, ErrorKind::WrongContext),
    (PETASOS_QUARANTINED, ErrorKind::Quarantined),
];

fn status_of(error: &Error) -> Status {
    KINDS.iter().find(|it| it.1 == error.kind()).map_or(PETASOS_OTHER, |it| it.0)
}

fn kind_of(status: Status) -> Option<ErrorKind> {
    KINDS.iter().find(|it| it.0 == status).map(|it| it.1)
}

struct Last {
    status: Status,
    error: Error,
    text: CString,
    from_handler: bool,
    moment: Moment,
}

thread_local!(static LAST: RefCell<Option<Last>> = const { RefCell::new(None) });

fn last<T>(look: impl FnOnce(&Last) -> Option<T>) -> Option<T> {
    LAST.try_with(|last| last.borrow().as_ref().and_then(look)).ok()?
}

/// How many failures the process has had. It tells a handler's errors from older ones, at less cost
/// than clearing the thread's for each call.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(crate) struct Moment(u64);

static FAILURES: AtomicU64 = AtomicU64::new(0);

impl Moment {
    pub const START: Self = Self(0);

    #[inline]
    pub fn now() -> Self {
        Self(FAILURES.load(Relaxed))
    }

    /// The error that `status` stands for: this thread's last, if that has it and came after this moment.
    pub fn error_for(self, status: Status) -> Error {
        last(|it| (it.status == status && it.moment > self).then(|| it.error.clone()))
            .unwrap_or_else(|| {
                let kind = kind_of(status).unwrap_or(ErrorKind::Other);
                Error::new(kind, format_args!("the handler failed with status {status} ({kind:?})"))
            })
    }
}

/// A failure, which has been made this thread's last error.
pub(crate) struct Failed(pub Status);

impl Failed {
    /// With what a peer's handler returned.
    #[cold]
    pub fn from_handler(error: Error) -> Self {
        Self::new(status_of(&error), CallError::App(error).into(), true)
    }

    /// With an error that only the reply can tell.
    #[cold]
    pub fn own_error() -> Self {
        let error = Error::other("the handler failed with an error of its RPC's own type");
        Self::new(PETASOS_APP_ERROR, CallError::App(error).into(), true)
    }

    #[cold]
    fn new(status: Status, error: Error, from_handler: bool) -> Self {
        let text = CString::new(error.to_string().replace('\0', "\\0")).unwrap_or_default();
        let moment = Moment(FAILURES.fetch_add(1, Relaxed) + 1);
        // A thread that is ending has only the status.
        let _ = LAST
            .try_with(|it| it.replace(Some(Last { status, error, text, from_handler, moment })));
        Self(status)
    }
}

impl From<Error> for Failed {
    #[cold]
    fn from(error: Error) -> Self {
        Self::new(status_of(&error), error, false)
    }
}

/// The text of this thread's last error, or "". It names the operation, the peer and the likely cure.
///
/// It is lent until this thread next fails, or blocks in Petasos, where a handler may fail.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_error_text() -> *const c_char {
    last(|it| Some(it.text.as_ptr())).unwrap_or(c"".as_ptr())
}

/// Whether the call that failed last on this thread may have run. If not, it is safe to repeat.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_error_may_have_run() -> bool {
    last(|it| Some(it.error.may_have_run())).unwrap_or(false)
}

/// Whether this thread's last error is one that a peer's handler returned.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_error_is_from_handler() -> bool {
    last(|it| Some(it.from_handler)).unwrap_or(false)
}

/// Makes this the thread's last error, and returns `status`. A handler ends with
/// `return petasos_fail(PETASOS_OTHER, "why");` to give its caller that status and text.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_fail(status: Status, message: *const c_char) -> Status {
    enter(|| {
        let kind =
            kind_of(status).ok_or_else(|| invalid(format!("{status} is no kind of error")))?;
        // SAFETY: the header's rule for text.
        Err(Error::new(kind, unsafe { text(message, "message") }?).into())
    })
}
