//! Pools, and memory that is lent for a scope.

use std::time::Duration;

use petasos::{Engine, Limits, Sim, SimFabric, SimFaults};

#[test]
fn waits_that_gave_up_do_not_pile_up_in_an_empty_pool() {
    let engine = Engine::new().unwrap();
    let pool = engine.pool(1, 64).unwrap();
    let (held, patient) = (pool.try_get().unwrap(), pool.get().start());
    (0..1000).for_each(|_| drop(pool.get().start()));
    let text = format!("{pool:?}");
    let queued = text.split_once("queued: ").unwrap().1.trim_end_matches(" }");
    assert!(queued.parse::<usize>().unwrap() < 50, "{text}");
    drop(held);
    assert_eq!(patient.wait().unwrap().len(), 64);
}

#[test]
fn scope_ends_though_a_live_peer_never_gives_its_loan_back() {
    let sim = Sim::with_fabric(1, SimFabric::FencedByClose);
    let owner = sim.engine().listen("sim://owner").build().unwrap();
    let reader = sim.engine().build().unwrap();
    let mut faults = SimFaults::default();
    (faults.late_completions, faults.lateness) = (1.0, Duration::from_secs(24 * 3600));
    sim.set_faults(faults);

    let pull = owner.with_exposed(&[7; 4096], |handle| {
        let pull = reader.peer(owner.addr()).unwrap().pull(&handle, vec![0; 4096]);
        let pull = pull.timeout(Duration::MAX).start();
        sim.sleep(Duration::from_secs(1)).unwrap();
        assert_eq!(owner.stats().counters.pieces, 1);
        pull
    });
    assert!(sim.elapsed() < 2 * Limits::default().peer_timeout, "{:?}", sim.elapsed());
    let error = pull.unwrap().wait().unwrap_err();
    assert!(error.to_string().contains("did not let go"), "{error}");
}

#[test]
fn pool_that_was_waited_for_is_freed_when_it_is_dropped() {
    let sim = Sim::new(1);
    let [owner, reader] = [(); 2].map(|()| sim.engine().listen("sim://").build().unwrap());
    let (pool, source) = (reader.pool(1, 4096).unwrap(), owner.expose_read([7; 4096]).unwrap());
    let peer = reader.peer(owner.addr()).unwrap();
    let held = peer.pull(&source.handle(), pool.try_get().unwrap()).wait().unwrap();
    pool.get().timeout(Duration::from_secs(1)).wait().unwrap_err();
    drop((source, held, pool));
    sim.sleep(Duration::from_secs(1)).unwrap();
    assert_eq!(sim.audit().registrations, 0);
}
