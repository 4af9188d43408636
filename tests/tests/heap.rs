//! What an engine does when the heap runs out, and what it gives back, seen by the allocator.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::collections::HashMap;
use std::time::Duration;

use petasos::{Bytes, Engine, Error, ErrorKind, Result, Rpc, Sim};
use serde::Serialize;
use serde::de::DeserializeOwned;

const MIB: usize = 1 << 20;
/// Smaller allocations never fail. Serde reserves 1 MiB for a list, which a hash table rounds up.
const LARGE: usize = 5 * MIB / 2;

thread_local! {
    /// What this thread has allocated and not freed, and the most that a large allocation may make that.
    static HELD: Cell<isize> = const { Cell::new(0) };
    static CAP: Cell<isize> = const { Cell::new(isize::MAX) };
}

struct Capped;

// SAFETY: it hands each request to the system's allocator unchanged, or refuses it.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let held = HELD.get().saturating_add_unsigned(layout.size());
        if layout.size() >= LARGE && held > CAP.get() {
            return std::ptr::null_mut();
        }
        HELD.set(held);
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        HELD.set(HELD.get() - layout.size() as isize);
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Capped = Capped;

/// A server and a client that run on this thread alone.
fn pair() -> (Sim, Engine, Engine) {
    let sim = Sim::new(1);
    let (server, client) = (sim.engine().listen("sim://").build(), sim.engine().build());
    (sim, server.unwrap(), client.unwrap())
}

/// Tries `work` with more and more room, so that each of its large allocations fails in turn.
#[track_caller]
fn fails_cleanly_until_it_fits(mut work: impl FnMut() -> Result<()>) {
    for room in (0..).step_by(2) {
        petasos_na::Payload::release_kept();
        CAP.set(HELD.get() + room * MIB as isize);
        let result = work();
        CAP.set(isize::MAX);
        let Err(error) = result else { return assert!(room > 0, "it needed no memory") };
        assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
        assert!(error.to_string().contains("out of memory") && room < 100, "{error}");
    }
}

#[track_caller]
fn echo<T: Serialize + DeserializeOwned + PartialEq + Send + 'static>(value: T) {
    let (rpc, (_sim, server, client)) = (Rpc::<T, T>::new("heap.echo"), pair());
    server.register(rpc, async |_, value| Ok(value)).unwrap();
    let peer = client.peer(server.addr()).unwrap();
    fails_cleanly_until_it_fits(|| Ok(assert!(peer.call(rpc, &value).wait()? == value)));
}

// Emptied message buffers pass between threads, so these take turns in one test.
#[test]
fn large_allocations_fail_with_an_error_and_bursts_leave_nothing_behind() {
    echo(Bytes::from(vec![1; 3 * MIB]));
    echo("x".repeat(3 * MIB));
    echo(vec![[1u128; 2]; 90_000]);
    // These are many times larger than their encoding.
    echo(vec![None::<[u128; 32]>; 5000]);
    echo((0..3000u16).map(|key| (key, None::<[u128; 32]>)).collect::<HashMap<_, _>>());
    lists_of_words_and_ranges();
    burst_leaves_nothing_behind();
}

fn lists_of_words_and_ranges() {
    let (_sim, server, client) = pair();
    fails_cleanly_until_it_fits(|| {
        let words = server.expose_atomics(std::iter::repeat_n(0u64, MIB / 2))?;
        words.reclaim().wait().map(drop)
    });
    let (peer, source) = (client.peer(server.addr()).unwrap(), server.expose_read([0]).unwrap());
    fails_cleanly_until_it_fits(|| {
        let ranges = (0..120_000).map(|offset| (0..1, offset));
        peer.pull(&source.handle(), vec![0; 120_000]).ranges(ranges).wait().map(drop)
    });
}

fn burst_leaves_nothing_behind() {
    const NAP: Rpc<(), ()> = Rpc::new("heap.nap");
    let (sim, server, client) = pair();
    server
        .register(NAP, async |call, ()| call.engine().sleep(Duration::from_millis(1)).await)
        .unwrap();
    let peer = client.peer(server.addr()).unwrap();
    let burst = |count| {
        let calls: Vec<_> = (0..count).map(|_| peer.call(NAP, &()).start()).collect();
        let sleeps: Vec<_> = (0..count).map(|_| client.sleep(Duration::MAX).start()).collect();
        let exposed: Vec<_> = (0..count).map(|_| client.expose_write([0]).unwrap()).collect();
        let peak = HELD.get();
        calls.into_iter().try_for_each(|call| call.wait().map_err(Error::from)).unwrap();
        drop((sleeps, exposed));
        sim.sleep(Duration::from_secs(60)).unwrap();
        (peak, HELD.get())
    };
    let ((_, before), (peak, after)) = (burst(1000), burst(50_000));
    assert!(after - before < (peak - before) / 50, "{before}, then {peak}, then {after} bytes");
}
