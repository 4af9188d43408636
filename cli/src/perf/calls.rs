//! The workloads that move no bulk data: echo calls and atomics.

use std::collections::BTreeSet;
use std::time::Duration;

use petasos::{Bytes, CallError, Peer, Pending, RemoteWord, Result};

use super::Plan;
use super::measure::Workload;
use super::memory::heap;
use crate::options::Client;
use crate::pattern::{Pattern, compare, mismatch};
use crate::service::{COUNTER, ECHO, WORK};

pub struct Echo<'a> {
    server: &'a Peer,
    /// A call copies its arguments, so one payload serves all that are in flight.
    payload: Bytes,
    work: Option<Duration>,
    verify: bool,
    started: u64,
    finished: u64,
}

impl<'a> Echo<'a> {
    pub fn new(client: &'a Client, plan: &Plan) -> Result<Self> {
        let payload = heap(plan.size, plan.inflight)?.into();
        Ok(Self {
            server: &client.server,
            payload,
            work: plan.work,
            verify: plan.verify,
            started: 0,
            finished: 0,
        })
    }
}

impl Workload for Echo<'_> {
    type Pending = Pending<Bytes, CallError>;

    #[inline]
    fn start(&mut self, _: usize) -> Result<Self::Pending> {
        if self.verify {
            Pattern::of(self.started).fill(0, &mut self.payload);
            self.started += 1;
        }
        Ok(match self.work {
            None => self.server.call(ECHO, &self.payload).start(),
            Some(work) => self.server.call(WORK, &(work, self.payload.clone())).start(),
        })
    }

    #[inline]
    fn finish(&mut self, _: usize, pending: Self::Pending) -> Result<()> {
        let reply = pending.wait()?;
        if self.verify {
            Pattern::of(self.finished).fill(0, &mut self.payload);
            self.finished += 1;
            compare(0, &reply, &self.payload)?;
        }
        Ok(())
    }
}

/// Adds 1 to a word that began at 0.
pub struct Add {
    word: RemoteWord<u64>,
    started: u64,
    /// When verifying: the values that the operations in flight must fetch, in any order.
    due: Option<BTreeSet<u64>>,
}

impl Add {
    pub fn new(client: &Client, plan: &Plan) -> Result<Self> {
        let word = client.server.word(&client.server.call(COUNTER, &()).wait()?, 0);
        Ok(Self { word, started: 0, due: plan.verify.then(BTreeSet::new) })
    }
}

impl Workload for Add {
    type Pending = Pending<u64>;

    #[inline]
    fn start(&mut self, _: usize) -> Result<Self::Pending> {
        if let Some(due) = &mut self.due {
            due.insert(self.started);
        }
        self.started += 1;
        Ok(self.word.fetch_add(1).start())
    }

    #[inline]
    fn finish(&mut self, _: usize, pending: Self::Pending) -> Result<()> {
        let fetched = pending.wait()?;
        if self.due.as_mut().is_some_and(|due| !due.remove(&fetched)) {
            return Err(mismatch(format!("an addition fetched {fetched}, twice or out of turn")));
        }
        Ok(())
    }

    fn conclude(&mut self) -> Result<()> {
        match self.due.as_ref().map(|_| self.word.load().wait()).transpose()? {
            Some(sum) if sum != self.started => {
                Err(mismatch(format!("the sum is {sum} after {} additions of 1", self.started)))
            }
            _ => Ok(()),
        }
    }
}
