//! How a call fails.

use std::fmt;

use petasos_na::{Error, ErrorKind};

/// Why a call yielded no reply. These two cases are all that there will ever be.
///
/// ```
/// use petasos::{CallError, ErrorKind, Rpc};
///
/// const HALF: Rpc<u32, u32, String> = Rpc::new("example.half");
/// # let engine = petasos::Engine::new()?;
/// # let peer = engine.local_peer()?;
/// let unserved = peer.call(HALF, &3).wait().unwrap_err();
/// assert_eq!(unserved.kind(), Some(ErrorKind::UnknownRpc));
///
/// engine.register(HALF, async |_, n| if n % 2 == 0 { Ok(n / 2) } else { Err("odd".into()) })?;
/// assert_eq!(peer.call(HALF, &3).wait(), Err(CallError::App("odd".into())));
/// # Ok::<(), petasos::Error>(())
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum CallError<E = Error> {
    /// The handler ran, and returned this error.
    App(E),
    /// The call itself failed. [`Error::may_have_run`] says whether it is safe to repeat.
    Failed(Error),
}

impl<E> CallError<E> {
    /// The kind of failure, unless this is the handler's own error.
    pub fn kind(&self) -> Option<ErrorKind> {
        match self {
            Self::App(_) => None,
            Self::Failed(error) => Some(error.kind()),
        }
    }
}

impl<E> From<Error> for CallError<E> {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// For RPCs with the default error type, so that `?` works on their calls.
impl From<CallError> for Error {
    fn from(error: CallError) -> Self {
        use petasos_na::provider::ErrorExt;
        match error {
            CallError::App(error) => error.mark_as_run(),
            CallError::Failed(error) => error,
        }
    }
}

impl<E: fmt::Display> fmt::Display for CallError<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::App(error) => error.fmt(f),
            Self::Failed(error) => error.fmt(f),
        }
    }
}

impl<E: fmt::Debug + fmt::Display> std::error::Error for CallError<E> {}
