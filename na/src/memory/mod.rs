//! Memory that transfers touch.

mod arena;
mod span;

pub use arena::{Arena, Mapping};
pub use span::Span;
