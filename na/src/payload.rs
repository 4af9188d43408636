//! The bytes of a message, in a buffer that its thread will use again.
//!
//! A small call must not allocate. It also passes through many structures, and moving those costs
//! more than its bytes do. So a payload is one pointer, and even its `Vec` is boxed.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::sync::Mutex;

use crate::copy;
use crate::error::{Result, out_of_memory};

/// What a new buffer holds, and the most that a kept one may.
const FIRST_CAPACITY: usize = 128;
const KEPT_CAPACITY: usize = 8192;
/// Up to this many bytes are copied as they come.
const SHORT: usize = 2048;
/// How many buffers a thread keeps: enough for a full link's calls and their replies.
const KEPT: usize = 512;

/// The large buffers that the whole process keeps. Fresh memory faults on every page, which costs
/// many times what copying into it does.
const LARGE_KEPT: usize = 8;
const LARGE_KEPT_BYTES: usize = 32 << 20;

static LARGE: Mutex<VecDeque<Vec<u8>>> = Mutex::new(VecDeque::new());

type Buffer = Box<Vec<u8>>;

thread_local! {
    static SPARE: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
}

/// The bytes of a message. The default is empty, and takes a buffer when it is first written.
#[derive(Debug, Default)]
pub struct Payload(Option<Buffer>);

impl Payload {
    /// An empty one that has its buffer.
    #[inline]
    pub fn new() -> Self {
        Self(Some(empty_buffer()))
    }

    /// A copy of a few bytes, with room for more.
    #[inline]
    pub fn from_slice(bytes: &[u8]) -> Self {
        let mut buffer = empty_buffer();
        buffer.extend_from_slice(bytes);
        Self(Some(buffer))
    }

    /// Adds any number of bytes, in a kept buffer if it has to grow. It fails if memory runs out.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        // Inlined, an integer's bytes are one store.
        match self.0.as_deref_mut() {
            Some(buffer) if bytes.len() <= (buffer.capacity() - buffer.len()).min(SHORT) => {
                Ok(buffer.extend_from_slice(bytes))
            }
            _ => self.append_long(bytes),
        }
    }

    #[cold]
    fn append_long(&mut self, bytes: &[u8]) -> Result<()> {
        let len = self.len() + bytes.len();
        self.reuse_for(len);
        self.try_reserve(bytes.len()).map_err(|_| out_of_memory(len))?;
        Ok(copy::append(self, bytes))
    }

    /// Moves into a kept buffer that holds `len` bytes, if it needs one and there is one.
    #[inline]
    pub fn reuse_for(&mut self, len: usize) {
        if len > KEPT_CAPACITY && len > self.capacity() {
            move_into_large(self, len);
        }
    }

    /// Frees the large buffers that the process keeps. An engine does so when it falls idle.
    pub fn release_kept() {
        let _freed_after_the_lock = LARGE.try_lock().map(|mut kept| std::mem::take(&mut *kept));
    }

    /// Empties it, and frees its memory if that is too much to be worth keeping.
    #[inline]
    pub fn reset(&mut self) {
        self.0.as_deref_mut().into_iter().for_each(reset);
    }
}

#[inline]
fn reset(buffer: &mut Vec<u8>) {
    if buffer.capacity() > KEPT_CAPACITY {
        keep_large(std::mem::take(buffer));
    }
    buffer.clear();
}

// Nothing waits for the lock, which a forked child may have inherited held.
#[cold]
fn move_into_large(buffer: &mut Vec<u8>, len: usize) {
    let fits = |large: &Vec<u8>| large.capacity() >= len && large.capacity() / 2 <= len;
    let take = |kept: &mut VecDeque<_>| kept.remove(kept.iter().rposition(fits)?);
    if let Some(mut large) = LARGE.try_lock().ok().and_then(|mut kept| take(&mut kept)) {
        large.clone_from(buffer);
        *buffer = large;
    }
}

#[cold]
fn keep_large(buffer: Vec<u8>) {
    if let Some(mut kept) = LARGE.try_lock().ok().filter(|_| buffer.capacity() <= LARGE_KEPT_BYTES)
    {
        kept.push_back(buffer);
        while kept.len() > LARGE_KEPT
            || kept.iter().map(Vec::capacity).sum::<usize>() > LARGE_KEPT_BYTES
        {
            kept.pop_front();
        }
    }
}

#[inline]
fn empty_buffer() -> Buffer {
    let spare = SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten();
    spare.unwrap_or_else(new_buffer)
}

#[cold]
fn new_buffer() -> Buffer {
    Box::new(Vec::with_capacity(FIRST_CAPACITY))
}

#[inline(never)]
fn keep(mut buffer: Buffer) {
    reset(&mut buffer);
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < KEPT {
            spare.push(buffer);
        }
    });
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self(Some(Box::new(bytes)))
    }
}

impl Deref for Payload {
    type Target = Vec<u8>;

    #[inline]
    fn deref(&self) -> &Vec<u8> {
        static EMPTY: Vec<u8> = Vec::new();
        self.0.as_deref().unwrap_or(&EMPTY)
    }
}

impl DerefMut for Payload {
    #[inline]
    fn deref_mut(&mut self) -> &mut Vec<u8> {
        self.0.get_or_insert_with(empty_buffer)
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        // Once this is `None` the compiler can see that nothing is left to drop.
        if let Some(buffer) = self.0.take() {
            keep(buffer);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_buffers_are_used_again_up_to_a_bound_and_until_released() {
        let capacity_for = |len| {
            let mut payload = Payload::default();
            payload.reuse_for(len);
            payload.capacity()
        };
        drop([(); 5].map(|()| Payload::from(Vec::with_capacity(10 << 20))));
        assert_eq!(LARGE.lock().unwrap().len(), 3);
        assert_eq!(capacity_for(6 << 20), 10 << 20);
        assert!(capacity_for(4 << 20) <= KEPT_CAPACITY);
        Payload::release_kept();
        assert!(capacity_for(6 << 20) <= KEPT_CAPACITY);
    }
}
