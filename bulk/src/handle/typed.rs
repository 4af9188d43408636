//! The handles that programs see, whose types say what they are for.

use std::marker::PhantomData;
use std::ops::RangeBounds;

use petasos_na::Result;
use serde::{Deserializer, Serializer};

use super::{Handle, Purpose};
use crate::memory::Word;

/// A handle whose type says what it is for.
pub trait Typed {
    /// Gives `handle` this type.
    fn from_handle(handle: Handle) -> Self;
    /// The handle without its type.
    fn as_handle(&self) -> &Handle;
}

macro_rules! handle {
    ($(#[$doc:meta])* $name:ident, $purpose:expr) => {
        $(#[$doc])*
        ///
        /// Put it into a call's arguments or reply. Whoever holds it has that access, until the
        /// owner reclaims the memory; from then on every use is an error.
        #[derive(Clone, Debug)]
        pub struct $name(Handle);

        impl Typed for $name {
            fn from_handle(handle: Handle) -> Self {
                Self(handle)
            }

            fn as_handle(&self) -> &Handle {
                &self.0
            }
        }

        impl $name {
            /// The number of bytes.
            pub fn len(&self) -> u64 {
                self.0.size()
            }

            /// Whether there are no bytes.
            pub fn is_empty(&self) -> bool {
                self.0.size() == 0
            }

            /// A handle to a part of these bytes.
            ///
            /// A slice of the owner's whole handle has a key of its own, for which the owner serves
            /// nothing else. A slice of a slice keeps the key of the first. On a fabric, a peer that
            /// goes round Petasos can reach all of each segment that the slice touches.
            pub fn slice(&self, range: impl RangeBounds<u64>) -> Result<Self> {
                self.0.slice(range).map(Self)
            }
        }

        impl serde::Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                self.0.serialize($purpose, serializer)
            }
        }

        impl<'de> serde::Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                deserializer.deserialize_bytes($purpose).map(Self)
            }
        }
    };
}

handle! {
    /// A handle to memory that a peer has exposed for reading: the source of a pull.
    RemoteRead, Purpose::Read
}

handle! {
    /// A handle to memory that a peer has exposed for writing: the destination of a push.
    RemoteWrite, Purpose::Write
}

handle! {
    /// A handle to memory that a peer has exposed for both reading and writing.
    RemoteReadWrite, Purpose::ReadWrite
}

impl RemoteReadWrite {
    /// The same memory, as the source of a pull. It has the same key, so a peer that is given this
    /// and goes round Petasos can write too.
    pub fn reader(&self) -> RemoteRead {
        RemoteRead(self.0.clone())
    }

    /// The same memory, as the destination of a push. It has the same key, too.
    pub fn writer(&self) -> RemoteWrite {
        RemoteWrite(self.0.clone())
    }
}

/// A handle to a peer's `ExposedAtomics`. Put it into a call's arguments or reply.
#[derive(Clone, Debug)]
pub struct RemoteAtomics<W>(Handle, PhantomData<fn() -> W>);

impl<W: Word> RemoteAtomics<W> {
    const PURPOSE: Purpose =
        if size_of::<W>() == 4 { Purpose::Atomics32 } else { Purpose::Atomics64 };

    /// The number of words.
    pub fn len(&self) -> u64 {
        self.0.size() / size_of::<W>() as u64
    }

    /// Whether there are no words.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }
}

impl<W> Typed for RemoteAtomics<W> {
    fn from_handle(handle: Handle) -> Self {
        Self(handle, PhantomData)
    }

    fn as_handle(&self) -> &Handle {
        &self.0
    }
}

impl<W: Word> serde::Serialize for RemoteAtomics<W> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.serialize(Self::PURPOSE, serializer)
    }
}

impl<'de, W: Word> serde::Deserialize<'de> for RemoteAtomics<W> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_bytes(Self::PURPOSE).map(Self::from_handle)
    }
}
