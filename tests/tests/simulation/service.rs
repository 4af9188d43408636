//! A service whose handlers hold what clients share: places, workers and the buffers of one pool.

use std::time::Duration;

use petasos::{
    CallError, Config, Engine, Error, ErrorKind, Peer, Pending, Pool, RemoteRead, RemoteWrite, Rpc,
    Sim,
};
use petasos_tests::rig::is_idle;

pub const MILLISECOND: Duration = Duration::from_millis(1);
pub const SECOND: Duration = Duration::from_secs(1);
/// No test lasts this long, so nothing that it sees is the work of a default timeout.
pub const HOUR: Duration = Duration::from_secs(3600);
pub const CHUNK: usize = 4096;
pub const BUFFERS: usize = 4;

/// Sleeps in its place, or on a worker.
pub const NAP: Rpc<Duration, ()> = Rpc::new("service.nap");
pub const NAP_BLOCKING: Rpc<Duration, ()> = Rpc::new("service.nap_blocking");
/// Streams the caller's memory through the pool, and counts its bytes.
pub const READ: Rpc<RemoteRead, usize> = Rpc::new("service.read");
pub const READ_BLOCKING: Rpc<RemoteRead, usize> = Rpc::new("service.read_blocking");
/// Copies from one stream to another.
pub const COPY: Rpc<(RemoteRead, RemoteWrite), ()> = Rpc::new("service.copy");
/// Holds a buffer while it has its caller nap.
pub const HOLD: Rpc<Duration, ()> = Rpc::new("service.hold");

pub struct Host {
    pub engine: Engine,
    pub pool: Pool,
}

/// A host, and its way to the server.
pub struct Client {
    pub host: Host,
    pub peer: Peer,
}

impl Host {
    pub fn start(sim: &Sim, configure: impl FnOnce(&mut Config)) -> Self {
        let builder = sim.engine().listen("sim://").configure(|config| {
            (config.limits.timeout, config.limits.peer_timeout) = (HOUR, HOUR);
            (config.workers, config.bulk.inline_limit) = (2, 0);
            configure(config);
        });
        let engine = builder.build().unwrap();
        let pool = engine.pool(BUFFERS, CHUNK).unwrap();
        let [read, copy, hold] = [(); 3].map(|()| pool.clone());
        let served = [
            engine.register(NAP, async |call, time| call.engine().sleep(time).await),
            engine.register(READ, async move |call, from| {
                let (mut chunks, mut len) = (call.pull_chunks(&from, &read), 0);
                while let Some(chunk) = chunks.next().await? {
                    len += chunk.len();
                }
                Ok(len)
            }),
            engine.register(COPY, async move |call, (from, into)| {
                let mut input = call.pull_chunks(&from, &copy);
                let mut output = call.push_chunks(&into, &copy);
                while let Some(chunk) = input.next().await? {
                    output.next().await?.unwrap().copy_from_slice(&chunk);
                }
                output.next().await.map(drop)
            }),
            engine.register(HOLD, async move |call, time| {
                let _buffer = hold.get().await?;
                Ok(call.peer().call(NAP, &time).await?)
            }),
        ];
        served.into_iter().for_each(Result::unwrap);
        Self { engine, pool }
    }

    /// Adds the handlers that need real threads. While those work, virtual time is as slow as real.
    pub fn with_workers(self) -> Self {
        let engine = &self.engine;
        engine.register_blocking(NAP_BLOCKING, |call, it| call.engine().sleep(it).wait()).unwrap();
        let read = |call: petasos::Call, from: RemoteRead| {
            // A real thread must not get ahead of a test that is about to stop its caller.
            call.engine().sleep(MILLISECOND).wait()?;
            Ok(call.pull(&from, vec![0; from.len() as usize]).wait()?.len())
        };
        engine.register_blocking(READ_BLOCKING, read).unwrap();
        self
    }

    /// Another host, whose link to this one is up.
    pub fn client(&self, sim: &Sim) -> Client {
        let host = Self::start(sim, |_| {});
        let peer = host.engine.peer(self.engine.addr()).unwrap();
        peer.call(NAP, &Duration::ZERO).wait().unwrap();
        Client { host, peer }
    }

    pub fn serving(&self) -> u64 {
        self.engine.stats().counters.serving
    }

    /// Checks that all it lent comes back.
    #[track_caller]
    pub fn assert_idle(&self) {
        petasos_tests::rig::until(&self.engine, || is_idle(&self.engine));
        assert_eq!(self.pool.available(), BUFFERS);
    }
}

impl Client {
    /// Starts calls that each carry a handle, and stops before the server can use any.
    pub fn stop_in_calls(
        &self,
        (sim, server): (&Sim, &Host),
        rpc: Rpc<RemoteRead, usize>,
        from: &RemoteRead,
        count: u64,
    ) -> Vec<Pending<usize, CallError>> {
        let before = server.serving();
        let calls = (0..count).map(|_| self.peer.call(rpc, from).start()).collect();
        while server.serving() < before + count {
            sim.sleep(Duration::from_micros(5)).unwrap();
        }
        sim.partition(&self.host.engine, &server.engine).unwrap();
        calls
    }
}

#[track_caller]
pub fn assert_did_not_run(error: CallError, kind: ErrorKind, limit: &str) {
    assert_eq!(error.kind(), Some(kind), "{error}");
    let error = Error::from(error);
    assert!(!error.may_have_run() && error.to_string().contains(limit), "{error}");
}
