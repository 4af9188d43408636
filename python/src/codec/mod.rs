//! Python's values as arguments and replies.

mod decode;
mod encode;
mod types;

pub use self::decode::decode;
pub use self::encode::{Value, encode};
pub use self::types::Type;
