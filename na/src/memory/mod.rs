//! Host memory as providers see it: spans, and the shared mappings behind pools and rings.

mod arena;
mod span;

pub use self::arena::{Arena, Mapping};
pub use self::span::Span;
