//! Borrowed memory, in the engine's care for the length of a closure.

use std::sync::Arc;
use std::time::Duration;

use petasos_na::fork::Birthplace;
use petasos_na::provider::Span;

use super::Memory;

/// Bytes that their user keeps.
#[derive(Debug)]
pub enum Borrowed<'a> {
    /// To be read.
    Shared(&'a [u8]),
    /// To be written.
    Exclusive(&'a mut [u8]),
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

/// Runs `body` with the engine's view of `bytes`. However that ends, the borrow lasts until the view
/// has been dropped, so `body` should reclaim it; if that fails, this waits for the engine.
pub fn scope<R>(bytes: Borrowed<'_>, body: impl FnOnce(Box<Memory>) -> R) -> R {
    let (span, writable) = match bytes {
        Borrowed::Shared(bytes) => (Span::of(bytes), false),
        Borrowed::Exclusive(bytes) => (Span::of_mut(bytes), true),
    };
    let scope = Scope(Arc::new(()), Birthplace::here());
    // SAFETY: the borrow outlasts `scope`, which does not end while its `Arc` is shared.
    let mut memory = unsafe { Memory::host(&[span], writable, scope.0.clone()) };
    memory.borrowed = true;
    body(memory)
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn borrow_lasts_until_memory_that_was_not_reclaimed_is_dropped() {
        let (mut bytes, (ended, has_ended)) = ([0], mpsc::channel::<()>());
        let holder = scope(Borrowed::Exclusive(&mut bytes), |mut memory| {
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
