//! The threads that run blocking handlers, offloaded steps, and copies to and from files and devices.
//!
//! Admission decides how many run at once. That is `workers`, but for stand-ins, reserves and copies,
//! so a job that finds no thread free gets a new one, which ends again when it has been idle for a while.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError, Weak};
use std::thread::{self, JoinHandle, ThreadId};
use std::time::Duration;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Payload, Result, catch, log};

use super::state::Assignment;
use super::{Pinning, Reactor, World};

/// How long a thread beyond `workers` stays idle.
const SPARE_TIME: Duration = Duration::from_secs(2);

/// An engine's workers, and the reactor whose jobs are given to them here.
pub(crate) struct Workers(Arc<Shared>, Weak<Reactor>);

struct Shared {
    count: usize,
    pinning: Pinning,
    crew: Mutex<Crew>,
    /// For idle threads, and for whoever waits for the busy ones.
    work: Condvar,
    rest: Condvar,
}

#[derive(Default)]
struct Crew {
    queue: VecDeque<(Weak<Reactor>, Assignment)>,
    /// Each with whether it is in a handler.
    threads: HashMap<ThreadId, (JoinHandle<()>, bool)>,
    /// How many of them are not.
    free: usize,
    /// The last thread that ended for being idle. The next joins it.
    retired: Option<JoinHandle<()>>,
    closed: bool,
}

impl Workers {
    pub(super) fn new(count: usize, pinning: Pinning) -> Self {
        let (crew, work, rest) = Default::default();
        Self(Arc::new(Shared { count, pinning, crew, work, rest }), Weak::new())
    }

    pub(super) fn serving(&self, reactor: Weak<Reactor>) -> Self {
        Self(self.0.clone(), reactor)
    }

    /// Starts the threads, if that has not been done.
    pub fn start(&self) -> Result<()> {
        let mut crew = self.0.crew();
        while crew.threads.len() < self.0.count && !crew.closed {
            self.hire(&mut crew)?;
        }
        Ok(())
    }

    fn hire(&self, crew: &mut Crew) -> Result<()> {
        let shared = self.0.clone();
        let thread =
            thread::Builder::new().name("petasos-worker".into()).spawn(move || shared.work());
        let thread =
            thread.map_err(|error| Error::from(error).context("cannot start a worker thread"))?;
        crew.threads.insert(thread.thread().id(), (thread, false));
        crew.free += 1;
        Ok(())
    }

    /// Has `jobs` run. Once the engine has `closed`, the threads end when there is nothing left.
    pub(super) fn run(&self, jobs: Vec<Assignment>, closed: bool) {
        if jobs.is_empty() && !closed {
            return;
        }
        let (mut crew, count) = (self.0.crew(), jobs.len());
        crew.closed |= closed;
        crew.queue.extend(jobs.into_iter().map(|job| (self.1.clone(), job)));
        while crew.free < crew.queue.len() {
            if let Err(error) = self.hire(&mut crew) {
                log!(warn, %error, "a call waits for a busy worker");
                break;
            }
        }
        drop(crew);
        if closed {
            self.0.work.notify_all()
        } else {
            (0..count).for_each(|_| self.0.work.notify_one())
        }
    }

    /// Waits for the threads of a closed engine to end. One that is still in a handler after
    /// `patience` is left to itself, so that it cannot hold up a shutdown.
    pub fn join(&self, patience: Duration) {
        let current = thread::current().id();
        let busy =
            |crew: &mut Crew| crew.threads.iter().any(|(id, (_, busy))| *busy && *id != current);
        self.run(Vec::new(), true);
        let waited = self.0.rest.wait_timeout_while(self.0.crew(), patience, busy);
        let mut crew = waited.unwrap_or_else(PoisonError::into_inner).0;
        let idle = crew.threads.extract_if(|id, (_, busy)| !*busy && *id != current);
        let mut ended: Vec<_> = idle.map(|(_, (thread, _))| thread).collect();
        ended.extend(crew.retired.take());
        drop(crew);
        ended.into_iter().for_each(|thread| _ = thread.join());
    }
}

impl Shared {
    fn crew(&self) -> MutexGuard<'_, Crew> {
        self.crew.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        self.pinning.release();
        while let Some((reactor, assignment)) = self.next_job() {
            // The job's own hold on a virtual clock ends before its answer is posted.
            let _hold = reactor.upgrade().and_then(|it| it.world.as_ref().map(World::hold));
            // Its end may let the next job in, and that is for this thread.
            let come_back = || {
                self.set_busy(&mut self.crew(), false);
                reactor.upgrade()
            };
            match assignment {
                Assignment::Job(served, job) => {
                    let (verdict, payload) = catch(job).unwrap_or_else(|_| {
                        let error = Error::new(ErrorKind::HandlerFailed, "the handler panicked");
                        (Err(error.mark_as_run()), Payload::default())
                    });
                    come_back().inspect(|reactor| reactor.answer(&served, verdict, payload));
                }
                Assignment::Copy(mut job) => {
                    job.run();
                    come_back().map(|reactor| reactor.with_state(|state| state.copied(job)));
                }
            }
        }
    }

    fn set_busy(&self, crew: &mut Crew, busy: bool) {
        crew.threads.entry(thread::current().id()).and_modify(|thread| thread.1 = busy);
        crew.free = if busy { crew.free - 1 } else { crew.free + 1 };
        if crew.closed {
            self.rest.notify_all();
        }
    }

    fn next_job(&self) -> Option<(Weak<Reactor>, Assignment)> {
        let (mut crew, mut timed_out) = (self.crew(), false);
        loop {
            if let Some(job) = crew.queue.pop_front() {
                self.set_busy(&mut crew, true);
                return Some(job);
            }
            let spare = crew.threads.len() > self.count;
            if crew.closed || spare && timed_out {
                break;
            }
            let waited =
                self.work.wait_timeout(crew, if spare { SPARE_TIME } else { Duration::MAX });
            let (guard, wait) = waited.unwrap_or_else(PoisonError::into_inner);
            (crew, timed_out) = (guard, wait.timed_out());
        }
        crew.free -= 1;
        if !crew.closed {
            let this = crew.threads.remove(&thread::current().id()).map(|(thread, _)| thread);
            let earlier = std::mem::replace(&mut crew.retired, this);
            drop(crew);
            earlier.into_iter().for_each(|thread| _ = thread.join());
        }
        None
    }
}
