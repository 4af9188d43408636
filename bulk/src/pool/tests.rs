//! Who gets a pool's next buffer.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use petasos_na::provider::Span;
use petasos_na::table::Table;

use super::ledger::OVERDRAFT;
use super::*;

const SIZE: usize = 100;

/// Counts the buffers that were freed while some waited, and the pools that were dropped.
#[derive(Clone, Default)]
struct Counts(Arc<[AtomicUsize; 2]>);

impl Host for Counts {
    fn buffer_freed(&self, stock: &Stock) {
        // This would hang under the pool's lock.
        assert!(stock.waiters() > 0);
        self.0[0].fetch_add(1, Relaxed);
    }

    fn pool_dropped(&self, _: &Arena) {
        self.0[1].fetch_add(1, Relaxed);
    }
}

struct Pool {
    stock: Stock,
    counts: Counts,
    operations: Table<OperationId, ()>,
}

fn claim(tenant: Tenant, holder: u64, need: Need) -> Claim {
    Claim { tenant, holder: Some(holder), depth: 0, need }
}

impl Pool {
    fn new(count: usize, stand_ins: usize) -> Self {
        let counts = Counts::default();
        let stock = Stock::new(count, SIZE, (stand_ins * SIZE) as u64, Box::new(counts.clone()));
        Self { stock: stock.unwrap(), counts, operations: Table::default() }
    }

    fn take(&self, tenant: Tenant, holder: u64) -> PoolBuf {
        self.stock.try_take(claim(tenant, holder, Need::Single), 0).unwrap()
    }

    fn wait(&mut self, tenant: Tenant, holder: u64, need: Need) -> OperationId {
        let id = self.operations.insert(());
        self.stock.wait(id, claim(tenant, holder, need));
        id
    }

    /// The waiters that can be served now, and their buffers.
    fn serve(&self) -> (Vec<OperationId>, Vec<PoolBuf>) {
        std::iter::from_fn(|| self.stock.serve(u8::MAX)).map(|(id, it)| (id, it.unwrap())).unzip()
    }

    fn is_own(&self, buffer: &PoolBuf) -> bool {
        self.stock.arena().span().offset_of(Span::of(buffer)).is_some()
    }

    fn assert_at_rest(&self) {
        assert_eq!((self.stock.available(), self.stock.waiters()), (self.stock.shape().0, 0));
        self.stock.lock().unwrap().ledger.assert_blank();
    }
}

#[test]
fn empty_or_overflowing_pool_is_refused() {
    for (count, size) in [(0, 1), (1, 0), (2, usize::MAX), (usize::MAX, 64)] {
        let error = Stock::new(count, size, 0, Box::<Counts>::default()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }
}

#[test]
fn buffers_are_aligned_and_apart() {
    let pool = Pool::new(3, 0);
    let mut buffers = [(); 3].map(|()| pool.take(0, 1));
    (0..3).for_each(|index| buffers[index].fill(index as u8));
    for (index, buffer) in buffers.iter_mut().enumerate() {
        assert!(pool.is_own(buffer) && buffer.as_ptr().addr().is_multiple_of(ALIGNMENT));
        buffer.set_len(usize::MAX);
        assert_eq!(buffer[..], [index as u8; SIZE]);
    }
    drop(buffers);
    pool.assert_at_rest();
}

#[test]
fn nobody_takes_the_reserve_or_passes_a_waiter() {
    let (mut pool, single) = (Pool::new(2, 0), claim(0, 1, Need::Single));
    let first = pool.stock.try_take(single, 1).unwrap();
    assert!(pool.stock.try_take(single, 1).is_none());
    let waiter = pool.wait(1, 2, Need::Single);
    assert!(pool.stock.try_take(single, 0).is_none());
    pool.stock.withdraw(waiter, 1);
    assert!(pool.stock.try_take(single, 0).is_some());
    drop(first);
    pool.assert_at_rest();
}

#[test]
fn tenants_take_turns_and_the_host_hears_of_each_buffer_that_is_waited_for() {
    let mut pool = Pool::new(1, 0);
    let mut held = vec![pool.take(1, 1)];
    let ids =
        [(1, 2), (1, 3), (1, 4), (2, 5), (3, 6)].map(|it| pool.wait(it.0, it.1, Need::Single));
    assert_eq!(pool.serve().0, []);
    for turn in [0, 3, 4, 1, 2] {
        drop(held);
        let served;
        (served, held) = pool.serve();
        assert_eq!(served, [ids[turn]]);
    }
    drop(held);
    assert_eq!(pool.counts.0[0].load(Relaxed), 5);
    pool.assert_at_rest();
}

#[test]
fn others_get_stand_ins_for_a_stalled_tenant_up_to_the_spare_bytes() {
    for (spare, expected) in [(0, 1), (2, 2), (9, 3)] {
        let mut pool = Pool::new(3, spare);
        let stuck = [(); 3].map(|()| pool.take(1, 1));
        pool.wait(1, 2, Need::Single);
        let others = [3, 4, 5, 6].map(|holder| pool.wait(2, holder, Need::Single));
        assert_eq!(pool.serve().0, []);
        pool.stock.set_stalled(&Arc::new([1].into()));
        let (served, buffers) = pool.serve();
        assert_eq!(served, others[..expected]);
        assert!(buffers.iter().all(|it| !pool.is_own(it) && it.len() == SIZE));

        drop((stuck, buffers));
        pool.stock.set_stalled(&Stalled::default());
        while !pool.serve().0.is_empty() {}
        pool.assert_at_rest();
    }
}

#[test]
fn oldest_holder_gets_a_stand_in_once_every_holder_waits() {
    let mut pool = Pool::new(2, 9);
    let held = [pool.take(0, 1), pool.take(0, 2)];
    let (newcomer, younger) = (pool.wait(0, 0, Need::Single), pool.wait(0, 2, Need::Single));
    assert_eq!(pool.serve().0, []);
    let older = pool.wait(0, 1, Need::Single);
    let (served, extra) = pool.serve();
    assert_eq!(served, [older]);
    assert!(!pool.is_own(&extra[0]));

    drop((held, extra));
    assert_eq!(pool.serve().0, [newcomer, younger]);
    pool.assert_at_rest();
}

#[test]
fn overdraft_is_bounded() {
    let (mut pool, mut extra) = (Pool::new(2, 99), Vec::new());
    let _held = [pool.take(0, 1), pool.take(0, 2)];
    pool.wait(0, 2, Need::FurtherChunk);
    for _ in 0..2 * OVERDRAFT {
        pool.wait(0, 1, Need::Single);
        extra.extend(pool.serve().1);
    }
    assert_eq!(extra.len(), OVERDRAFT);
}

#[test]
fn lone_holder_gets_a_stand_in_only_for_the_first_chunk_of_a_stream() {
    for need in [Need::Single, Need::FurtherChunk, Need::FirstChunk] {
        let mut pool = Pool::new(1, 9);
        let _held = pool.take(0, 1);
        pool.wait(0, 1, need);
        assert_eq!(pool.serve().0.len(), usize::from(need == Need::FirstChunk), "{need:?}");
    }
}

#[test]
fn buffer_whose_holder_is_unknown_may_come_back_so_there_is_no_deadlock() {
    let mut pool = Pool::new(2, 9);
    let unknown = Claim { holder: None, ..claim(0, 0, Need::Single) };
    let _held = [pool.take(0, 1), pool.stock.try_take(unknown, 0).unwrap()];
    pool.wait(0, 1, Need::FirstChunk);
    assert_eq!(pool.serve().0, []);
}

#[test]
fn pool_lasts_as_long_as_its_last_buffer() {
    let pool = Pool::new(1, 0);
    let (mut buffer, counts) = (pool.take(0, 1), pool.counts.clone());
    drop(pool);
    buffer.fill(1);
    assert_eq!(counts.0[1].load(Relaxed), 0);
    drop(buffer);
    assert_eq!(counts.0[1].load(Relaxed), 1);
}

#[test]
fn reserve_goes_to_one_nested_holder_at_a_time_whatever_older_ones_keep() {
    let Pool { stock, mut operations, .. } = Pool::new(1, 100);
    let nested = |holder| Claim { depth: 1, ..claim(0, holder, Need::Single) };
    let _kept = stock.try_take(nested(1), 0).unwrap();
    let [second, third] = [2, 3].map(|holder| {
        let id = operations.insert(());
        stock.wait(id, nested(holder));
        id
    });
    assert!(stock.serve(2).is_none(), "no holder can be waiting for them");
    let (served, buffer) = stock.serve(1).unwrap();
    assert!(served == second && stock.serve(1).is_none());
    drop(buffer);
    assert_eq!(stock.serve(1).unwrap().0, third);
}
