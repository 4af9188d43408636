//! Access to a peer's memory: transfers and atomics.
//!
//! A transfer is cut into pieces. The requester opens a piece with a key and a range, which the
//! owner checks. Its bytes then move in one of three ways:
//!
//! ```text
//! messages   Open, Data..., Done
//! ask        Open, Grant, (the requester's GET or PUT), Release
//! offer      Open with a grant, (the owner's GET or PUT), Done
//! ```
//!
//! Either side can answer a one-sided way with `Decline`, and the piece goes in messages. Both sides
//! keep a [`Piece`], which pins its region: memory goes back to its user when no piece is left.

mod data;
mod direct;
mod owner;
mod piece;
mod region;
mod requester;
mod staging;
mod transfer;

use std::collections::VecDeque;

use slab::Slab;

pub(crate) use self::piece::Piece;
pub use self::region::Permission;
pub(crate) use self::region::{RegionId, Regions};
pub(crate) use self::staging::{Staging, StagingJob};
pub(crate) use self::transfer::Transfer;
pub use self::transfer::{Action, Extent, Planner, Way};
use crate::provider::OpId;
use crate::state::TicketId;

/// The most pieces that one side of a link may have open.
const MAX_PIECES: usize = 64;
/// The longest piece that is planned for messages, and the longest that is ever staged.
const MESSAGE_PIECE: usize = 512 << 10;
/// The longest piece of all.
const DIRECT_PIECE: usize = 4 << 20;

/// A link's transfers and pieces.
#[derive(Default)]
pub(crate) struct Lanes {
    /// Our transfers that have pieces left to open, in turn. Some may have ended meanwhile.
    pub transfers: VecDeque<TicketId>,
    /// The pieces that we opened, by slot.
    ours: Slab<OpId>,
    /// The pieces that the peer opened, by its slot.
    theirs: Vec<Option<OpId>>,
    /// Pieces with data to send, in order. Some may have ended meanwhile.
    sending: VecDeque<OpId>,
    /// The bytes of our open pieces that were planned for messages.
    window: usize,
}

impl Lanes {
    pub fn is_busy(&self) -> bool {
        !self.transfers.is_empty()
            || !self.ours.is_empty()
            || self.theirs.iter().any(Option::is_some)
    }
}
