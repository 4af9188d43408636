//! Frames within payloads: each is its length and then its bytes, and may go on in later packets.

use petasos_na::provider::{ConnId, PLACED_HEAD, Sink};
use petasos_na::{Error, ErrorKind, Result};

use super::buffers::Spares;
use crate::room::reserve;

/// The longest frame: 64 KiB of data, and room for the engine's head.
pub(super) const MAX_FRAME: usize = (64 << 10) + 64;

/// A frame that does not end in its first packet has at least this much there: its length, and the
/// bytes that say where the rest belongs.
pub(super) const MIN_START: usize = size_of::<u32>() + PLACED_HEAD;

/// The peer's payloads are not a series of frames.
fn malformed() -> Error {
    let text = format!("the peer sent a frame that is not 1 to {MAX_FRAME} bytes");
    Error::new(ErrorKind::Protocol, text)
}

/// Puts frames together from payloads, which it is given in order.
#[derive(Default)]
pub(super) enum Assembler {
    #[default]
    Between,
    /// A frame of `len` bytes is collected here.
    Collecting { frame: Vec<u8>, len: usize },
    /// The `len` bytes after `head` go straight to their place.
    Placing { head: [u8; PLACED_HEAD], len: usize, done: usize },
}

impl Assembler {
    pub fn feed(
        &mut self,
        mut payload: &[u8],
        conn: ConnId,
        spares: &mut Spares,
        sink: &mut dyn Sink,
    ) -> Result<()> {
        while !payload.is_empty() {
            match self {
                Self::Between => {
                    let (len, rest) = payload.split_first_chunk().ok_or_else(malformed)?;
                    let len = u32::from_le_bytes(*len) as usize;
                    if !(1..=MAX_FRAME).contains(&len) {
                        return Err(malformed());
                    }
                    payload = rest;
                    if let Some(frame) = payload.split_off(..len) {
                        sink.frame(conn, frame);
                        continue;
                    }
                    let (head, rest) = payload.split_first_chunk().ok_or_else(malformed)?;
                    if sink.place(conn, head, len - PLACED_HEAD).is_some() {
                        *self = Self::Placing { head: *head, len: len - PLACED_HEAD, done: 0 };
                        payload = rest;
                    } else {
                        *self = Self::Collecting { frame: spares.take(), len };
                    }
                }
                Self::Collecting { frame, len } => {
                    let part = take(&mut payload, *len - frame.len());
                    reserve(frame, part.len())?;
                    frame.extend_from_slice(part);
                    if frame.len() == *len {
                        sink.frame(conn, frame);
                        spares.give(std::mem::take(frame));
                        *self = Self::Between;
                    }
                }
                Self::Placing { head, len, done } => {
                    let part = take(&mut payload, *len - *done);
                    let range = *done..*done + part.len();
                    *done = range.end;
                    if let Some(place) = sink.place(conn, head, *len).and_then(|p| p.get_mut(range))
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

/// Splits up to `most` bytes off the front of `bytes`.
pub(super) fn take<'a>(bytes: &mut &'a [u8], most: usize) -> &'a [u8] {
    let (front, rest) = bytes.split_at(most.min(bytes.len()));
    *bytes = rest;
    front
}
