//! Providers on a faulty network in memory, on a virtual clock, for tests and fuzzing.

use std::collections::BTreeMap;
use std::os::fd::BorrowedFd;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use petasos_na::provider::{ConnId, ConnInfo, Endpoint, PLACED_HEAD, Provider, Sink, Time};
use petasos_na::{Error, Result};

use super::Reliable;
use super::carrier::{Arrival, Carrier, Datagram};
use super::packet::Number;

pub(super) const LATENCY: Duration = Duration::from_micros(20);

/// A datagram between two hosts, which are numbered.
#[derive(Clone)]
pub(super) struct Flight {
    pub from: usize,
    pub to: usize,
    pub bytes: Vec<u8>,
}

/// How often things go wrong, in percent.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Faults {
    pub loss: u64,
    pub duplication: u64,
    pub reordering: u64,
    /// A carrier takes only part of a batch.
    pub full: u64,
}

#[derive(Default)]
pub(super) struct Network {
    pub now: Time,
    pub faults: Faults,
    pub seed: u64,
    /// By time of arrival, and then in the order of sending.
    pub flights: BTreeMap<(Time, usize), Flight>,
    /// Everything that hosts have sent, lost or not.
    pub log: Vec<Flight>,
    pub pins: usize,
    launched: usize,
}

impl Network {
    pub fn random(&mut self, below: u64) -> u64 {
        self.seed = self.seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        (self.seed >> 33) % below
    }

    fn chance(&mut self, percent: u64) -> bool {
        self.random(100) < percent
    }

    pub fn launch(&mut self, flight: Flight, delay: Duration) {
        self.launched += 1;
        self.flights.insert((self.now + delay, self.launched), flight);
    }

    fn carry(&mut self, flight: Flight) {
        for _ in 0..1 + usize::from(self.chance(self.faults.duplication)) {
            // From a fraction of a round trip to many timeouts late.
            let late = if self.chance(self.faults.reordering) { 1 << self.random(16) } else { 0 };
            if !self.chance(self.faults.loss) {
                self.launch(flight.clone(), LATENCY + Duration::from_micros(late));
            }
        }
        self.log.push(flight);
    }
}

pub(super) struct Port {
    network: Arc<Mutex<Network>>,
    host: usize,
    mtu: usize,
}

impl Carrier for Port {
    type Address = usize;

    fn listen(&mut self, _: &Endpoint) -> Result<Endpoint> {
        Ok(self.describe(&self.host))
    }

    fn resolve(&mut self, to: &Endpoint) -> Result<usize> {
        to.location().parse().map_err(Error::other)
    }

    fn accepts(&self, _: &usize) -> bool {
        true
    }

    fn describe(&self, host: &usize) -> Endpoint {
        Endpoint::new("testbed", host)
    }

    fn pin(&mut self, _: &usize) -> Result<()> {
        self.network.lock().unwrap().pins += 1;
        Ok(())
    }

    fn release(&mut self, _: &usize) {
        self.network.lock().unwrap().pins -= 1;
    }

    fn mtu(&mut self, _: &usize) -> usize {
        self.mtu
    }

    fn send(&mut self, to: &usize, datagrams: &[Datagram<'_>]) -> usize {
        let network = &mut *self.network.lock().unwrap();
        let mut taken = datagrams.len();
        if network.chance(network.faults.full) {
            taken = network.random(taken as u64) as usize;
        }
        for datagram in &datagrams[..taken] {
            assert!(datagram.len() <= self.mtu, "a datagram exceeds the MTU");
            let bytes = [datagram.head, datagram.body].concat();
            network.carry(Flight { from: self.host, to: *to, bytes });
        }
        taken
    }

    fn receive(&mut self, report: &mut dyn FnMut(&usize, Arrival<'_>)) -> bool {
        let network = &mut *self.network.lock().unwrap();
        let due = ..=(network.now, usize::MAX);
        let mut moved = false;
        for (_, flight) in network.flights.extract_if(due, |_, flight| flight.to == self.host) {
            moved = true;
            if flight.bytes.len() <= self.mtu {
                report(&flight.from, Arrival::Datagram(&flight.bytes));
            }
        }
        moved
    }

    fn arm(&mut self, _: Time) -> Time {
        Time::NEVER
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        None
    }
}

/// What a provider has reported about one connection.
#[derive(Debug, Default)]
pub(crate) struct Heard {
    pub is_up: bool,
    pub down: Option<Error>,
    pub frames: Vec<Vec<u8>>,
    pub writable: usize,
    place: Vec<u8>,
}

/// A sink that records, and panics at a report out of turn. It has a place for frames whose first
/// byte is odd.
#[derive(Debug, Default)]
pub(crate) struct Recorder(pub BTreeMap<ConnId, Heard>);

impl Recorder {
    /// One that has heard `conn` come up.
    pub fn connected(conn: ConnId) -> Self {
        Self([(conn, Heard { is_up: true, ..Heard::default() })].into())
    }

    /// The frames that arrived on `conn`.
    pub fn frames(mut self, conn: ConnId) -> Vec<Vec<u8>> {
        std::mem::take(&mut self.open(conn).frames)
    }

    fn open(&mut self, conn: ConnId) -> &mut Heard {
        let heard = self.0.get_mut(&conn).filter(|heard| heard.is_up && heard.down.is_none());
        heard.expect("a report about a connection that is not up")
    }
}

impl Sink for Recorder {
    fn up(&mut self, conn: ConnId, _: ConnInfo) {
        let earlier = self.0.insert(conn, Heard { is_up: true, ..Heard::default() });
        assert!(earlier.is_none(), "{conn:?} came up twice");
    }

    fn down(&mut self, conn: ConnId, error: Error) {
        let earlier = self.0.entry(conn).or_default().down.replace(error);
        assert!(earlier.is_none(), "{conn:?} went down twice");
    }

    fn writable(&mut self, conn: ConnId) {
        self.open(conn).writable += 1;
    }

    fn frame(&mut self, conn: ConnId, frame: &[u8]) {
        self.open(conn).frames.push(frame.to_vec());
    }

    fn place(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], len: usize) -> Option<&mut [u8]> {
        let place = &mut self.open(conn).place;
        place.resize(len, 0);
        (head[0] % 2 == 1).then_some(place)
    }

    fn placed(&mut self, conn: ConnId, head: &[u8; PLACED_HEAD], _: usize) {
        let heard = self.open(conn);
        heard.frames.push([head, &std::mem::take(&mut heard.place)[..]].concat());
    }

    fn completed(&mut self, op: petasos_na::provider::OpId, _: Result<()>) {
        panic!("{op:?} completed, though datagrams have no one-sided access");
    }
}

pub(super) struct Host {
    pub provider: Reliable<Port>,
    pub heard: Recorder,
}

impl Host {
    /// Closes a connection, and returns what was heard of it.
    pub fn close(&mut self, conn: ConnId) -> Heard {
        self.provider.close(conn);
        self.heard.0.remove(&conn).unwrap_or_default()
    }
}

pub(super) struct Testbed {
    network: Arc<Mutex<Network>>,
    pub hosts: Vec<Host>,
}

impl Testbed {
    /// A host for each MTU. Their connections number packets from `start`.
    pub fn new(mtus: &[usize], start: u32) -> Self {
        let mut testbed = Self { network: Arc::default(), hosts: Vec::new() };
        let hosts = mtus.iter().enumerate().map(|(host, mtu)| testbed.boot(host, *mtu, start));
        testbed.hosts = hosts.collect();
        testbed
    }

    /// A new process for the address `host`.
    pub fn boot(&self, host: usize, mtu: usize, start: u32) -> Host {
        let port = Port { network: self.network.clone(), host, mtu };
        Host { provider: Reliable::starting_at(port, Number(start)), heard: Recorder::default() }
    }

    pub fn network(&self) -> MutexGuard<'_, Network> {
        self.network.lock().unwrap()
    }

    pub fn connect(&mut self, from: usize, to: usize) -> ConnId {
        let now = self.network().now;
        self.hosts[from].provider.connect(&Endpoint::new("testbed", to), now).unwrap()
    }

    /// Flushes, jumps to the next arrival or timer, and polls. Returns whether there was one.
    pub fn step(&mut self) -> bool {
        let now = self.network().now;
        let timer = self.hosts.iter_mut().fold(Time::NEVER, |timer, host| {
            host.provider.flush(now);
            timer.min(host.provider.arm(now))
        });
        let arrival = self.network().flights.keys().next().map_or(Time::NEVER, |(time, _)| *time);
        let next = timer.min(arrival).max(now);
        if next == Time::NEVER {
            return false;
        }
        self.network().now = next;
        for host in &mut self.hosts {
            host.provider.poll(next, &mut host.heard);
        }
        true
    }

    /// Runs until no packet is on its way and no timer is set.
    pub fn settle(&mut self) {
        assert!((0..1_000_000).any(|_| !self.step()), "the network never falls silent");
    }
}

/// The settings of a property test that tries the same cases in each run.
#[cfg(test)]
pub(crate) fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config {
        cases,
        rng_seed,
        failure_persistence: None,
        ..Default::default()
    }
}
