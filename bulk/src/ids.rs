//! The engine's names for its things, which this crate only hands back.

use petasos_na::table::id;

id! {
    /// Names a link.
    pub LinkId
}

id! {
    /// Names an operation: a transfer, a reclaim, or a wait for a buffer.
    pub OperationId
}
