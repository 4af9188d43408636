//! The bytes of a message: in place if they are few, and otherwise in a buffer that is used again.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::Mutex;

use crate::copy;
use crate::error::{Result, out_of_memory};

/// The most bytes that need no buffer.
const IN_PLACE: usize = 47;
/// What a new buffer holds, and the most that a kept one may.
const FIRST_CAPACITY: usize = 512;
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

/// It is boxed to keep a payload small.
type Buffer = Box<Vec<u8>>;

thread_local! {
    static SPARE: RefCell<Vec<Buffer>> = const { RefCell::new(Vec::new()) };
}

/// The bytes of a message. The default is empty.
#[derive(Debug)]
pub struct Payload {
    /// It has all the bytes, if it is there.
    buffer: Option<Buffer>,
    in_place: [u8; IN_PLACE],
    len: u8,
}

impl Default for Payload {
    #[inline]
    fn default() -> Self {
        Self { buffer: None, in_place: [0; IN_PLACE], len: 0 }
    }
}

impl Payload {
    /// A copy of a few bytes.
    #[inline]
    pub fn from_slice(bytes: &[u8]) -> Self {
        let mut payload = Self::default();
        payload.extend_from_slice(bytes);
        payload
    }

    #[inline]
    fn add_in_place(&mut self, bytes: &[u8]) -> bool {
        let len = usize::from(self.len) + bytes.len();
        let fits = self.buffer.is_none() && len <= IN_PLACE;
        if fits {
            copy::short(&mut self.in_place[self.len.into()..len], bytes);
            self.len = len as u8;
        }
        fits
    }

    /// Puts any number of bytes into one that is empty. It fails if memory runs out.
    #[inline]
    pub fn fill(&mut self, bytes: &[u8]) -> Result<()> {
        debug_assert!(self.buffer.is_none() && self.len == 0);
        if bytes.len() > IN_PLACE {
            return self.fill_a_buffer(bytes);
        }
        copy::short(&mut self.in_place, bytes);
        Ok(self.len = bytes.len() as u8)
    }

    #[inline(never)]
    fn fill_a_buffer(&mut self, bytes: &[u8]) -> Result<()> {
        append_to(self.buffer.get_or_insert_with(spare_buffer), bytes)
    }

    /// Adds a few bytes.
    #[inline]
    pub fn extend_from_slice(&mut self, bytes: &[u8]) {
        if !self.add_in_place(bytes) {
            self.as_vec().extend_from_slice(bytes);
        }
    }

    /// Adds any number of bytes, in a kept buffer if it has to grow. It fails if memory runs out.
    #[inline]
    pub fn append(&mut self, bytes: &[u8]) -> Result<()> {
        if self.add_in_place(bytes) { Ok(()) } else { self.append_to_buffer(bytes) }
    }

    #[inline(never)]
    fn append_to_buffer(&mut self, bytes: &[u8]) -> Result<()> {
        append_to(self.as_vec(), bytes)
    }

    /// Its buffer, into which this moves bytes that are in place.
    #[inline]
    pub fn as_vec(&mut self) -> &mut Vec<u8> {
        self.buffer.get_or_insert_with(|| buffer_with(&self.in_place, self.len))
    }

    /// The same, after a move into a kept buffer that holds `len` bytes, if it needs one and there is one.
    #[inline]
    pub fn as_vec_for(&mut self, len: usize) -> &mut Vec<u8> {
        let buffer = self.as_vec();
        move_into_large(buffer, len);
        buffer
    }

    /// The memory that its buffer takes.
    pub fn capacity(&self) -> usize {
        self.buffer.as_ref().map_or(0, |buffer| buffer.capacity())
    }

    /// Frees the large buffers that the process keeps. An engine does so when it falls idle.
    pub fn release_kept() {
        let _freed_after_the_lock = LARGE.try_lock().map(|mut kept| std::mem::take(&mut *kept));
    }

    /// Empties it, and gives its buffer back.
    #[inline]
    pub fn reset(&mut self) {
        if let Some(buffer) = self.buffer.take() {
            keep(buffer);
        }
        self.len = 0;
    }
}

#[inline]
fn append_to(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    if bytes.len() > (buffer.capacity() - buffer.len()).min(SHORT) {
        return append_long(buffer, bytes);
    }
    Ok(buffer.extend_from_slice(bytes))
}

#[cold]
fn append_long(buffer: &mut Vec<u8>, bytes: &[u8]) -> Result<()> {
    let len = buffer.len() + bytes.len();
    move_into_large(buffer, len);
    buffer.try_reserve(bytes.len()).map_err(|_| out_of_memory(len))?;
    Ok(copy::append(buffer, bytes))
}

// Nothing waits for the lock, which a forked child may have inherited held.
fn move_into_large(buffer: &mut Vec<u8>, len: usize) {
    if len <= KEPT_CAPACITY.max(buffer.capacity()) {
        return;
    }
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

/// A buffer with the first `len` of `bytes`. Copying all of them takes no call.
#[inline(never)]
fn buffer_with(bytes: &[u8; IN_PLACE], len: u8) -> Buffer {
    let mut buffer = spare_buffer();
    buffer.extend_from_slice(bytes);
    buffer.truncate(len.into());
    buffer
}

#[inline]
fn spare_buffer() -> Buffer {
    SPARE.try_with(|spare| spare.borrow_mut().pop()).ok().flatten().unwrap_or_else(new_buffer)
}

#[cold]
fn new_buffer() -> Buffer {
    Box::new(Vec::with_capacity(FIRST_CAPACITY))
}

#[inline(never)]
fn keep(mut buffer: Buffer) {
    if buffer.capacity() > KEPT_CAPACITY {
        return keep_large(*buffer);
    }
    buffer.clear();
    let _ = SPARE.try_with(|spare| {
        let mut spare = spare.borrow_mut();
        if spare.len() < KEPT {
            spare.push(buffer);
        }
    });
}

impl From<Vec<u8>> for Payload {
    fn from(bytes: Vec<u8>) -> Self {
        Self { buffer: Some(Box::new(bytes)), in_place: [0; IN_PLACE], len: 0 }
    }
}

impl Deref for Payload {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match &self.buffer {
            None => &self.in_place[..self.len.into()],
            Some(buffer) => buffer,
        }
    }
}

impl Drop for Payload {
    #[inline]
    fn drop(&mut self) {
        // After this the compiler can see that nothing is left to drop.
        self.reset();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bytes_survive_the_move_into_a_buffer_wherever_it_comes() {
        let bytes: Vec<u8> = (1..=100).collect();
        for (split, len) in (0..100).flat_map(|len| (0..=len).map(move |split| (split, len))) {
            let mut payload = Payload::from_slice(&bytes[..split]);
            payload.append(&bytes[split..len]).unwrap();
            assert_eq!((&payload[..], payload.capacity() > 0), (&bytes[..len], len > IN_PLACE));
            payload.reset();
            assert!(payload.is_empty());
        }
    }

    #[test]
    fn large_buffers_are_used_again_up_to_a_bound_and_until_released() {
        let capacity_for = |len| Payload::default().as_vec_for(len).capacity();
        drop([(); 5].map(|()| Payload::from(Vec::with_capacity(10 << 20))));
        assert_eq!(LARGE.lock().unwrap().len(), 3);
        assert_eq!(capacity_for(6 << 20), 10 << 20);
        assert!(capacity_for(4 << 20) <= KEPT_CAPACITY);
        Payload::release_kept();
        assert!(capacity_for(6 << 20) <= KEPT_CAPACITY);
    }
}
