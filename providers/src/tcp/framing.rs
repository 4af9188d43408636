//! Finding the frames in a byte stream. Each follows its length, 32 bits little-endian.

use petasos_na::Payload;
use petasos_na::provider::{ConnId, PLACED_HEAD, Sink};
use petasos_na::{Error, ErrorKind, Result, copy};

use crate::room::reserve;

/// The longest frame: 512 KiB of data with its head.
pub(crate) const MAX_FRAME: usize = (512 << 10) + PLACED_HEAD;
pub(crate) const PREFIX: usize = 4;

/// What is known of the frame that has begun to arrive.
#[derive(Default)]
pub(crate) struct Framing {
    /// Its bytes so far, prefix included, unless it is being placed.
    partial: Payload,
    placing: Option<Placing>,
}

struct Placing {
    head: [u8; PLACED_HEAD],
    len: usize,
    arrived: usize,
}

/// The size of the frame at the front of `bytes`, prefix included, once its prefix is there.
#[inline]
fn size(bytes: &[u8]) -> Result<Option<usize>> {
    match bytes.first_chunk().map(|prefix| u32::from_le_bytes(*prefix) as usize) {
        Some(len) if len > MAX_FRAME => {
            let text = format!("protocol error: a frame of {len} bytes; is the peer Petasos?");
            Err(Error::new(ErrorKind::Protocol, text))
        }
        len => Ok(len.map(|len| PREFIX + len)),
    }
}

impl Framing {
    /// Where the next bytes of the stream belong, if they can be read straight there.
    pub fn destination<'a>(&self, conn: ConnId, sink: &'a mut dyn Sink) -> Option<&'a mut [u8]> {
        let Placing { head, len, arrived } = self.placing.as_ref()?;
        sink.place(conn, head, *len)?.get_mut(*arrived..)
    }

    /// Notes that `count` bytes went to the destination, or were discarded for want of one.
    pub fn advance(&mut self, conn: ConnId, count: usize, sink: &mut dyn Sink) {
        let Some(placing) = &mut self.placing else { return };
        placing.arrived += count;
        if placing.arrived == placing.len {
            sink.placed(conn, &placing.head, placing.len);
            self.placing = None;
        }
    }

    /// Takes the next bytes of the stream, and delivers the frames that they complete.
    #[inline]
    pub fn feed(&mut self, conn: ConnId, mut bytes: &[u8], sink: &mut dyn Sink) -> Result<()> {
        while !bytes.is_empty() {
            let used = if let Some(placing) = &self.placing {
                let count = bytes.len().min(placing.len - placing.arrived);
                if let Some(destination) = self.destination(conn, sink) {
                    copy::fill(destination, &bytes[..count]);
                }
                self.advance(conn, count, sink);
                count
            } else if self.partial.is_empty()
                && let Some(frame) = size(bytes)?.and_then(|size| bytes.get(..size))
            {
                sink.frame(conn, &frame[PREFIX..]);
                frame.len()
            } else {
                self.gather(conn, bytes, sink)?
            };
            bytes = &bytes[used..];
        }
        Ok(())
    }

    /// Adds to a partial frame up to its next boundary: of the prefix, the head, or the whole.
    fn gather(&mut self, conn: ConnId, bytes: &[u8], sink: &mut dyn Sink) -> Result<usize> {
        let goal = match size(&self.partial)? {
            None => PREFIX,
            Some(size) if self.partial.len() < PREFIX + PLACED_HEAD => {
                size.min(PREFIX + PLACED_HEAD)
            }
            Some(size) => size,
        };
        let used = bytes.len().min(goal - self.partial.len());
        let partial = self.partial.as_vec_for(goal);
        reserve(partial, used)?;
        copy::append(partial, &bytes[..used]);
        let Some(size) = size(&self.partial)? else { return Ok(used) };
        let (frame, rest) = (&self.partial[PREFIX..], size - self.partial.len());
        if rest == 0 {
            sink.frame(conn, frame);
        } else if let Ok(head) = frame.try_into()
            && sink.place(conn, &head, rest).is_some()
        {
            self.placing = Some(Placing { head, len: rest, arrived: 0 });
        } else {
            return Ok(used);
        }
        // An idle connection keeps nothing.
        self.partial = Payload::default();
        Ok(used)
    }
}
