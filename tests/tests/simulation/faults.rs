//! One fault at a time, and the controls of the simulation itself.

use std::time::Duration;

use petasos::{
    Builder, CallError, Engine, ErrorKind, ExposedRead, Method, Peer, Pending, Rpc, Sim, SimFabric,
    SimFaults,
};

use crate::daemon::pattern;

const PING: Rpc<(), ()> = Rpc::new("simulation.ping");
/// Two one-sided operations long.
const LEN: usize = 100_000;
const SECOND: Duration = Duration::from_secs(1);

/// An engine that has exposed memory, and one that is linked to it.
struct Pair {
    sim: Sim,
    owner: Engine,
    borrower: Engine,
    peer: Peer,
}

fn serve(builder: Builder) -> Engine {
    let engine = builder.listen("sim://owner").build().unwrap();
    engine.register(PING, async |_, ()| Ok(())).unwrap();
    engine
}

impl Pair {
    fn new(fabric: SimFabric, faults: SimFaults) -> Self {
        let sim = Sim::with_fabric(1, fabric);
        let owner = serve(sim.engine().configure(|it| it.limits.max_quarantine = LEN as u64 - 1));
        let borrower = sim.engine().build().unwrap();
        let peer = borrower.peer(owner.addr()).unwrap();
        peer.call(PING, &()).wait().unwrap();
        sim.set_faults(faults);
        Self { sim, owner, borrower, peer }
    }

    fn source(&self) -> ExposedRead<&'static [u8]> {
        self.owner.expose_read(pattern(0, LEN)).unwrap()
    }

    fn pulls_exactly(&self) -> bool {
        self.peer.pull(&self.source().handle(), vec![0; LEN]).wait().unwrap() == pattern(0, LEN)
    }

    /// Starts a pull, and partitions the two once the owner has lent its memory.
    fn strand(&self, source: &ExposedRead<&'static [u8]>) -> Pending<Vec<u8>> {
        let pull = self.peer.pull(&source.handle(), vec![0; LEN]).timeout(1000 * SECOND).start();
        while self.sim.audit().loans == 0 {
            self.sim.sleep(Duration::from_micros(1)).unwrap();
        }
        self.sim.partition(&self.owner, &self.borrower).unwrap();
        pull
    }
}

fn faults(change: impl FnOnce(&mut SimFaults)) -> SimFaults {
    let mut faults = SimFaults::default();
    change(&mut faults);
    faults
}

#[test]
fn stale_repeated_and_forged_completions_are_counted_and_dropped() {
    for faults in [
        // A repeat comes at once, or after its slot has gone to another operation.
        faults(|it| (it.repeated_completions, it.lateness) = (1.0, Duration::ZERO)),
        faults(|it| (it.repeated_completions, it.lateness) = (1.0, SECOND / 500)),
        faults(|it| it.forged_completions = 1.0),
    ] {
        let pair = Pair::new(SimFabric::ReadWrite, faults);
        assert!((0..50).all(|_| pair.pulls_exactly()));
        pair.sim.sleep(SECOND).unwrap();
        let counters = pair.borrower.stats().counters;
        assert_eq!(counters.bytes_direct, 50 * LEN as u64);
        // The network drops a forgery that happens to name an operation in flight.
        let least = if faults.forged_completions > 0.0 { 50 } else { 100 };
        assert!((least..=100).contains(&counters.stale_completions), "{counters:?}");
    }
}

#[test]
fn error_completion_fails_one_transfer_and_names_it() {
    let pair = Pair::new(SimFabric::ReadWrite, faults(|it| it.error_completions = 1.0));
    let error = pair.peer.pull(&pair.source().handle(), vec![0; LEN]).wait().unwrap_err();
    assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Fabric, Some(0x14)));
    assert!(
        ["pull of", "sim://owner"].iter().all(|part| error.to_string().contains(part)),
        "{error}"
    );
    pair.sim.set_faults(SimFaults::default());
    assert!(pair.pulls_exactly());
}

#[test]
fn buffer_of_a_timed_out_pull_is_kept_until_its_late_completion() {
    let late = faults(|it| (it.late_completions, it.lateness) = (1.0, 10 * SECOND));
    let pair = Pair::new(SimFabric::ReadWrite, late);
    let (source, pool) = (pair.source(), pair.borrower.pool(1, LEN).unwrap());
    let pull = pair.peer.pull(&source.handle(), pool.try_get().unwrap()).timeout(SECOND / 100);
    assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::TimedOut);
    assert_eq!(pool.available(), 0);
    pair.sim.sleep(10 * SECOND).unwrap();
    assert_eq!(pool.available(), 1);
}

#[test]
fn checksum_catches_a_flipped_bit_by_every_method() {
    let pair = Pair::new(SimFabric::ReadWrite, faults(|it| it.flipped_bits = 1.0));
    assert!(!pair.pulls_exactly());
    let (source, sink) = (pair.source(), pair.owner.expose_write(vec![0; LEN]).unwrap());
    for method in [Method::DirectGet, Method::Owner, Method::Messages] {
        let pull = pair.peer.pull(&source.handle(), vec![0; LEN]).method(method).checksum(true);
        assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::Corrupted, "{method:?}");
    }
    for method in [Method::DirectPut, Method::Owner, Method::Messages] {
        let push = pair.peer.push(pattern(0, LEN), &sink.handle()).method(method).checksum(true);
        assert_eq!(push.wait().unwrap_err().kind(), ErrorKind::Corrupted, "{method:?}");
    }
}

#[test]
fn transfer_falls_back_to_messages_when_either_side_cannot_register() {
    let faults = faults(|it| it.failed_registrations = 0.5);
    let pair = Pair::new(SimFabric::ReadWrite, faults);
    for _ in 0..20 {
        assert!(pair.pulls_exactly());
        let sink = pair.owner.expose_write(vec![0; LEN]).unwrap();
        pair.peer.push(pattern(0, LEN), &sink.handle()).wait().unwrap();
        assert!(sink.reclaim().wait().unwrap() == pattern(0, LEN));
    }
    let counters = pair.borrower.stats().counters;
    assert!(counters.fallbacks > 0 && counters.bytes_direct > 0, "{counters:?}");
}

#[test]
fn pool_and_exposure_move_one_sidedly_again_once_they_can_be_registered() {
    let pair = Pair::new(SimFabric::ReadWrite, SimFaults::default());
    let (registered, fresh) = (pair.source(), pair.source());
    pair.peer.pull(&registered.handle(), vec![0; LEN]).wait().unwrap();
    let pool = pair.borrower.pool(1, LEN).unwrap();
    let direct_bytes = |source: &ExposedRead<&'static [u8]>| {
        let before = pair.borrower.stats().counters.bytes_direct;
        let pull = pair.peer.pull(&source.handle(), pool.try_get().unwrap());
        assert!(pull.wait().unwrap()[..] == *pattern(0, LEN));
        pair.borrower.stats().counters.bytes_direct - before
    };
    // The first fails for the borrower's pool, and the second for the owner's exposure.
    pair.sim.set_faults(faults(|it| it.failed_registrations = 1.0));
    assert_eq!([&registered, &fresh].map(direct_bytes), [0, 0]);
    pair.sim.set_faults(SimFaults::default());
    assert_eq!([&registered, &fresh].map(direct_bytes), [0, 0]);
    pair.sim.sleep(5 * SECOND).unwrap();
    assert_eq!([&registered, &fresh].map(direct_bytes), [LEN as u64; 2]);
}

#[test]
fn revoking_reclaims_at_once_and_fails_the_late_read() {
    let pair = Pair::new(SimFabric::ReadOnly, SimFaults::default());
    let source = pair.source();
    let (pull, before) = (pair.strand(&source), pair.sim.elapsed());
    source.reclaim().wait().unwrap();
    assert_eq!(pair.sim.elapsed(), before);
    pair.sim.heal();
    assert_eq!(pull.wait().unwrap_err().kind(), ErrorKind::Revoked);
}

#[test]
fn memory_on_loan_is_quarantined_until_there_is_proof() {
    // The proof is the borrower's word once the partition heals, or the closing of the link.
    for (fabric, heals) in [(SimFabric::Unfenced, true), (SimFabric::FencedByClose, false)] {
        let pair = Pair::new(fabric, SimFaults::default());
        let source = pair.source();
        let _pull = pair.strand(&source);
        let error = source.reclaim().timeout(SECOND).wait().unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Quarantined);
        assert_eq!(pair.owner.stats().counters.quarantined_bytes, LEN as u64);
        if heals {
            pair.sim.heal();
        }
        pair.sim.sleep(60 * SECOND).unwrap();
        assert_eq!(pair.owner.stats().counters.quarantined_bytes, 0);
        assert_eq!(pair.sim.audit().violation, None);
    }
}

#[test]
fn full_quarantine_suspends_one_sided_access_and_transfers_go_on() {
    let pair = Pair::new(SimFabric::Unfenced, SimFaults::default());
    let source = pair.source();
    assert_eq!(pair.strand(&source).wait().unwrap_err().kind(), ErrorKind::Disconnected);
    assert_eq!(source.reclaim().wait().unwrap_err().kind(), ErrorKind::Quarantined);
    pair.sim.heal();
    pair.sim.sleep(3600 * SECOND).unwrap();
    assert!(pair.pulls_exactly());
    let counters = pair.owner.stats().counters;
    assert_eq!((counters.quarantined_bytes, counters.bytes_direct), (LEN as u64, 0));
}

#[test]
fn forced_one_sided_access_names_the_full_quarantine_and_resumes_once_that_drains() {
    let pair = Pair::new(SimFabric::Unfenced, SimFaults::default());
    let source = pair.source();
    let _pull = pair.strand(&source);
    drop(source);
    let third = pair.sim.engine().listen("sim://third").build().unwrap();
    let (exposed, peer) =
        (third.expose_read(pattern(1, LEN)).unwrap(), pair.owner.peer(third.addr()));
    let peer = peer.unwrap();
    let pull = || peer.pull(&exposed.handle(), vec![0; LEN]).method(Method::DirectGet).wait();
    let error = pull().map(drop).unwrap_err();
    assert!(error.to_string().contains("limits.max_quarantine"), "{error}");
    pair.sim.heal();
    pair.sim.sleep(SECOND).unwrap();
    assert!(pull().unwrap() == pattern(1, LEN));
    assert_eq!(pair.owner.stats().counters.quarantined_bytes, 0);
}

#[test]
fn short_partition_only_delays_a_call() {
    let Pair { sim, owner, borrower, peer } = Pair::new(SimFabric::Messages, SimFaults::default());
    sim.partition(&owner, &borrower).unwrap();
    let call = peer.call(PING, &()).start();
    sim.sleep(5 * SECOND).unwrap();
    assert!(!call.is_finished());
    sim.heal();
    call.wait().unwrap();
}

#[test]
fn killed_engine_answers_nothing_more_and_can_restart_under_its_name() {
    let Pair { sim, owner, borrower: _borrower, peer } =
        Pair::new(SimFabric::ReadWrite, SimFaults::default());
    let call = peer.call(PING, &()).start();
    sim.kill(owner).unwrap();
    let Err(CallError::Failed(error)) = call.wait() else { panic!("a dead engine answered") };
    assert_eq!(error.kind(), ErrorKind::Disconnected);
    assert_eq!(peer.call(PING, &()).wait().unwrap_err().kind(), Some(ErrorKind::Unreachable));
    let _restarted = serve(sim.engine());
    peer.call(PING, &()).wait().unwrap();
}

#[test]
fn simulation_keeps_to_itself() {
    let (sim, other) = (Sim::new(1), Sim::new(1));
    let (ours, theirs) = (serve(sim.engine()), serve(other.engine()));
    let kind = |result: petasos::Result<Engine>| result.unwrap_err().kind();
    assert_eq!(kind(sim.engine().listen("sim://owner").build()), ErrorKind::AlreadyExists);
    assert_eq!(kind(sim.engine().listen("tcp://").build()), ErrorKind::Unsupported);
    assert_eq!(sim.partition(&ours, &theirs).unwrap_err().kind(), ErrorKind::InvalidInput);
    sim.sleep(86_400 * SECOND).unwrap();
    assert_eq!((sim.elapsed().as_secs(), other.elapsed()), (86_400, Duration::ZERO));
}
