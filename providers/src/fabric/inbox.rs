//! The receiving half of a connection: putting messages in order, and cutting them into frames.

use std::collections::HashMap;

use petasos_na::Result;
use petasos_na::provider::{ConnId, PLACED_HEAD, Sink};

use super::explain::protocol;
use super::wire::{FRAME_PREFIX, Kind, MAX_FRAME};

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
        if !fits || self.early.insert(sequence, (kind, payload.to_vec())).is_some() {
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

/// The frame that the last message ended in the middle of.
#[derive(Default)]
pub(super) enum Frames {
    #[default]
    Between,
    /// Its bytes so far, from its length on.
    Gathering(Vec<u8>),
    /// Its body goes straight to where the engine wants it.
    Placing { head: [u8; PLACED_HEAD], len: usize, done: usize },
}

impl Frames {
    /// Takes the next bytes of the stream.
    #[inline]
    pub fn feed(&mut self, conn: ConnId, mut bytes: &[u8], sink: &mut dyn Sink) -> Result<()> {
        while !bytes.is_empty() {
            match self {
                Self::Between => match length(bytes)?.and_then(|len| bytes.split_at_checked(len)) {
                    Some((frame, rest)) => {
                        sink.frame(conn, &frame[FRAME_PREFIX..]);
                        bytes = rest;
                    }
                    None => *self = Self::Gathering(Vec::new()),
                },
                Self::Gathering(gathered) => {
                    // It stops once at the length, once at the head, and at the end.
                    let total = length(gathered)?;
                    let goal = match total {
                        None => FRAME_PREFIX,
                        Some(total) if gathered.len() < PLACEABLE => total.min(PLACEABLE),
                        Some(total) => total,
                    };
                    gathered.extend_from_slice(take(&mut bytes, goal - gathered.len()));
                    let Some(total) = total else { continue };
                    if gathered.len() == total {
                        sink.frame(conn, &gathered[FRAME_PREFIX..]);
                        *self = Self::Between;
                    } else if let Ok(head) = gathered[FRAME_PREFIX..].try_into()
                        && sink.place(conn, &head, total - PLACEABLE).is_some()
                    {
                        *self = Self::Placing { head, len: total - PLACEABLE, done: 0 };
                    }
                }
                Self::Placing { head, len, done } => {
                    let part = take(&mut bytes, *len - *done);
                    let range = *done..*done + part.len();
                    *done = range.end;
                    if let Some(place) =
                        sink.place(conn, head, *len).and_then(|all| all.get_mut(range))
                    {
                        place.copy_from_slice(part);
                    }
                    if done == len {
                        sink.placed(conn, head, *len);
                        *self = Self::Between;
                    }
                }
            }
        }
        Ok(())
    }
}

const PLACEABLE: usize = FRAME_PREFIX + PLACED_HEAD;

/// The length of the frame that `bytes` begin with, its prefix included, if they tell it yet.
#[inline]
fn length(bytes: &[u8]) -> Result<Option<usize>> {
    match bytes.first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize) {
        Some(len @ 1..=MAX_FRAME) => Ok(Some(FRAME_PREFIX + len)),
        Some(len) => Err(protocol(format_args!("it sent a frame of {len} bytes"))),
        None => Ok(None),
    }
}

fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    let taken;
    (taken, *bytes) = bytes.split_at(most.min(bytes.len()));
    taken
}

#[cfg(test)]
mod tests {
    use petasos_na::ErrorKind;
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::fabric::tests::Log;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn frames_survive_any_cut(frames in vec(vec(any::<u8>(), 1..40), 0..8), cut in 1..50usize) {
            let prefixed = |frame: &Vec<u8>| [&(frame.len() as u32).to_le_bytes()[..], frame].concat();
            let stream: Vec<u8> = frames.iter().flat_map(prefixed).collect();
            let (mut cutter, mut log) = (Frames::default(), Log::default());
            for part in stream.chunks(cut) {
                cutter.feed(ConnId(0), part, &mut log).unwrap();
            }
            prop_assert_eq!(log.frames, frames);
        }
    }

    #[test]
    fn zeros_and_oversized_frames_are_protocol_errors() {
        for prefix in [0, MAX_FRAME as u32 + 1, u32::MAX] {
            let fed = Frames::default().feed(ConnId(0), &prefix.to_le_bytes(), &mut Log::default());
            assert_eq!(fed.unwrap_err().kind(), ErrorKind::Protocol);
        }
    }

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
