//! Who runs an engine's rounds, and how they wait between them.
//!
//! One thread at a time has the duty. A thread that waits for a result takes it if it is free, and
//! parks otherwise. The background thread takes it when nobody else has run a round for a
//! millisecond, and gives it up to the first thread that waits.

mod background;
mod bell;
pub(crate) mod context;
mod descriptor;
mod driver;
mod duty;
mod relay;
mod spin;
mod tasks;
mod waiter;
mod world;

pub(crate) use self::bell::Bell;
pub(crate) use self::duty::{Duty, Pulse};
pub(crate) use self::relay::Relay;
pub(crate) use self::tasks::{Runnable, Tasks};
pub use self::world::{Hold, World};
