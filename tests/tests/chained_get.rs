//! Chained unaligned GET through the public API, on both carriers that refuse a misaligned one.

use std::thread;

use petasos::{Engine, Peer, RemoteRead};
use petasos_tests::data::{assert_same, pattern};

const CARRIERS: [&str; 2] = ["gni+shm://", "gni+tcp://"];
const GUARD: u8 = 0xee;
const MARGIN: usize = 5;

struct Pair {
    owner: Engine,
    borrower: Engine,
    peer: Peer,
}

impl Pair {
    fn new(carrier: &str) -> Self {
        let owner = Engine::builder().listen(carrier).build().unwrap();
        let borrower = Engine::builder().configure(|it| it.transports.gni.bounce_buffers = 4);
        let borrower = borrower.build().unwrap();
        Self { peer: borrower.peer(owner.addr()).unwrap(), owner, borrower }
    }

    /// Pulls each `(offset, len)` of `source` at once, between guard bytes. Returns the bytes moved.
    fn check(&self, handle: &RemoteRead, source: &[u8], ranges: &[(usize, usize)]) -> u64 {
        let start = |&(offset, len): &(usize, usize)| {
            let part = handle.slice(offset as u64..(offset + len) as u64).unwrap();
            self.peer.pull(&part, vec![GUARD; len + 2 * MARGIN]).at(MARGIN as u64).start()
        };
        for (pull, &(offset, len)) in
            ranges.iter().map(start).collect::<Vec<_>>().into_iter().zip(ranges)
        {
            let expected = [&[GUARD; MARGIN], &source[offset..][..len], &[GUARD; MARGIN]].concat();
            assert_same(&pull.wait().unwrap(), &expected, (offset, len));
        }
        ranges.iter().map(|&(_, len)| len as u64).sum()
    }

    /// Messages would give the right bytes too, and prove nothing.
    fn assert_one_sided(&self, bytes: u64) {
        let counters = self.borrower.stats().counters;
        assert_eq!((counters.bytes_direct, counters.fallbacks), (bytes, 0));
        assert_eq!(counters.stale_completions, 0);
    }
}

#[test]
fn every_offset_and_length_is_exact_from_the_heap_and_from_a_pool() {
    let source = pattern(1, (1 << 20) + 16);
    let lens = (0..=130).chain(8188..=8196).chain((1 << 20) - 1..=(1 << 20) + 3);
    for carrier in CARRIERS {
        let pair = Pair::new(carrier);
        let mut pooled = pair.owner.pool(1, source.len()).unwrap().try_get().unwrap();
        pooled.copy_from_slice(&source);
        let heap = pair.owner.expose_read(source.clone()).unwrap();
        let pooled = pair.owner.expose_read(pooled).unwrap();
        let mut moved = 0;
        for len in lens.clone() {
            let ranges: Vec<_> = (0..8).map(|offset| (offset, len)).collect();
            moved += pair.check(&heap.handle(), &source, &ranges);
            moved += pair.check(&pooled.handle(), &source, &ranges);
        }
        pair.assert_one_sided(moved);
    }
}

#[test]
fn region_may_begin_and_end_at_the_edges_of_its_mapping_or_inside_a_word() {
    for (carrier, size) in CARRIERS.into_iter().flat_map(|it| [(it, 4096), (it, 4095)]) {
        let (pair, source) = (Pair::new(carrier), pattern(2, size));
        let mut page = pair.owner.pool(1, size).unwrap().try_get().unwrap();
        page.copy_from_slice(&source);
        let page = pair.owner.expose_read(page).unwrap();
        let ranges = [(0, 1), (0, size - 2), (1, size - 1), (size - 1, 1)];
        pair.assert_one_sided(pair.check(&page.handle(), &source, &ranges));
    }
}

/// `PETASOS_GETS` sets how many are made on each carrier.
#[test]
fn eleven_threads_share_four_bounce_buffers() {
    let gets = std::env::var("PETASOS_GETS").map_or(22_000, |text| text.parse::<usize>().unwrap());
    for carrier in CARRIERS {
        let (pair, source) = (Pair::new(carrier), pattern(3, 9000));
        let exposed = pair.owner.expose_read(source.clone()).unwrap();
        let work = |thread: usize| {
            // An odd offset makes every GET unaligned. The lengths give every kind of plan.
            let range = |n: usize| ((n * 7 + thread) % 400 * 2 + 1, [1, 59, 60, 127, 8193][n % 5]);
            let ranges: Vec<_> = (0..gets.div_ceil(11)).map(range).collect();
            ranges.chunks(8).map(|batch| pair.check(&exposed.handle(), &source, batch)).sum::<u64>()
        };
        let moved = thread::scope(|scope| {
            let threads: Vec<_> = (0..11).map(|thread| scope.spawn(move || work(thread))).collect();
            threads.into_iter().map(|thread| thread.join().unwrap()).sum()
        });
        pair.assert_one_sided(moved);
    }
}
