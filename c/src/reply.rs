//! What a handler answers with.

use std::mem::ManuallyDrop;
use std::ops::{Deref, DerefMut};

use petasos::Error;
use serde::ser::{Error as _, Serialize, Serializer};

use crate::spare::Spare;
use crate::writer::Writer;

thread_local!(static SPARE: Spare<Writer> = const { Spare::new() });

/// A writer with more room than this is not kept.
const MOST_ROOM: usize = 16 << 10;

/// The writer that a handler is lent. Once it has been sent, the thread's next handler gets it.
pub(crate) struct Reply(ManuallyDrop<Box<Writer>>);

impl Reply {
    #[inline]
    pub fn new() -> Self {
        Self(ManuallyDrop::new(Spare::take(&SPARE).unwrap_or_else(|| Writer::lent().into())))
    }
}

impl Deref for Reply {
    type Target = Writer;

    #[inline]
    fn deref(&self) -> &Writer {
        &self.0
    }
}

impl DerefMut for Reply {
    #[inline]
    fn deref_mut(&mut self) -> &mut Writer {
        &mut self.0
    }
}

impl Drop for Reply {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: it is not used again.
        let mut writer = unsafe { ManuallyDrop::take(&mut self.0) };
        if writer.room() <= MOST_ROOM {
            writer.clear();
            Spare::put(&SPARE, writer);
        }
    }
}

impl Serialize for Reply {
    #[inline]
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(serializer)
    }
}

/// Why a call gets no reply.
pub(crate) enum Refusal {
    Error(Error),
    Own(Reply),
    /// The caller expects its RPC's own type, and would misread this.
    Unfit(Error),
}

impl Refusal {
    #[cold]
    pub fn new(error: Error, app_errors: bool) -> Self {
        if app_errors { Self::Unfit(error) } else { Self::Error(error) }
    }
}

impl Serialize for Refusal {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Error(error) => error.serialize(serializer),
            Self::Own(value) => value.serialize(serializer),
            Self::Unfit(error) => Err(S::Error::custom(format_args!(
                "the handler's error is not of its RPC's own type: {error}"
            ))),
        }
    }
}
