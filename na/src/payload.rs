//! The bytes of a message, in a buffer that its thread will use again.
//!
//! A small call must not allocate. It also passes through many structures, and moving those costs
//! more than its bytes do. So a payload is one pointer, and even its `Vec` is boxed.

use std::cell::RefCell;
use std::ops::{Deref, DerefMut};

/// What a new buffer holds, and the most that a kept one may.
const FIRST_CAPACITY: usize = 128;
const KEPT_CAPACITY: usize = 8192;
/// How many buffers a thread keeps: enough for a full link's calls and their replies.
const KEPT: usize = 512;

type Buffer = Box<Vec<u8>>;

thread_local! {
    static SPARE: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
}

/// The bytes of a message. The default is empty, and takes a buffer when it is first written.
#[derive(Debug, Default)]
pub struct Payload(Option<Buffer>);

impl Payload {
    /// A copy of `bytes`, with room for more.
    #[inline]
    pub fn from_slice(bytes: &[u8]) -> Self {
        let mut buffer = empty_buffer();
        buffer.extend_from_slice(bytes);
        Self(Some(buffer))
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
        *buffer = Vec::new();
    }
    buffer.clear();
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

impl Clone for Payload {
    fn clone(&self) -> Self {
        Self::from_slice(self)
    }
}

impl PartialEq for Payload {
    fn eq(&self, other: &Self) -> bool {
        **self == **other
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
        self.0.get_or_insert_with(new_buffer)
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
