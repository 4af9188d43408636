//! Taking memory whose size a user or a peer chose, with an error where there is none.

use petasos_na::Result;

/// As [`Vec::reserve`], which would abort.
#[inline]
pub(crate) fn reserve<T>(vector: &mut Vec<T>, more: usize) -> Result<()> {
    vector.try_reserve(more).map_err(|_| std::io::Error::from_raw_os_error(libc::ENOMEM).into())
}

#[cfg(test)]
mod tests {
    use std::alloc::{GlobalAlloc, Layout, System};
    use std::cell::Cell;

    use petasos_na::ErrorKind;
    use petasos_na::provider::{ConnId, Endpoint, Time};

    use crate::loopback::Loopback;
    use crate::tcp::Tcp;
    use crate::testing::{Side, pair, run, spin};
    use crate::{gni, udp};

    thread_local! {
        /// The longest allocation that this thread gets.
        static MOST: Cell<usize> = const { Cell::new(usize::MAX) };
    }

    struct Capped;

    #[global_allocator]
    static ALLOCATOR: Capped = Capped;

    // SAFETY: it refuses, or passes the call on.
    unsafe impl GlobalAlloc for Capped {
        unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
            if layout.size() > MOST.get() {
                return std::ptr::null_mut();
            }
            // SAFETY: the caller's promise.
            unsafe { System.alloc(layout) }
        }

        unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
            // SAFETY: the caller's promise.
            unsafe { System.dealloc(start, layout) }
        }
    }

    fn short_of_memory<T>(work: impl FnOnce() -> T) -> T {
        MOST.set(4 << 10);
        let result = work();
        MOST.set(usize::MAX);
        result
    }

    fn networks() -> [[Side; 2]; 2] {
        let (tcp, udp) =
            (|| Side::new(Box::new(Tcp::new().unwrap())), || Side::new(udp::open().unwrap()));
        let at = |scheme| Endpoint::new(scheme, "127.0.0.1:0");
        [pair(tcp, &at("tcp")).0, pair(udp, &at("udp")).0]
    }

    fn assert_exhausted(sides: &mut [Side], side: usize) {
        run(sides, |sides| !sides[side].log.downs.is_empty());
        assert_eq!(sides[side].log.downs[0].1.kind(), ErrorKind::Exhausted);
    }

    #[test]
    fn frame_that_finds_no_memory_to_leave_in_ends_its_connection() {
        let frame = vec![0; 30 << 10];
        for mut sides in networks() {
            short_of_memory(|| sides[0].send(&frame)).unwrap();
            assert_exhausted(&mut sides, 0);
        }
        let mut side = Side::new(Box::new(Loopback::default()));
        side.provider.connect(&Endpoint::new("self", ""), Time::ZERO).unwrap();
        side.poll(Time::ZERO);
        short_of_memory(|| side.provider.send(ConnId(0), &[0], &frame)).unwrap();
        assert_exhausted(&mut [side], 0);
    }

    #[test]
    fn frame_that_finds_no_memory_to_arrive_in_ends_its_connection() {
        for mut sides in networks() {
            sides[0].send(&vec![0; sides[0].log.ups[0].1]).unwrap();
            short_of_memory(|| spin(&mut sides, Time::now, |sides| !sides[1].log.downs.is_empty()));
            assert_exhausted(&mut sides, 1);
        }
    }

    #[test]
    fn bounce_pool_that_finds_no_memory_is_an_error() {
        let carrier = Box::new(Tcp::new().unwrap());
        let opened = short_of_memory(|| gni::over_frames(carrier, 1 << 20).map(drop));
        assert_eq!(opened.unwrap_err().kind(), ErrorKind::Exhausted);
    }
}
