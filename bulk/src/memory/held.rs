//! A user's buffer while the engine has its bytes.
//!
//! The buffer sits in an `Arc` that the engine's [`Memory`] shares. It cannot move, and cannot be
//! taken out or dropped, until the engine has let go: whatever is dropped or forgotten, and when.

use std::cell::UnsafeCell;
use std::ops::Deref;
use std::panic::RefUnwindSafe;
use std::sync::Arc;
use std::{fmt, io};

use petasos_na::{Error, ErrorKind, Result};

use super::buffer::Layout;
use super::{Backing, Memory, Readable, Storage, Writable};

struct Cell<B>(UnsafeCell<B>);

// SAFETY: a shared `Cell` is looked into only by `Frozen` and `Staged`, where `B` is `Sync`.
unsafe impl<B: Send> Sync for Cell<B> {}
impl<B> RefUnwindSafe for Cell<B> {}

struct Staged<B>(Arc<Cell<B>>, fn(&B) -> &dyn Backing);

impl<B> Staged<B> {
    fn backing(&self) -> &dyn Backing {
        // SAFETY: a staged buffer is `Sync`, and is not borrowed mutably once it has a layout.
        self.1(unsafe { &*self.0.0.get() })
    }
}

impl<B: Send> Backing for Staged<B> {
    fn read(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        self.backing().read(offset, into)
    }

    fn write(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.backing().write(offset, from)
    }
}

/// A buffer that the engine may read, as its user still may.
pub struct Frozen<B>(Arc<Cell<B>>);

impl<B: Readable> Deref for Frozen<B> {
    type Target = B;

    fn deref(&self) -> &B {
        // SAFETY: only `for_reading` makes this type, and that buffer is never borrowed mutably.
        unsafe { &*self.0.0.get() }
    }
}

impl<B> fmt::Debug for Frozen<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Frozen").finish_non_exhaustive()
    }
}

/// The engine's view of `buffer`, to read, and its user's.
pub fn for_reading<B: Readable>(buffer: B) -> (Box<Memory>, Frozen<B>) {
    let cell = Arc::new(Cell(UnsafeCell::new(buffer)));
    // SAFETY: the buffer is only ever borrowed shared from here on, and its spans stay valid and
    // unchanged for as long as that borrow could last.
    (unsafe { view((*cell.0.get()).layout(), cell.clone(), false) }, Frozen(cell))
}

/// The engine's view of `buffer`, to write.
#[inline]
pub fn for_writing<B: Writable>(buffer: B) -> Box<Memory> {
    let cell = Arc::new(Cell(UnsafeCell::new(buffer)));
    // SAFETY: nothing else has the cell, so the buffer is not borrowed again while it is shared.
    unsafe { view((*cell.0.get()).layout_mut(), cell, true) }
}

/// # Safety
///
/// `layout` is that of the buffer in `cell`, and stays true while `cell` is shared.
#[inline]
unsafe fn view<B: Send + 'static>(
    layout: Layout<B>,
    cell: Arc<Cell<B>>,
    writable: bool,
) -> Box<Memory> {
    match layout {
        Layout::Staged { kind, len, backing } => {
            let storage = Storage::Staged(Arc::new(Staged(cell.clone(), backing)), kind);
            Memory::new(storage, len, writable, Some(cell))
        }
        // SAFETY: the caller's promise.
        layout => unsafe { Memory::host(layout, writable, cell) },
    }
}

/// The buffer that `memory` was made from. Its [`Frozen`] must have been dropped.
#[inline]
pub fn take_back<B: Send + 'static>(mut memory: Box<Memory>) -> Result<B> {
    let owner = memory.owner.take();
    drop(memory);
    let cell = owner.and_then(|owner| owner.downcast::<Cell<B>>().ok()).and_then(Arc::into_inner);
    let in_use = || Error::new(ErrorKind::Quarantined, "the buffer is still in use");
    cell.map(|cell| cell.0.into_inner()).ok_or_else(in_use)
}
