//! Buffers that all connections share, so that a busy one allocates nothing and an idle one holds
//! nothing.

/// The most bytes kept for reuse.
const MAX_SPARE: usize = 4 << 20;

/// The most bytes that all connections together hold for packets that came early.
pub(super) const MAX_EARLY: usize = 64 << 20;

#[derive(Default)]
pub(super) struct Buffers {
    pub packets: Spares,
    pub frames: Spares,
    early: usize,
}

impl Buffers {
    /// A copy of a payload that came early, unless too many wait already or memory is short.
    pub fn hold(&mut self, payload: &[u8]) -> Option<Vec<u8>> {
        if self.early >= MAX_EARLY {
            return None;
        }
        let mut copy = self.packets.take();
        copy.try_reserve(payload.len()).ok()?;
        copy.extend_from_slice(payload);
        self.early += copy.capacity();
        Some(copy)
    }

    /// Takes back what [`hold`](Self::hold) returned.
    pub fn release(&mut self, held: Vec<u8>) {
        self.early -= held.capacity();
        self.packets.give(held);
    }
}

/// Empty buffers of about one size.
#[derive(Default)]
pub(super) struct Spares {
    stack: Vec<Vec<u8>>,
    bytes: usize,
}

impl Spares {
    pub fn take(&mut self) -> Vec<u8> {
        let buffer = self.stack.pop().unwrap_or_default();
        self.bytes -= buffer.capacity();
        buffer
    }

    pub fn give(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() > 0 && self.bytes < MAX_SPARE {
            buffer.clear();
            self.bytes += buffer.capacity();
            self.stack.push(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn early_packets_share_one_budget() {
        let (mut buffers, payload) = (Buffers::default(), vec![0; 1 << 20]);
        let mut held: Vec<_> = (0..100).filter_map(|_| buffers.hold(&payload)).collect();
        assert_eq!(held.len(), MAX_EARLY >> 20);
        buffers.release(held.remove(0));
        assert!(buffers.hold(&payload).is_some());
    }
}
