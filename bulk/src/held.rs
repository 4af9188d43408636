//! A user's buffer while the engine has its bytes.
//!
//! The buffer sits in an `Arc` that the engine's [`Memory`] shares. It cannot move, and cannot be
//! taken out or dropped, until the engine has let go: whatever is dropped or forgotten, and when.

use std::cell::UnsafeCell;
use std::io;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use petasos_na::engine::{Backing, Finish, Memory, Outcome};
use petasos_na::{Error, ErrorKind};

use crate::buffer::{Layout, Readable, Writable};
use crate::plan::MemoryKind;

pub(crate) struct Held<B>(Arc<Cell<B>>);

struct Cell<B>(UnsafeCell<B>);

// SAFETY: a shared `Cell` is looked into only by `Held::get` and `Staged`, where `B` is `Sync`.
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

/// A buffer, and the engine's view of it.
pub(crate) struct Lent<B> {
    pub held: Held<B>,
    pub memory: Memory,
    pub kind: MemoryKind,
}

impl<B: Send + 'static> Lent<B> {
    pub fn for_reading(buffer: B) -> Self
    where
        B: Readable,
    {
        let cell = Arc::new(Cell(UnsafeCell::new(buffer)));
        // SAFETY: the buffer is only ever borrowed shared from here on, and its spans stay valid
        // and unchanged for as long as that borrow could last.
        unsafe { Self::new((*cell.0.get()).layout(), cell, false) }
    }

    pub fn for_writing(buffer: B) -> Self
    where
        B: Writable,
    {
        let cell = Arc::new(Cell(UnsafeCell::new(buffer)));
        // SAFETY: nothing else has the cell yet, and a buffer in host memory is not borrowed again
        // until the engine has let go: `get` is for buffers that were lent for reading.
        unsafe { Self::new((*cell.0.get()).layout_mut(), cell, true) }
    }

    /// # Safety
    ///
    /// `layout` is that of the buffer in `cell`, and stays true while `cell` is shared.
    unsafe fn new(layout: Layout<B>, cell: Arc<Cell<B>>, writable: bool) -> Self {
        let (memory, kind) = match layout {
            Layout::Host(spans) => {
                // SAFETY: the memory keeps the cell alive and shared; the caller promises the rest.
                (unsafe { Memory::host(spans, writable, Some(cell.clone())) }, MemoryKind::Host)
            }
            Layout::Staged { kind, len, backing } => {
                (Memory::staged(Arc::new(Staged(cell.clone(), backing)), len, writable), kind)
            }
        };
        Self { held: Held(cell), memory, kind }
    }
}

impl<B: Send + 'static> Held<B> {
    /// # Safety
    ///
    /// The buffer was lent for reading.
    pub unsafe fn get(&self) -> &B
    where
        B: Sync,
    {
        // SAFETY: such a buffer is never borrowed mutably while it is held.
        unsafe { &*self.0.0.get() }
    }

    /// Ends an operation that yields the engine's memory by giving the buffer back.
    pub fn finish(self) -> Finish<B, Error> {
        Finish::Boxed(Box::new(move |outcome: Outcome| {
            drop(outcome);
            let buffer = Arc::into_inner(self.0).map(|cell| cell.0.into_inner());
            buffer.ok_or_else(|| Error::new(ErrorKind::Quarantined, "the buffer is still in use"))
        }))
    }
}
