//! Seeded runs that mix calls, nested calls, transfers, cancels, drops, partitions and restarts.
//!
//! `PETASOS_SEEDS=FIRST..END` picks other seeds, and `PETASOS_SEEDS=N` runs the one seed.

use std::ops::Range;
use std::thread;
use std::time::Duration;

use petasos::{
    Bytes, CallError, ErrorKind, ExposedAtomics, ExposedRead, ExposedWrite, Method, Pending, Sim,
    SimFabric, SimFaults,
};
use petasos_tests::rig::with_watchdog;
use proptest::prelude::Rng;
use proptest::test_runner::{RngAlgorithm, TestRng};

use crate::daemon::{Daemon, Job, Ledger, MAX_LEN, Task, Via, WORK, Watched, addr_of, pattern};

const SEEDS: Range<u64> = 0..2000;
const HOSTS: usize = 3;
const STEPS: usize = 40;
const MILLISECOND: Duration = Duration::from_millis(1);

/// A call in flight, and what its innermost job works on.
struct Flight {
    id: u64,
    call: Pending<Bytes, CallError>,
    deadline: Duration,
    subject: Subject,
}

enum Subject {
    Echo(&'static [u8]),
    Source(ExposedRead<Watched>),
    Sink(ExposedWrite<Watched>, &'static [u8]),
    Counter(ExposedAtomics<u64>),
    Withdrawn,
}

struct Run {
    random: TestRng,
    sim: Sim,
    fabric: SimFabric,
    checksum: bool,
    ledger: Ledger,
    daemons: Vec<Daemon>,
    flights: Vec<Flight>,
    last_id: u64,
    /// The calls that were said not to have run.
    never_ran: Vec<u64>,
    /// How each call ended, and when.
    outcomes: Vec<(u64, Duration, Result<(), String>)>,
}

impl Run {
    fn new(seed: u64) -> Self {
        use SimFabric::{FencedByClose, Messages, ReadOnly, ReadWrite, Unfenced};
        let fabric = [ReadWrite, ReadOnly, FencedByClose, Unfenced, Messages][(seed % 5) as usize];
        let (sim, ledger) = (Sim::with_fabric(seed, fabric), Ledger::default());
        let checksum = seed.is_multiple_of(3);
        let start = |host| Daemon::start(&sim, host, checksum, &ledger).unwrap();
        Self {
            random: random(seed),
            daemons: (0..HOSTS).map(start).collect(),
            sim,
            fabric,
            checksum,
            ledger,
            flights: Vec::new(),
            last_id: 0,
            never_ran: Vec::new(),
            outcomes: Vec::new(),
        }
    }

    fn below(&mut self, end: usize) -> usize {
        self.random.next_u32() as usize % end
    }

    fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// Mostly on the scale of the network's delay, and sometimes on that of its timeouts.
    fn duration(&mut self) -> Duration {
        let longest = self.pick(&[100, 300, 1_000, 1_000, 30_000, 2_000_000]);
        Duration::from_micros(self.below(longest) as u64)
    }

    fn change_faults(&mut self) {
        let chances = [0.0, 0.0, 0.05, 0.3];
        let mut faults = SimFaults::default();
        faults.delay = self.pick(&[MILLISECOND / 50, MILLISECOND / 5]);
        faults.broken_links = self.pick(&[0.0, 0.0, 0.01]);
        faults.error_completions = self.pick(&chances);
        faults.late_completions = self.pick(&chances);
        faults.repeated_completions = self.pick(&chances);
        faults.forged_completions = self.pick(&chances);
        faults.lateness = self.pick(&[MILLISECOND, 2000 * MILLISECOND]);
        faults.failed_registrations = self.pick(&chances);
        faults.flipped_bits = if self.checksum { self.pick(&chances) } else { 0.0 };
        self.sim.set_faults(faults);
    }

    fn job(&mut self, task: impl FnOnce(u64) -> Task) -> Job {
        self.last_id += 1;
        let pause = if self.below(4) == 0 { self.duration() } else { Duration::ZERO };
        Job { id: self.last_id, pause, task: task(self.last_id) }
    }

    fn call(&mut self) {
        let (from, to) = (self.below(HOSTS), self.below(HOSTS));
        let engine = self.daemons[from].engine.handle();
        let longest = self.pick(&[2, 300, 5_000, 5_000, 40_000, MAX_LEN]);
        let bytes = pattern(self.last_id + 1, self.below(longest));
        let forced = Via::Forced(self.pick(&[Method::Messages, Method::Owner]));
        let via = self.pick(&[Via::Planner, Via::Planner, Via::Chunks, forced]);
        let (task, subject) = match self.below(8) {
            0 | 1 => (Task::Echo(bytes.into()), Subject::Echo(bytes)),
            2..=4 => {
                let source = engine.expose_read(self.ledger.buffer(bytes.to_vec())).unwrap();
                (Task::Pull(source.handle(), via), Subject::Source(source))
            }
            5 | 6 => {
                let sink = engine.expose_write(self.ledger.buffer(vec![0; bytes.len()])).unwrap();
                (Task::Push(sink.handle(), via), Subject::Sink(sink, bytes))
            }
            _ => {
                let counter = engine.expose_atomics([0]).unwrap();
                (Task::Add(counter.handle()), Subject::Counter(counter))
            }
        };
        let mut job = self.job(|_| task);
        while self.below(4) == 0 {
            let host = Some(self.below(HOSTS + 1)).filter(|&host| host < HOSTS);
            job = self.job(|_| Task::Relay(host, Box::new(job)));
        }
        let timeout = if self.below(3) == 0 { self.duration() } else { 3000 * MILLISECOND };
        let call = engine.peer(addr_of(to)).unwrap().call(WORK, &job).timeout(timeout).start();
        let deadline = self.sim.elapsed() + timeout;
        self.flights.push(Flight { id: job.id, call, deadline, subject });
    }

    /// Waits for a call, and checks that what it says is true.
    fn finish(&mut self, Flight { id, call, deadline, subject }: Flight) {
        let latest = deadline.max(self.sim.elapsed()) + 50 * MILLISECOND;
        let result = call.wait();
        assert!(self.sim.elapsed() <= latest, "call {id} ended long after its deadline");
        match &result {
            Err(CallError::Failed(error)) if !error.may_have_run() => self.never_ran.push(id),
            Err(CallError::Failed(_)) => {}
            _ => assert!(self.ledger.records().ran.contains(&id), "call {id} has no handler"),
        }
        let ended = result.as_ref().map(drop).map_err(ToString::to_string);
        self.outcomes.push((id, self.sim.elapsed(), ended));
        self.withdraw(subject, result.ok());
    }

    /// Reclaims a job's memory, which must be exact if the job has replied.
    fn withdraw(&mut self, subject: Subject, reply: Option<Bytes>) {
        let timeout = self.duration();
        let reclaimed = match subject {
            Subject::Withdrawn => Ok(()),
            Subject::Echo(bytes) => Ok(assert!(reply.is_none_or(|reply| *reply == *bytes))),
            Subject::Source(source) => source.reclaim().timeout(timeout).wait().map(drop),
            Subject::Sink(sink, bytes) => sink.reclaim().timeout(timeout).wait().map(|got| {
                assert!(reply.is_none() || got.as_ref() == bytes, "a push left wrong bytes");
            }),
            Subject::Counter(counter) => counter.reclaim().timeout(timeout).wait().map(|words| {
                assert!(words == [1] || words == [0] && reply.is_none(), "added {words:?} times");
            }),
        };
        if let Err(error) = reclaimed {
            let expected = [ErrorKind::Quarantined, ErrorKind::ShutDown, ErrorKind::TimedOut];
            assert!(expected.contains(&error.kind()), "{error:?}");
        }
    }

    fn restart(&mut self) {
        let host = self.below(HOSTS);
        let Daemon { engine, .. } = self.daemons.remove(host);
        if self.below(3) == 0 {
            engine.shutdown(self.duration());
            drop(engine);
        } else {
            self.sim.kill(engine).unwrap();
        }
        let daemon = Daemon::start(&self.sim, host, self.checksum, &self.ledger).unwrap();
        self.daemons.insert(host, daemon);
    }

    fn step(&mut self) {
        let (action, flight) = (self.below(40), self.below(self.flights.len().max(1)));
        let (one, other) = (self.below(HOSTS), self.below(HOSTS));
        match action {
            0 => self.restart(),
            1 => {
                self.sim.partition(&self.daemons[one].engine, &self.daemons[other].engine).unwrap()
            }
            2 | 3 => self.sim.heal(),
            4 => self.change_faults(),
            5..=13 => {
                let duration = self.duration();
                self.sim.sleep(duration).unwrap();
            }
            _ if self.flights.is_empty() => self.call(),
            14..=16 => drop(self.flights.swap_remove(flight)),
            17..=19 => {
                let subject =
                    std::mem::replace(&mut self.flights[flight].subject, Subject::Withdrawn);
                self.withdraw(subject, None);
            }
            20 | 21 => {
                let flight = self.flights.swap_remove(flight);
                self.finish(flight);
            }
            _ => self.call(),
        }
    }

    /// Lets the network recover, and checks that nothing is left and that everything still works.
    fn settle(&mut self) {
        while let Some(flight) = self.flights.pop() {
            self.finish(flight);
        }
        self.sim.heal();
        self.sim.set_faults(SimFaults::default());
        self.sim.sleep(Duration::from_secs(8)).unwrap();
        for (host, Daemon { engine, pool }) in self.daemons.iter().enumerate() {
            let held = engine.stats().counters;
            let tables = [held.pending, held.serving, held.pieces, held.buffered_bytes];
            assert_eq!(tables, [0; 4], "{held:?}");
            if self.fabric != SimFabric::Unfenced || held.quarantined_bytes == 0 {
                assert_eq!([held.regions, held.quarantined_bytes], [0; 2], "{held:?}");
                assert_eq!(pool.available(), pool.count());
            }
            let id = self.last_id + 1 + host as u64;
            let job = Job { id, pause: Duration::ZERO, task: Task::Echo(Bytes::default()) };
            engine.peer(addr_of((host + 1) % HOSTS)).unwrap().call(WORK, &job).wait().unwrap();
        }
        let audit = self.sim.audit();
        assert_eq!(audit.operations, 0);
        assert!(audit.loans == 0 || self.fabric == SimFabric::Unfenced, "{audit:?}");
    }

    fn run(mut self) -> Self {
        self.change_faults();
        (0..STEPS).for_each(|_| self.step());
        self.settle();
        self.daemons.clear();

        let audit = self.sim.audit();
        assert_eq!((audit.violation, audit.connections), (None, 0));
        assert!(
            self.ledger.freed_buffers_are_untouched(),
            "memory changed after it was given back"
        );
        let records = self.ledger.records();
        assert_eq!(records.complaints, [""; 0]);
        assert!(records.live_buffers == 0 || self.fabric == SimFabric::Unfenced, "a buffer leaked");
        let lie = self.never_ran.iter().find(|id| records.ran.contains(id));
        assert_eq!(lie, None, "a call ran although its error said that it had not");
        drop(records);
        self
    }
}

pub fn random(seed: u64) -> TestRng {
    TestRng::from_seed(RngAlgorithm::ChaCha, &seed.to_le_bytes().repeat(4))
}

fn seeds(default: Range<u64>) -> Range<u64> {
    let Ok(text) = std::env::var("PETASOS_SEEDS") else { return default };
    let number = |text: &str| text.parse::<u64>().expect("PETASOS_SEEDS must be N or FIRST..END");
    match text.split_once("..") {
        Some((first, end)) => number(first)..number(end),
        None => number(&text)..number(&text) + 1,
    }
}

pub fn for_each_seed(default: Range<u64>, run: fn(u64)) {
    for seed in seeds(default) {
        // The watchdog names the thread of a run that hangs.
        let run = move || with_watchdog(|| run(seed));
        let thread = thread::Builder::new().name(format!("seed {seed}")).spawn(run);
        let passed = thread.unwrap().join().is_ok();
        assert!(passed, "seed {seed} failed; run it alone with PETASOS_SEEDS={seed}");
    }
}

#[test]
fn every_operation_ends_once_and_nothing_is_left_or_corrupted() {
    for_each_seed(SEEDS, |seed| drop(Run::new(seed).run()));
}

#[test]
fn one_seed_gives_one_run() {
    let trace = |seed| {
        let run = Run::new(seed).run();
        (run.sim.audit().history, run.sim.elapsed(), run.outcomes)
    };
    let mut succeeded = [0; 2];
    for seed in 0..30 {
        let first = trace(seed);
        assert_eq!(first, trace(seed), "seed {seed}");
        assert_ne!(first.0, trace(seed + 30).0);
        first.2.iter().for_each(|(.., ended)| succeeded[usize::from(ended.is_ok())] += 1);
    }
    assert!(succeeded.iter().all(|&count| count > 50), "the runs are too tame or too wild");
}
