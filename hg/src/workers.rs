//! The threads that run blocking handlers.

use std::thread;

use crossbeam_channel::Sender;
use petasos_na::engine::catch;

use crate::{Error, Result};

pub(crate) type Job = Box<dyn FnOnce() + Send>;

/// The threads end once the engine has closed and their jobs are done. Nobody joins them, so a
/// handler that is stuck cannot hold up a shutdown.
pub(crate) struct Workers {
    count: usize,
    queue: Option<Sender<Job>>,
}

impl Workers {
    pub fn new(count: usize) -> Self {
        Self { count, queue: None }
    }

    /// Starts the threads if need be, and returns their queue. The limit on running calls bounds it.
    pub fn start(&mut self) -> Result<Sender<Job>> {
        if let Some(queue) = &self.queue {
            return Ok(queue.clone());
        }
        let (queue, jobs) = crossbeam_channel::unbounded::<Job>();
        for _ in 0..self.count {
            let jobs = jobs.clone();
            let work = move || jobs.iter().for_each(|job| _ = catch(job));
            let started = thread::Builder::new().name("petasos-worker".into()).spawn(work);
            started.map_err(|error| Error::from(error).context("cannot start a worker thread"))?;
        }
        Ok(self.queue.insert(queue).clone())
    }
}
