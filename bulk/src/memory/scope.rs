//! Borrowed memory, in the engine's care for the length of a closure.

use std::marker::PhantomData;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::fork::Birthplace;

use super::buffer::Layout;
use super::buffer::sealed::{Readable, Writable};
use super::{Array, Elements, ElementsMut, Memory};

/// Makes the engine's views of memory that is borrowed for `'env`. Its [`scope`] does not end until
/// this and each of those have been dropped.
#[derive(Debug)]
pub struct Loans<'env> {
    scope: Arc<()>,
    /// Invariant, or `'env` could shrink to a borrow that ends inside the scope.
    borrows: PhantomData<fn(&'env ()) -> &'env ()>,
}

impl<'env> Loans<'env> {
    /// A view to read.
    pub fn for_reading<E: Elements + ?Sized>(&self, array: Array<&'env E>) -> Box<Memory> {
        // SAFETY: the elements come from a shared borrow that lasts for `'env`.
        unsafe { self.view(array.layout(), false) }
    }

    /// A view to write.
    pub fn for_writing<E: ElementsMut + ?Sized>(
        &self,
        mut array: Array<&'env mut E>,
    ) -> Box<Memory> {
        // SAFETY: the elements come from an exclusive borrow that lasts for `'env`, and is given up.
        unsafe { self.view(array.layout_mut(), true) }
    }

    /// # Safety
    ///
    /// The promise that [`Memory::host`] asks for holds throughout `'env`.
    unsafe fn view<B>(&self, layout: Layout<B>, writable: bool) -> Box<Memory> {
        // SAFETY: `'env` outlasts the scope, which does not end while its `Arc` is shared.
        let mut memory = unsafe { Memory::host(layout, writable, self.scope.clone()) };
        memory.borrowed = true;
        memory
    }
}

/// Blocks, when it is dropped, until the memory has been.
struct Scope(Arc<()>, Birthplace);

impl Drop for Scope {
    fn drop(&mut self) {
        // In a forked child nothing runs that could touch the bytes, or let go of them.
        while Arc::get_mut(&mut self.0).is_none() && self.1.is_here() {
            std::thread::sleep(Duration::from_micros(100));
        }
    }
}

/// Runs `body`. However that ends, the borrows last until the views that it made have been dropped,
/// so `body` should reclaim them; if that fails, this waits for the engine.
pub fn scope<'env, R>(body: impl FnOnce(Loans<'env>) -> R) -> R {
    let scope = Scope(Arc::new(()), Birthplace::here());
    body(Loans { scope: scope.0.clone(), borrows: PhantomData })
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn borrow_lasts_until_memory_that_was_not_reclaimed_is_dropped() {
        let (mut bytes, (ended, has_ended)) = ([0u8], mpsc::channel::<()>());
        let holder = scope(|loans| {
            let mut memory = loans.for_writing((&mut bytes).into());
            std::thread::spawn(move || {
                let early = has_ended.recv_timeout(Duration::from_millis(50)).is_ok();
                memory.write(0, &[u8::from(!early)]);
            })
        });
        let _ = ended.send(());
        holder.join().unwrap();
        assert_eq!(bytes, [1]);
    }
}
