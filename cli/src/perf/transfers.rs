//! The workloads that move bulk data: pulls and pushes.

use std::ops::Range;

use petasos::{
    CallError, EngineHandle, Error, ExposedRead, ExposedWrite, Peer, Pending, RemoteRead,
    RemoteWrite, Result, Rpc,
};
use serde::Serialize;

use super::measure::{Measurement, Workload, measure};
use super::memory::{self, Buffer, Layout};
use super::{Memory, Plan, Test};
use crate::options::Client;
use crate::pattern::Pattern;
use crate::service::{PULL, PUSH};

pub fn run(client: &Client, plan: &Plan, into: &mut Measurement) -> Result<()> {
    let layout = Layout::new(plan)?;
    let (len, run) = (layout.total(), Run { client, plan, layout, into });
    match plan.memory {
        Memory::Heap => run.with(|| memory::heap(len, plan.inflight)),
        Memory::File => run.with(|| memory::file(len)),
        Memory::Pool => {
            let pool = client.engine.pool(plan.inflight, len.max(1) as usize)?;
            run.with(|| {
                pool.get().wait().map(|mut buffer| {
                    buffer[..].fill(1);
                    buffer
                })
            })
        }
    }
}

struct Run<'a> {
    client: &'a Client,
    plan: &'a Plan,
    layout: Layout,
    into: &'a mut Measurement,
}

impl Run<'_> {
    fn with<B: Buffer>(self, make: impl Fn() -> Result<B>) -> Result<()> {
        let buffers = (0..self.plan.inflight).map(|_| make()).collect::<Result<_>>()?;
        match self.plan.test {
            Test::Pull => self.exposed_as::<ExposedRead<B>>(buffers),
            _ => self.exposed_as::<ExposedWrite<B>>(buffers),
        }
    }

    fn exposed_as<E: Exposure>(self, buffers: Vec<E::Buffer>) -> Result<()> {
        let Self { client, plan, layout, into } = self;
        if plan.verify {
            let idle = buffers;
            return measure(Verified::<E> { client, layout, idle, started: 0 }, client, plan, into);
        }
        let expose = |buffer| {
            let exposure = E::new(&client.engine, buffer)?;
            Ok(((exposure.part(layout.data())?, None), exposure))
        };
        let slots = buffers.into_iter().map(expose).collect::<Result<_>>()?;
        measure(Reused { server: &client.server, slots }, client, plan, into)
    }
}

type Request<E> = (<E as Exposure>::Handle, Option<Pattern>);

/// What differs between a pull and a push.
trait Exposure: Sized {
    type Buffer: Buffer;
    type Handle: Serialize;
    const RPC: Rpc<Request<Self>, ()>;

    fn new(engine: &EngineHandle, buffer: Self::Buffer) -> Result<Self>;
    fn part(&self, range: Range<u64>) -> Result<Self::Handle>;
    fn end(self) -> Result<Self::Buffer>;
    /// What the buffer holds before an operation after which it must hold `pattern`.
    fn before(pattern: Pattern) -> Pattern;
}

macro_rules! exposure {
    ($exposed:ident, $handle:ty, $rpc:expr, $expose:ident, $before:expr) => {
        impl<B: Buffer> Exposure for $exposed<B> {
            type Buffer = B;
            type Handle = $handle;
            const RPC: Rpc<Request<Self>, ()> = $rpc;

            fn new(engine: &EngineHandle, buffer: B) -> Result<Self> {
                engine.$expose(buffer)
            }
            fn part(&self, range: Range<u64>) -> Result<$handle> {
                self.handle().slice(range)
            }
            fn end(self) -> Result<B> {
                self.reclaim().wait()
            }
            fn before(pattern: Pattern) -> Pattern {
                $before(pattern)
            }
        }
    };
}

exposure!(ExposedRead, RemoteRead, PULL, expose_read, std::convert::identity);
exposure!(ExposedWrite, RemoteWrite, PUSH, expose_write, Pattern::inverse);

/// Buffers that are exposed once, and used over and over.
struct Reused<'a, E: Exposure> {
    server: &'a Peer,
    slots: Vec<(Request<E>, E)>,
}

impl<E: Exposure> Workload for Reused<'_, E> {
    type Pending = Pending<(), CallError>;

    fn start(&mut self, slot: usize) -> Result<Self::Pending> {
        Ok(self.server.call(E::RPC, &self.slots[slot].0).start())
    }

    fn finish(&mut self, _: usize, pending: Self::Pending) -> Result<()> {
        Ok(pending.wait()?)
    }
}

/// Buffers that are filled and exposed for each operation, and reclaimed and checked after it.
struct Verified<'a, E: Exposure> {
    client: &'a Client,
    layout: Layout,
    idle: Vec<E::Buffer>,
    started: u64,
}

impl<E: Exposure> Workload for Verified<'_, E> {
    type Pending = (Pending<(), CallError>, E, Pattern);

    fn start(&mut self, _: usize) -> Result<Self::Pending> {
        let mut buffer =
            self.idle.pop().ok_or_else(|| Error::other("every buffer is in flight"))?;
        let pattern = Pattern::of(self.started);
        self.started += 1;
        self.layout.fill(&mut buffer, E::before(pattern))?;
        let exposure = E::new(&self.client.engine, buffer)?;
        let request = (exposure.part(self.layout.data())?, Some(pattern));
        Ok((self.client.server.call(E::RPC, &request).start(), exposure, pattern))
    }

    fn finish(&mut self, _: usize, (call, exposure, pattern): Self::Pending) -> Result<()> {
        call.wait()?;
        let buffer = exposure.end()?;
        self.layout.check(&buffer, pattern)?;
        self.idle.push(buffer);
        Ok(())
    }
}
