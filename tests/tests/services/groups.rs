//! Groups in the simulator.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos::{
    Broadcast, CallError, Engine, Error, ErrorKind, Group, Reduced, Rpc, Sim, SimFaults,
};
use tempfile::TempDir;

use crate::{SECOND, stormy};

/// Yields the member's rank after this time. Rank 13 fails instead if that is 13 ns.
const RANK: Rpc<Duration, Vec<usize>> = Rpc::new("test.rank");
const RANKS: Broadcast<Duration, Vec<usize>> = Broadcast::new(RANK, |a, b| [a, b].concat());

struct Cluster {
    sim: Sim,
    folder: TempDir,
    members: Vec<Option<Engine>>,
    runs: Arc<Mutex<Vec<usize>>>,
    group: Group,
    root: Engine,
}

impl Cluster {
    fn new(sim: Sim, size: usize) -> Self {
        let (folder, root) = (tempfile::tempdir().unwrap(), sim.engine().build().unwrap());
        let group = Group::from_folder(&root, &folder, size).unwrap();
        let (members, runs) =
            ((0..size).map(|_| None).collect(), Arc::new(Mutex::new(vec![0; size])));
        let mut cluster = Self { sim, folder, members, runs, group, root };
        (0..size).for_each(|rank| cluster.start(rank));
        cluster
    }

    fn start(&mut self, rank: usize) {
        self.start_with(rank, |_| {});
    }

    fn start_with(&mut self, rank: usize, change: fn(&mut petasos::Config)) {
        let engine = self.sim.engine().configure(change).listen("sim://").build().unwrap();
        let runs = self.runs.clone();
        let handler = async move |call: petasos::Call, time| {
            runs.lock().unwrap()[rank] += 1;
            call.engine().sleep(time).await?;
            if (rank, time.as_nanos()) == (13, 13) {
                Err(Error::other("bad"))
            } else {
                Ok(vec![rank])
            }
        };
        engine.register(RANK, handler).unwrap();
        let group = Group::from_folder(&engine, &self.folder, self.members.len()).unwrap();
        group.relay(RANKS).and_then(|()| group.join(rank)).unwrap();
        self.members[rank] = Some(engine);
    }

    fn kill(&mut self, rank: usize) {
        self.sim.kill(self.members[rank].take().unwrap()).unwrap();
    }

    /// Checks that each member is in the result once and has run no more than that allows, and
    /// returns those that failed.
    #[track_caller]
    fn check(&self, Reduced { value, failures, .. }: &Reduced<Vec<usize>>) -> Vec<usize> {
        let runs = std::mem::replace(&mut *self.runs.lock().unwrap(), vec![0; self.members.len()]);
        let failed: Vec<_> = failures.iter().map(|(rank, _)| *rank).collect();
        let others: Vec<_> = (0..runs.len()).filter(|rank| !failed.contains(rank)).collect();
        assert_eq!(value.clone().unwrap_or_default(), others);
        assert!(others.iter().all(|rank| runs[*rank] == 1), "{runs:?}");
        for (rank, error) in failures {
            assert!(runs[*rank] <= Error::from(error.clone()).may_have_run().into(), "{error}");
        }
        failed
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        // Each wait runs every engine, so they close together.
        self.members.iter().flatten().for_each(|engine| engine.shutdown(Duration::ZERO));
    }
}

#[test]
fn thousand_members_answer_in_logarithmic_time_to_four_calls() {
    let time = |size| {
        // With so few possible delays the clock takes few steps.
        let (sim, mut faults) = (Sim::new(1), SimFaults::default());
        faults.delay = Duration::from_nanos(2);
        sim.set_faults(faults);
        let cluster = Cluster::new(sim, size);
        let reduced = cluster.group.broadcast(RANKS, &Duration::ZERO).wait().unwrap();
        assert_eq!(cluster.check(&reduced), [0; 0]);
        assert_eq!(cluster.root.stats().counters.calls_started, 4);
        let calls = cluster.members.iter().flatten().map(|it| it.stats().counters.calls_started);
        assert_eq!(calls.max(), Some(5));
        cluster.sim.elapsed()
    };
    let (small, large) = (time(20), time(1024));
    println!("20 members: {small:?}; 1,024 members: {large:?}");
    // The trees have 2 and 5 levels.
    assert!(small < large && large < 4 * small, "{small:?} {large:?}");
}

#[test]
fn dead_silent_or_failing_member_costs_only_its_own_answer() {
    let mut cluster = Cluster::new(Sim::new(1), 40);
    // On links that are up, only a ping finds the silent ones in time.
    cluster.check(&cluster.group.broadcast(RANKS, &Duration::ZERO).wait().unwrap());
    [0, 1, 25].into_iter().for_each(|rank| cluster.kill(rank));
    for silent in [10, 11].map(|rank| cluster.members[rank].as_ref().unwrap()) {
        let others = cluster.members.iter().flatten().filter(|it| it.addr() != silent.addr());
        others.chain([&cluster.root]).for_each(|it| cluster.sim.partition(silent, it).unwrap());
    }
    let reduced = cluster.group.broadcast(RANKS, &Duration::from_nanos(13)).wait().unwrap();
    assert_eq!(cluster.check(&reduced), [0, 1, 10, 11, 13, 25]);
    assert!(matches!(reduced.failures[4], (13, CallError::App(_))));
    let text = reduced.complete().unwrap_err().to_string();
    assert!(text.starts_with("members 0, 1, 10, 11, 13, 25 of the group failed"), "{text}");

    let error = cluster.group.ready().timeout(SECOND).wait().unwrap_err();
    assert!(error.to_string().starts_with("members 0, 1, 10, 11, 25 "), "{error}");
    let each = cluster.group.call_all(RANK, &Duration::ZERO).timeout(SECOND).wait().unwrap();
    assert_eq!(Vec::from_iter((0..40).filter(|rank| each[*rank].is_err())), [0, 1, 10, 11, 25]);
}

#[test]
fn branch_of_a_head_that_dies_half_way_answers_and_runs_once() {
    let mut cluster = Cluster::new(Sim::new(1), 40);
    let pending = cluster.group.broadcast(RANKS, &SECOND).start();
    cluster.sim.sleep(SECOND / 2).unwrap();
    // Rank 12 is back, with no memory of the broadcast, before the root asks it in place of rank 10.
    [10, 12].into_iter().for_each(|rank| cluster.kill(rank));
    cluster.start(12);
    assert_eq!(cluster.check(&pending.wait().unwrap()), [10, 12]);
}

#[test]
fn slow_handlers_are_waited_for_until_the_deadline() {
    let cluster = Cluster::new(Sim::new(1), 40);
    let reduced = cluster.group.broadcast(RANKS, &(20 * SECOND)).wait().unwrap();
    assert_eq!(cluster.check(&reduced), [0; 0]);
    let late = cluster.group.broadcast(RANKS, &(20 * SECOND)).timeout(SECOND).wait().unwrap();
    assert_eq!(cluster.check(&late).len(), 40);
    assert!(late.failures.iter().all(|(_, error)| error.kind() == Some(ErrorKind::TimedOut)));
    assert!(cluster.sim.elapsed() < 21 * SECOND + SECOND / 10);
}

#[test]
fn retrying_broadcast_waits_for_members_that_restart() {
    let mut cluster = Cluster::new(Sim::new(1), 40);
    [0, 4].into_iter().for_each(|rank| cluster.kill(rank));
    let pending = cluster.group.retrying().broadcast(RANKS, &Duration::ZERO).start();
    cluster.sim.sleep(5 * SECOND).unwrap();
    [0, 4].into_iter().for_each(|rank| cluster.start(rank));
    assert_eq!(cluster.check(&pending.wait().unwrap()), [0; 0]);
}

#[test]
fn members_forward_only_in_the_group_that_they_joined() {
    let cluster = Cluster::new(Sim::new(1), 4);
    let outsider = cluster.sim.engine().listen("sim://outsider").build().unwrap();
    let addr = |rank: usize| cluster.members[rank].as_ref().unwrap().addr();
    let list = [addr(0), outsider.addr(), addr(2), outsider.addr(), outsider.addr()];
    let other = Group::from_list(&cluster.root, list).unwrap();
    other.ready().wait().unwrap();
    let reduced = other.broadcast(RANKS, &Duration::ZERO).wait().unwrap();
    assert_eq!((reduced.value, &*cluster.runs.lock().unwrap()), (None, &vec![0; 4]));
    let [first, second] = [0, 1].map(|rank| Error::from(reduced.failures[rank].1.clone()));
    assert!(
        first.to_string().contains("ranks 0..2 of 5, and the member has joined as rank 0 of 4")
    );
    assert!(second.to_string().contains("has not joined this group"), "{second}");
    assert!(!first.may_have_run() && !second.may_have_run());
    assert!(cluster.members.iter().flatten().all(|it| it.stats().counters.calls_started == 0));
}

#[test]
fn each_member_is_counted_once_while_links_break() {
    let run = |seed| {
        let (cluster, mut failures) = (Cluster::new(stormy(seed), 24), 0);
        for _ in 0..6 {
            let reduced = cluster.group.broadcast(RANKS, &(SECOND / 100)).wait().unwrap();
            cluster.sim.sleep(SECOND).unwrap();
            failures += cluster.check(&reduced).len();
        }
        assert!((1..24).contains(&failures), "seed {seed}: {failures}");
        cluster.sim.audit().history
    };
    assert_eq!([1, 2, 3].map(run), [1, 2, 3].map(run));
}

#[test]
fn overloaded_head_holds_up_no_other_member_and_is_waited_for() {
    let mut cluster = Cluster::new(Sim::new(1), 16);
    cluster.kill(4);
    cluster.start_with(4, |config| config.limits.max_calls = 1);
    let head = cluster.group.member(4).unwrap();
    for (busy, failed) in [(20, &[][..]), (40, &[4])] {
        let _load = head.call(RANK, &(busy * SECOND)).timeout(60 * SECOND).start();
        cluster.sim.sleep(SECOND).unwrap();
        cluster.runs.lock().unwrap().fill(0);
        let reduced = cluster.group.broadcast(RANKS, &Duration::ZERO).wait().unwrap();
        assert_eq!(cluster.check(&reduced), failed);
    }
}

#[test]
fn member_whose_reply_has_another_type_costs_only_its_own_answer() {
    const ODD: Broadcast<Duration, u8> = Broadcast::new(Rpc::new("test.rank"), |one, _| one);
    let mut cluster = Cluster::new(Sim::new(1), 16);
    cluster.kill(5);
    let engine = cluster.sim.engine().listen("sim://").build().unwrap();
    engine.register(ODD.rpc(), async |_, _| Ok(7)).unwrap();
    let group = Group::from_folder(&engine, &cluster.folder, 16).unwrap();
    group.relay(ODD).and_then(|()| group.join(5)).unwrap();
    let reduced = cluster.group.broadcast(RANKS, &Duration::ZERO).wait().unwrap();
    assert_eq!(cluster.check(&reduced), [5]);
    assert_eq!(reduced.failures[0].1.kind(), Some(ErrorKind::Encoding));
}

#[test]
fn limit_on_calls_holds_for_broadcasts_but_for_its_reserve() {
    let cluster = Cluster::new(Sim::new(1), 1);
    let member = cluster.members[0].as_ref().unwrap();
    member.unregister(RANK).unwrap();
    let slow = async |call: petasos::Call, time| call.engine().sleep(time).await.map(|()| vec![0]);
    member.register(RANK.max_calls(2), slow).unwrap();
    let all = Vec::from_iter((0..9).map(|_| cluster.group.broadcast(RANKS, &SECOND).start()));
    all.into_iter().for_each(|it| assert_eq!(it.wait().unwrap().complete(), Ok(vec![0])));
    assert_eq!(cluster.sim.elapsed().as_secs(), 3);
}

#[test]
fn list_with_a_faulty_member_is_refused_with_its_rank() {
    let engine = Sim::new(1).engine().build().unwrap();
    for faulty in ["", " ", "@", "node7:4100", "# the second"] {
        let error = Group::from_list(&engine, [" sim://a\r", faulty]).unwrap_err();
        assert!(error.to_string().starts_with("member 1 of the group"), "{faulty}: {error}");
        assert_eq!(error.kind(), ErrorKind::InvalidInput, "{faulty}: {error}");
    }
}
