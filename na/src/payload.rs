//! The bytes of a message, in a buffer that its thread will use again.
//!
//! A small call must not allocate. Keeping its bytes inline would do that too, but makes every
//! structure on its path large, and moving those costs more than the rest of the call.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// What a new buffer holds, and the most that a kept one may.
const CAPACITY: std::ops::RangeInclusive<usize> = 128..=8192;
/// How many buffers a thread keeps: enough for a full link's calls and their replies.
const KEPT: usize = 512;

thread_local! {
    static SPARE: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// The bytes of a message. The default is empty, and has no buffer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Payload(Vec<u8>);

impl Payload {
    /// A copy of `bytes`, with room for more.
    #[inline]
    pub fn from_slice(bytes: &[u8]) -> Self {
        let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
        let mut buffer = spare.unwrap_or_else(|| Vec::with_capacity(*CAPACITY.start()));
        buffer.extend_from_slice(bytes);
        Self(buffer)
    }

    /// Whether its buffer is too large to be worth keeping.
    #[inline]
    pub(crate) fn is_large(&self) -> bool {
        self.0.capacity() > *CAPACITY.end()
    }
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self(bytes)
    }
}

impl Deref for Payload {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        &self.0
    }
}

impl DerefMut for Payload {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        &mut self.0
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        if CAPACITY.contains(&self.0.capacity()) {
            self.0.clear();
            let _ = SPARE.try_with(|spare| {
                let mut spare = spare.borrow_mut();
                if spare.len() < KEPT {
                    spare.push(std::mem::take(&mut self.0));
                }
            });
        }
    }
}
