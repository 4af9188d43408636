//! Which CPUs an engine's threads run on.

use std::collections::BTreeSet;
use std::io;

use petasos_na::{Error, ErrorKind, Result, log};
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

/// The default pins nothing.
#[derive(Clone, Default)]
pub(crate) struct Pinning {
    cpus: Vec<usize>,
    /// The first core that has a thread of its own.
    first: usize,
    /// What the engine was given.
    mask: Option<CpuSet>,
}

impl Pinning {
    /// Pins the cores from `first` on to `cpus`, which must be among those that this thread may use.
    pub fn new(cpus: &[usize], first: usize) -> Result<Self> {
        if cpus.is_empty() {
            return Ok(Self::default());
        }
        let mask = sched_getaffinity(None).map_err(io::Error::from)?;
        let allowed: Vec<_> = (0..CpuSet::MAX_CPU).filter(|cpu| mask.is_set(*cpu)).collect();
        if let Some(cpu) = cpus.iter().find(|cpu| !allowed.contains(cpu)) {
            let text = format!(
                "cpus lists CPU {cpu}, and this process may only use {allowed:?}; list some of \
                 those, or change the launcher's binding"
            );
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        Ok(Self { cpus: cpus.to_vec(), first, mask: Some(mask) })
    }

    /// How many CPUs the cores have between them.
    pub fn room(&self) -> usize {
        match BTreeSet::from_iter(&self.cpus).len() {
            0 => std::thread::available_parallelism().map_or(1, usize::from),
            listed => listed,
        }
    }

    pub(super) fn cpu(&self, core: usize) -> Option<usize> {
        self.cpus.iter().cycle().nth(core).copied().filter(|_| core >= self.first)
    }

    /// Lets this thread use all of the engine's CPUs, even if a pinned thread started it.
    pub(super) fn release(&self) {
        self.mask.iter().for_each(confine);
    }
}

/// Keeps this thread on one CPU, which [`Pinning::new`] has checked.
pub(super) fn pin(cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu);
    confine(&only);
}

fn confine(cpus: &CpuSet) {
    if let Err(error) = sched_setaffinity(None, cpus) {
        log!(warn, %error, "a thread cannot be moved to its CPUs, and stays where it is");
        log::emit_deferred();
    }
}
