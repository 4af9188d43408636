//! Putting a connection's messages in order.

use std::collections::HashMap;

use petasos_na::Result;

use super::explain::protocol;
use super::wire::Kind;
use crate::room::reserve;

/// How far, in messages and in bytes, arrivals may run ahead: well beyond any sender's window.
const MAX_EARLY: (u32, usize) = (1024, 8 << 20);

/// Messages that came before their turn. A provider matches messages in order but may complete
/// them in any, and the first ones may overtake the news that the connection is up.
#[derive(Default)]
pub(super) struct Order {
    next: u32,
    early: HashMap<u32, (Kind, Vec<u8>)>,
    early_bytes: usize,
}

impl Order {
    /// Takes the turn of the message numbered `sequence`, if it is the next.
    #[inline]
    pub fn advance(&mut self, sequence: u32) -> bool {
        let is_next = sequence == self.next;
        self.next = self.next.wrapping_add(is_next.into());
        is_next
    }

    pub fn hold(&mut self, sequence: u32, kind: Kind, payload: &[u8]) -> Result<()> {
        self.early_bytes += payload.len();
        let fits =
            sequence.wrapping_sub(self.next) < MAX_EARLY.0 && self.early_bytes <= MAX_EARLY.1;
        let mut copy = Vec::new();
        reserve(&mut copy, payload.len())?;
        copy.extend_from_slice(payload);
        if !fits || self.early.insert(sequence, (kind, copy)).is_some() {
            return Err(protocol("a message was lost or repeated"));
        }
        Ok(())
    }

    /// The held message whose turn it is.
    #[inline]
    pub fn pop(&mut self) -> Option<(Kind, Vec<u8>)> {
        if self.early.is_empty() {
            return None;
        }
        let (kind, payload) = self.early.remove(&self.next)?;
        self.early_bytes -= payload.len();
        self.advance(self.next);
        Some((kind, payload))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_messages_wait_their_turn_across_the_wrap() {
        let mut order = Order { next: u32::MAX, ..Order::default() };
        assert!(!order.advance(0));
        order.hold(0, Kind::Close, b"last").unwrap();
        assert_eq!(order.pop(), None);
        assert!(order.advance(u32::MAX));
        assert_eq!(order.pop(), Some((Kind::Close, b"last".to_vec())));
    }

    #[test]
    fn repeated_distant_or_too_many_early_messages_are_refused() {
        let mut order = Order::default();
        order.hold(1, Kind::Data, &[]).unwrap();
        assert!(order.hold(1, Kind::Data, &[]).is_err());
        assert!(order.hold(u32::MAX, Kind::Data, &[]).is_err());
        assert!(order.hold(2, Kind::Data, &vec![0; MAX_EARLY.1 + 1]).is_err());
    }
}
