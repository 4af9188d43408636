//! A lock-free queue of frames from one process to another, and how each side sleeps on it.
//!
//! A frame takes one slot of a cache line, whose first word holds its sequence number and length.
//! A short frame lies in the rest of that line, so it crosses in one cache miss; a longer one lies
//! in a ring of bytes. The reader reports what it has consumed only now and then, and the writer
//! looks only when it runs out of room.
//!
//! Frames are published in groups. Touching a line that the other side has stalls a core for a trip
//! between the two, but such trips overlap. So the writer gathers a group's slots and stores them
//! together, the first one last, and the reader learns from that one which others to fetch.
//!
//! The other side may write anything at any time. Each side therefore keeps its own positions,
//! and nothing that it reads from the memory is used as an index.

use std::sync::atomic::Ordering::{self, Acquire, Relaxed, Release, SeqCst};

use petasos_na::copy;

/// The words of a slot.
pub(super) const SLOT_WORDS: usize = 8;
/// The longest frame that lies in its slot.
pub(super) const INLINE: usize = (SLOT_WORDS - 1) * 8;

/// The most frames in a group. A longer burst is published as it goes, so both sides can work.
const GROUP: usize = 8;

/// The words that the two sides share beside the slots.
#[derive(Clone, Copy)]
pub(crate) enum Control {
    ConsumedSlots,
    ConsumedBytes,
    /// 1 while the reader wants a doorbell for the next frame.
    ReaderAsleep,
    /// 1 while the writer wants a doorbell for room.
    WriterAsleep,
}

/// A shared word. It is a trait so that a model checker can run this code.
pub(crate) trait Word {
    fn load(&self, order: Ordering) -> u64;
    fn store(&self, value: u64, order: Ordering);
    fn swap(&self, value: u64, order: Ordering) -> u64;
    fn fence(order: Ordering);
    /// Hints that its cache line is about to be read, and to be written.
    fn expect_load(&self) {}
    fn expect_store(&self) {}
}

/// The memory of one ring, which starts out zeroed.
pub(crate) trait Memory {
    type Word: Word;
    const SLOTS: u64;
    const BYTES: u64;
    /// At most three quarters of `BYTES`: a writer without room then always gets a report.
    const MAX_FRAME: usize;

    fn control(&self, word: Control) -> &Self::Word;
    fn slot(&self, index: usize) -> &[Self::Word; SLOT_WORDS];
    /// A later release store must cover these bytes, so stores that go past the cache are fenced here.
    fn write(&self, offset: usize, from: &[u8]);
    fn read(&self, offset: usize, into: &mut [u8]);
}

/// A count of slots and of bytes since the ring began.
#[derive(Clone, Copy, Default)]
struct Position {
    slots: u64,
    bytes: u64,
}

impl Position {
    fn sequence(self) -> u64 {
        (self.slots + 1) & u64::from(u32::MAX)
    }

    /// The index of the slot that is `ahead` of this position.
    fn index<M: Memory>(self, ahead: u64) -> usize {
        ((self.slots + ahead) % M::SLOTS) as usize
    }
}

/// A slot's first word is the sequence number, the frames that follow in its group, and the length.
const SEQUENCE_SHIFT: u32 = 32;
const FOLLOWERS_SHIFT: u32 = 24;
const LEN_MASK: u64 = (1 << FOLLOWERS_SHIFT) - 1;

/// Where `len` bytes at `position` begin, and how many lie before the ring wraps.
fn wrap<M: Memory>(position: u64, len: usize) -> (usize, usize) {
    let offset = position % M::BYTES;
    (offset as usize, len.min((M::BYTES - offset) as usize))
}

/// Whether the other side is asleep and must be rung. Pairs with the fence in `fall_asleep`: either
/// the sleeper's last look sees what we stored before this, or we see its flag.
#[inline]
fn must_ring<M: Memory>(memory: &M, flag: Control) -> bool {
    M::Word::fence(SeqCst);
    memory.control(flag).load(Relaxed) != 0 && memory.control(flag).swap(0, Relaxed) != 0
}

/// Asks for a doorbell. The caller must then look once more.
fn fall_asleep<M: Memory>(memory: &M, flag: Control) {
    memory.control(flag).swap(1, Relaxed);
    M::Word::fence(SeqCst);
}

pub(crate) struct Writer<M> {
    pub memory: M,
    /// The slots that are published, and the bytes that are written.
    written: Position,
    consumed: Position,
    /// The ring bytes that the last refused frame needed, and those that the group has.
    wanted: u64,
    group_bytes: u64,
    /// Where the bytes ended when they were last found spent.
    spent: u64,
    /// The unpublished frames, each with its length; how many they are; and how many they may become
    /// without a look at the reader.
    group: Box<[(u64, [u8; INLINE]); GROUP]>,
    held: usize,
    room: usize,
}

impl<M: Memory> Writer<M> {
    pub fn new(memory: M) -> Self {
        let (written, consumed, wanted, group_bytes, spent, held, room) = Default::default();
        let group = Box::new([(0, [0; INLINE]); GROUP]);
        Self { memory, written, consumed, wanted, group_bytes, spent, group, held, room }
    }

    /// Takes a frame that fits a slot and the group, and returns its place. It may wait for `flush`.
    #[inline]
    pub fn reserve(&mut self, len: usize) -> Option<&mut [u8]> {
        (len <= INLINE && self.held < self.room).then(|| &mut self.take_slot(len)[..len])
    }

    /// Writes any frame of at most `MAX_FRAME` bytes, if there is room. It may wait likewise.
    #[inline]
    pub fn push(&mut self, head: &[u8], body: &[u8]) -> bool {
        if self.held >= self.room {
            self.publish();
        }
        let len = head.len() + body.len();
        self.wanted = if len > INLINE { len.next_multiple_of(64) as u64 } else { 0 };
        if !self.fits() && !self.has_room() {
            return false;
        }
        if len <= INLINE {
            let line = self.take_slot(len);
            copy::short(line, head);
            copy::short(&mut line[head.len()..], body);
            return true;
        }
        self.take_slot(len);
        match wrap::<M>(self.written.bytes, len) {
            (offset, before) if before == len => {
                self.memory.write(offset, head);
                self.memory.write(offset + head.len(), body);
            }
            _ => self.copy_round_the_end(head, body),
        }
        self.written.bytes += self.wanted;
        self.group_bytes += self.wanted;
        if 8 * self.group_bytes >= M::BYTES {
            self.publish();
        }
        true
    }

    /// Adds a slot to the group, and returns its bytes.
    #[inline]
    fn take_slot(&mut self, len: usize) -> &mut [u8; INLINE] {
        // The reader keeps looking at a group's first slot, and would only take that back.
        if self.held > 0 {
            self.memory.slot(self.written.index::<M>(self.held as u64))[0].expect_store();
        }
        let (first, line) = &mut self.group[self.held % GROUP];
        (*first, self.held) = (len as u64, self.held + 1);
        line
    }

    #[inline]
    fn publish(&mut self) {
        let Some((first, followers)) = self.group[..self.held].split_first() else { return };
        let store = |ahead: u64, first: u64, line: &[u8; INLINE]| {
            let slot = self.memory.slot(self.written.index::<M>(ahead));
            for (word, bytes) in slot[1..].iter().zip(line.as_chunks().0) {
                word.store(u64::from_le_bytes(*bytes), Relaxed);
            }
            // Pairs with the acquire in `Reader::peek`.
            slot[0].store((self.written.slots + ahead + 1) << SEQUENCE_SHIFT | first, Release);
        };
        (1..).zip(followers).for_each(|(ahead, (first, line))| store(ahead, *first, line));
        store(0, first.0 | (followers.len() as u64) << FOLLOWERS_SHIFT, &first.1);
        self.written.slots += std::mem::take(&mut self.held) as u64;
        self.group_bytes = 0;
        self.measure_room();
    }

    #[inline]
    fn measure_room(&mut self) {
        let used = self.written.slots.wrapping_sub(self.consumed.slots);
        self.room = M::SLOTS.saturating_sub(used).min(GROUP as u64) as usize;
    }

    #[inline(never)]
    fn copy_round_the_end(&self, head: &[u8], body: &[u8]) {
        for (skip, bytes) in [(0, head), (head.len() as u64, body)] {
            let (offset, before) = wrap::<M>(self.written.bytes + skip, bytes.len());
            self.memory.write(offset, &bytes[..before]);
            self.memory.write(0, &bytes[before..]);
        }
    }

    #[inline]
    fn fits(&self) -> bool {
        self.held < self.room
            && (self.written.bytes + self.wanted).wrapping_sub(self.consumed.bytes) <= M::BYTES
    }

    /// Whether the frame that was refused would fit now.
    pub fn has_room(&mut self) -> bool {
        // Each pairs with its release in `Reader::report`.
        self.consumed.slots = self.memory.control(Control::ConsumedSlots).load(Acquire);
        self.consumed.bytes = self.memory.control(Control::ConsumedBytes).load(Acquire);
        self.measure_room();
        self.fits()
    }

    /// Publishes what was pushed. Returns whether the reader must be rung.
    #[inline]
    pub fn flush(&mut self) -> bool {
        self.publish();
        must_ring(&self.memory, Control::ReaderAsleep)
    }

    /// Whether the ring of bytes holds nothing that the reader needs, and has been used since this
    /// was last so.
    pub fn has_spent_bytes(&mut self) -> bool {
        self.has_room();
        let is_spent =
            self.consumed.bytes == self.written.bytes && self.spent != self.written.bytes;
        self.spent = if is_spent { self.written.bytes } else { self.spent };
        is_spent
    }

    /// Asks to be rung when there is room. Returns false if there is room already.
    pub fn sleep(&mut self) -> bool {
        fall_asleep(&self.memory, Control::WriterAsleep);
        !self.has_room()
    }
}

pub(crate) struct Reader<M> {
    pub memory: M,
    consumed: Position,
    reported: Position,
}

impl<M: Memory> Reader<M> {
    pub fn new(memory: M) -> Self {
        Self { memory, consumed: Position::default(), reported: Position::default() }
    }

    #[inline]
    fn slot(&self) -> &[M::Word; SLOT_WORDS] {
        self.memory.slot(self.consumed.index::<M>(0))
    }

    /// The length that the next frame claims, if there is one. Check it against `MAX_FRAME`.
    #[inline]
    pub fn peek(&self) -> Option<usize> {
        // Pairs with the release in `Writer::publish`.
        let first = self.slot()[0].load(Acquire);
        if first >> SEQUENCE_SHIFT != self.consumed.sequence() {
            return None;
        }
        for ahead in 0..(first >> FOLLOWERS_SHIFT) % GROUP as u64 {
            self.memory.slot(self.consumed.index::<M>(ahead + 1))[0].expect_load();
        }
        Some((first & LEN_MASK) as usize)
    }

    /// A copy of the slot's bytes, which begin with the next frame if that is at most `INLINE` long.
    #[inline]
    pub fn inline(&self) -> [u8; INLINE] {
        let mut line = [0; INLINE];
        for (bytes, word) in line.as_chunks_mut().0.iter_mut().zip(&self.slot()[1..]) {
            *bytes = word.load(Relaxed).to_le_bytes();
        }
        line
    }

    /// Copies from a longer frame, `skip` bytes in.
    #[inline]
    pub fn copy_out(&self, skip: usize, into: &mut [u8]) {
        let (offset, before) = wrap::<M>(self.consumed.bytes + skip as u64, into.len());
        let (before, after) = into.split_at_mut(before);
        self.memory.read(offset, before);
        if !after.is_empty() {
            self.memory.read(0, after);
        }
    }

    /// Moves past the next frame. Returns whether the writer must be rung.
    #[inline]
    pub fn consume(&mut self, len: usize) -> bool {
        self.consumed.slots += 1;
        if len <= INLINE {
            return self.consumed.slots.is_multiple_of(M::SLOTS.div_ceil(4)) && self.report();
        }
        self.consumed.bytes += len.next_multiple_of(64) as u64;
        let due = 4 * (self.consumed.slots - self.reported.slots) >= M::SLOTS
            || 4 * (self.consumed.bytes - self.reported.bytes) >= M::BYTES;
        due && self.report()
    }

    #[cold]
    fn report(&mut self) -> bool {
        self.reported = self.consumed;
        // Each pairs with its acquire in `Writer::has_room`.
        self.memory.control(Control::ConsumedBytes).store(self.consumed.bytes, Release);
        self.memory.control(Control::ConsumedSlots).store(self.consumed.slots, Release);
        must_ring(&self.memory, Control::WriterAsleep)
    }

    /// Asks to be rung for the next frame. Returns false if there is one already.
    pub fn sleep(&self) -> bool {
        // The writer can then give those pages back. It pairs with the acquire in `Writer::has_room`.
        if self.consumed.bytes != self.reported.bytes {
            self.memory.control(Control::ConsumedBytes).store(self.consumed.bytes, Release);
        }
        fall_asleep(&self.memory, Control::ReaderAsleep);
        self.peek().is_none()
    }

    /// Withdraws that request.
    pub fn wake(&self) {
        self.memory.control(Control::ReaderAsleep).swap(0, Relaxed);
    }
}
