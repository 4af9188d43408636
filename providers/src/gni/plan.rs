//! Splits a GET of any range into GETs of whole words.

use std::ops::Range;

/// What a carrier demands of a GET, and from what length splitting one pays.
#[derive(Clone, Copy, Debug)]
pub(super) struct Rules {
    /// What a GET's remote address and length must be multiples of. It is not 0.
    pub word: usize,
    /// An unaligned GET that is shorter than this goes through a bounce buffer whole.
    pub chain_from: usize,
}

/// One GET that the carrier accepts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Fragment {
    pub address: u64,
    pub len: usize,
    /// Where it lands in the bounce buffer, or `None` if it goes straight to the destination.
    pub bounce: Option<usize>,
    /// How many of its leading bytes nobody asked for.
    pub skip: usize,
    /// The part of the destination that it fills.
    pub fills: Range<usize>,
}

/// How to carry out a GET.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Plan {
    /// It is aligned already.
    Direct(Fragment),
    /// The words that enclose it go to a bounce buffer.
    Indirect(Fragment),
    /// The aligned middle goes to the destination, and the words at its ends to a bounce buffer.
    Chained { head: Option<Fragment>, middle: Fragment, tail: Option<Fragment> },
}

impl Rules {
    /// The rules of Cray's Aries network.
    pub const ARIES: Self = Self { word: 4, chain_from: 60 };

    /// The size of a bounce buffer that serves any plan.
    pub fn bounce_len(self) -> usize {
        (self.shortest_chain() - 1 + self.word - 1).next_multiple_of(self.word)
    }

    /// Two words of length always hold an aligned middle.
    fn shortest_chain(self) -> usize {
        self.chain_from.max(2 * self.word)
    }

    /// The plan for `len` bytes at `address`, unless their words pass the end of the address space.
    pub fn plan(self, address: u64, len: usize) -> Option<Plan> {
        let word = self.word as u64;
        let end = address.checked_add(len as u64)?;
        let words = address - address % word..end.checked_next_multiple_of(word)?;
        let fragment = |read: Range<u64>, bounce| {
            let wanted = read.start.max(address)..read.end.min(end);
            Fragment {
                address: read.start,
                len: (read.end - read.start) as usize,
                bounce,
                skip: (wanted.start - read.start) as usize,
                fills: (wanted.start - address) as usize..(wanted.end - address) as usize,
            }
        };
        if words == (address..end) {
            return Some(Plan::Direct(fragment(words, None)));
        }
        if len < self.shortest_chain() {
            return Some(Plan::Indirect(fragment(words, Some(0))));
        }
        let middle = address.next_multiple_of(word)..end - end % word;
        let end_word = |read: Range<u64>, at| (!read.is_empty()).then(|| fragment(read, Some(at)));
        Some(Plan::Chained {
            head: end_word(words.start..middle.start, 0),
            tail: end_word(middle.end..words.end, self.word),
            middle: fragment(middle, None),
        })
    }
}

impl Plan {
    /// The most fragments in a plan.
    pub const MAX_FRAGMENTS: usize = 3;

    /// The plan for an operation that no rule applies to.
    pub fn whole(address: u64, len: usize) -> Self {
        Self::Direct(Fragment { address, len, bounce: None, skip: 0, fills: 0..len })
    }

    pub fn fragments(&self) -> impl Iterator<Item = &Fragment> {
        let fragments: [_; Self::MAX_FRAGMENTS] = match self {
            Self::Direct(fragment) | Self::Indirect(fragment) => [Some(fragment), None, None],
            Self::Chained { head, middle, tail } => [head.as_ref(), Some(middle), tail.as_ref()],
        };
        fragments.into_iter().flatten()
    }

    pub fn bounces(&self) -> bool {
        !matches!(self, Self::Direct(_))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn aries_gets_are_direct_indirect_or_chained() {
        let plan = |address, len| Rules::ARIES.plan(address, len).unwrap();
        assert_eq!(Rules::ARIES.bounce_len(), 64);
        assert!(matches!(plan(8, 4), Plan::Direct(_)));
        assert!(matches!(plan(3, 59), Plan::Indirect(Fragment { address: 0, len: 64, .. })));
        assert!(matches!(plan(3, 60), Plan::Chained { head: Some(_), tail: Some(_), .. }));
        assert!(matches!(plan(3, 61), Plan::Chained { head: Some(_), tail: None, .. }));
        assert!(matches!(plan(4, 61), Plan::Chained { head: None, tail: Some(_), .. }));
    }

    #[test]
    fn fragments_are_whole_words_that_tile_the_range_under_any_rules() {
        for (word, chain_from) in [(1, 0), (3, 0), (4, 0), (4, 60), (8, 60), (64, 60)] {
            let rules = Rules { word, chain_from };
            for (address, len) in (0..2 * word).flat_map(|at| (1..260).map(move |len| (at, len))) {
                let (mut filled, mut bounced) = (0, 0);
                for fragment in rules.plan(address as u64, len).unwrap().fragments() {
                    let start = fragment.address as usize;
                    assert_eq!((start % word, fragment.len % word), (0, 0));
                    assert!(start + word > address && start + fragment.len < address + len + word);
                    assert_eq!(
                        (fragment.fills.start, start + fragment.skip),
                        (filled, address + filled)
                    );
                    assert!(fragment.skip + fragment.fills.len() <= fragment.len);
                    filled = fragment.fills.end;
                    match fragment.bounce {
                        Some(at) => {
                            assert!(std::mem::replace(&mut bounced, at + fragment.len) <= at)
                        }
                        None => assert_eq!(fragment.len, fragment.fills.len()),
                    }
                }
                assert_eq!(filled, len);
                assert!(bounced <= rules.bounce_len());
            }
        }
    }

    #[test]
    fn range_at_the_end_of_the_address_space_has_no_plan() {
        assert_eq!(Rules::ARIES.plan(u64::MAX - 2, 1), None);
        assert_eq!(Rules::ARIES.plan(u64::MAX - 3, 8), None);
    }
}
