//! The advance grants that came with the peer's calls, for our transfers to use without asking.

use petasos_na::Result;
use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::{Direction, Grant};
use zerocopy::IntoBytes;
use zerocopy::little_endian::U64;

use super::fragment::Queues;
use super::frames::{self, Advance, MAX_ADVANCES, grant_from_wire};
use crate::key::Key;

#[derive(Debug, Default)]
pub(super) struct Borrower {
    /// At most [`MAX_ADVANCES`].
    held: Vec<Held>,
}

#[derive(Debug)]
struct Held {
    advance: Advance,
    /// The slot of its call, until that is answered or the grant is recalled. No fragment begins to
    /// use it after that.
    call: Option<u16>,
    /// Whether it is for a parcel that is being fetched, and so belongs to no call.
    kept: bool,
    /// The fragments that use it, and the bytes that earlier ones have moved.
    users: usize,
    moved: u64,
}

impl Held {
    fn is_usable(&self) -> bool {
        self.call.is_some() || self.kept
    }
}

/// An advance grant from some offset on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Borrowed {
    pub number: u16,
    pub grant: Grant,
    pub len: u64,
}

impl Borrower {
    #[inline]
    pub fn is_busy(&self) -> bool {
        !self.held.is_empty()
    }

    fn get(&mut self, number: u16) -> Option<&mut Held> {
        self.held.iter_mut().find(|held| held.advance.number == number)
    }

    /// Takes `count` grants off the front of `rest`, for the request that follows them.
    pub fn on_lend(&mut self, count: u32, rest: &mut &[u8]) -> Result<()> {
        let first = self.held.len();
        for _ in 0..count {
            let advance: Advance = take(rest)?;
            let number = advance.number.get();
            if usize::from(number) >= MAX_ADVANCES || self.get(number).is_some() {
                return Err(violation("a grant is repeated, or there are too many"));
            }
            self.held.push(Held { advance, call: None, kept: false, users: 0, moved: 0 });
        }
        let request: Head = take(&mut &**rest)?;
        self.held[first..].iter_mut().for_each(|held| held.call = Some(request.slot.get()));
        Ok(())
    }

    /// The grant for the bytes at `offset` of what `key` opens, if there is one.
    pub fn find(&self, key: Key, direction: Direction, offset: u64) -> Option<Borrowed> {
        let left = |start: U64, len: U64| {
            len.get().checked_sub(offset.checked_sub(start.get())?).filter(|left| *left > 0)
        };
        // The newest is the least likely to be returned or recalled soon.
        self.held.iter().rev().filter(|held| held.is_usable()).find_map(|held| {
            let Advance { number, writes, key: lent, offset: start, len, grant } = held.advance;
            let len = left(start, len)?.min(left(key.start, key.len)?);
            let mut grant = grant_from_wire(grant);
            grant.address = grant.address.wrapping_add(offset - start.get());
            let opens = key.region == lent.region
                && (writes != 0) == (direction == Direction::Push)
                && key.comes_from(lent);
            opens.then_some(Borrowed { number: number.get(), grant, len })
        })
    }

    /// How far it likely is from `offset` to the end of a run, in memory that had more runs than a
    /// request has grants. If the last two were equally long, so are the rest of a shape's.
    pub fn guess_run(&self, key: Key, offset: u64) -> Option<u64> {
        let all = self.held.iter().rev().map(|held| &held.advance);
        let mut ours = all.filter(|it| it.key.region == key.region);
        let (last, before) = (ours.next()?, ours.next()?);
        let (start, len) = (last.offset.get(), last.len.get());
        let regular = before.len == len && before.offset.get().checked_add(len) == Some(start);
        regular.then_some(len - offset.checked_sub(start)?.checked_rem(len)?)
    }

    /// Keeps a grant for a fragment, until [`end_use`](Self::end_use).
    pub fn begin_use(&mut self, number: u16) {
        self.get(number).into_iter().for_each(|held| held.users += 1);
    }

    pub fn end_use(&mut self, number: u16, moved: u64, queues: &mut Queues) {
        let Some(held) = self.get(number) else { return };
        (held.users, held.moved) = (held.users - 1, held.moved + moved);
        if !held.is_usable() {
            self.return_idle(queues);
        }
    }

    /// The grant may have been returned already, in a frame that has crossed this one.
    pub fn on_recall(&mut self, number: u16, queues: &mut Queues) {
        self.get(number).into_iter().for_each(|held| (held.call, held.kept) = (None, false));
        self.return_idle(queues);
    }

    /// Sets whether the grant for `key` is kept, apart from any call.
    pub fn keep(&mut self, key: Key, kept: bool, queues: &mut Queues) {
        for held in self.held.iter_mut().filter(|held| held.advance.key == key && held.is_usable())
        {
            (held.call, held.kept) = (None, kept);
        }
        self.return_idle(queues);
    }

    /// Lets go of the grants of the calls that are `over`.
    pub fn end_calls(&mut self, over: impl Fn(u16) -> bool, queues: &mut Queues) {
        self.held.iter_mut().for_each(|held| held.call = held.call.filter(|call| !over(*call)));
        self.return_idle(queues);
    }

    fn return_idle(&mut self, queues: &mut Queues) {
        for held in self.held.extract_if(.., |held| !held.is_usable() && held.users == 0) {
            let head = Head::bare(frames::RETURN, held.advance.number.get());
            queues.control.push_back(head.with(&[U64::new(held.moved).as_bytes()]));
        }
    }
}
