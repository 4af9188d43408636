//! libfabric, loaded at run time, behind a small safe layer.
//!
//! Objects close when dropped, and keep their parents open until then. Nothing here locks: a domain
//! and all that hangs from it belong to one provider, which is what `FI_THREAD_DOMAIN` asks for.

pub(super) mod abi;
mod endpoint;
mod environment;
mod info;
mod library;
mod object;
mod queues;
mod signals;

pub(super) use self::endpoint::{Address, AddressVector, Endpoint, Listener, Local, Mark, Remote};
pub(super) use self::info::{Info, Kind, Query};
pub(super) use self::library::{Errno, Library, Version, check_descriptors};
pub(super) use self::object::{Context, Domain, Region};
pub(super) use self::queues::{CompletionQueue, Event, EventQueue, Failure, Origin, Queue};
