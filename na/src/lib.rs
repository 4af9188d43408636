//! The network abstraction under Petasos.

mod addr;
mod error;
mod memory;
pub mod provider;
mod table;
mod time;

pub use addr::Addr;
pub use error::{Error, ErrorKind, Result};
