//! Seeded runs of one server with many clients, of which some are stopped, slow or greedy.
//!
//! `PETASOS_SEEDS` picks other seeds, as for the mixed runs.

use std::collections::VecDeque;
use std::time::Duration;

use petasos::{CallError, ExposedRead, Pending, Sim, SimFabric};
use proptest::prelude::Rng;
use proptest::test_runner::TestRng;

use crate::seeded::{for_each_seed, random};
use crate::service::*;

const CLIENTS: usize = 12;
const LEN: usize = 8 * CHUNK;
/// How long a call holds a place or a buffer, and how long a slow client's does.
const WORK: Duration = Duration::from_millis(20);
const SLOW_WORK: Duration = Duration::from_millis(80);
/// Clients stop during the first part of a run, and shares are counted in the second.
const UNSETTLED: Duration = Duration::from_secs(2);
const COUNTED: Duration = Duration::from_secs(2);
/// Time to notice each stopped client, and for a turn of everyone else. Without isolation a call
/// waits behind a greedy client's queue for longer, and behind a stopped client for an hour.
const LONGEST_CALL: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq)]
enum Manner {
    /// Has a few calls in flight, so that one is mostly waiting.
    Healthy,
    Greedy,
    /// Is greedy, and answers callbacks late.
    Slow,
    /// Is greedy until this time, and then silent.
    StopsAt(Duration),
}

enum Flight {
    Wait(Pending<(), CallError>),
    Read(Pending<usize, CallError>),
}

struct Member {
    manner: Manner,
    client: Client,
    data: ExposedRead<Vec<u8>>,
    /// Each with when it began.
    flights: VecDeque<(Duration, Flight)>,
    counted: usize,
}

impl Member {
    /// Takes the results that are there, and starts as many new calls.
    fn step(&mut self, now: Duration, random: &mut TestRng) {
        while let Some((began, flight)) = self.flights.pop_front() {
            let late = self.manner == Manner::Healthy && now - began > LONGEST_CALL;
            assert!(!late, "a healthy client's call has waited since {began:?}");
            match flight {
                Flight::Wait(call) if call.is_finished() => call.wait().unwrap(),
                Flight::Read(call) if call.is_finished() => assert_eq!(call.wait(), Ok(LEN)),
                flight => {
                    self.flights.push_front((began, flight));
                    break;
                }
            }
            self.counted += usize::from(now > UNSETTLED);
        }
        let (peer, work) =
            (&self.client.peer, if self.manner == Manner::Slow { SLOW_WORK } else { WORK });
        while self.flights.len() < if self.manner == Manner::Healthy { 4 } else { 100 } {
            let flight = match random.next_u32() % 4 {
                0 => Flight::Read(peer.call(READ, &self.data.handle()).start()),
                1 => Flight::Wait(peer.call(NAP, &WORK).start()),
                _ => Flight::Wait(peer.call(HOLD, &work).start()),
            };
            self.flights.push_back((now, flight));
        }
    }
}

fn run(seed: u64) {
    let fabric = [SimFabric::ReadWrite, SimFabric::Messages][(seed % 2) as usize];
    let (sim, mut random) = (Sim::with_fabric(seed, fabric), random(seed));
    let max_calls = [4, 16, 1024][(seed % 3) as usize];
    let server = Host::start(&sim, |config| config.limits.max_calls = max_calls);
    let mut member = |index| {
        let manner = match if index < 4 { index } else { random.next_u32() as usize % 4 } {
            0 => Manner::Healthy,
            1 => Manner::Greedy,
            2 => Manner::Slow,
            _ => Manner::StopsAt(MILLISECOND * (random.next_u32() % 1000)),
        };
        let client = server.client(&sim);
        let data = client.host.engine.expose_read(vec![0; LEN]).unwrap();
        Member { manner, client, data, flights: VecDeque::new(), counted: 0 }
    };
    let mut members: Vec<_> = (0..CLIENTS).map(&mut member).collect();

    while sim.elapsed() < UNSETTLED + COUNTED {
        for member in &mut members {
            match member.manner {
                Manner::StopsAt(time) if time < sim.elapsed() => {
                    sim.partition(&member.client.host.engine, &server.engine).unwrap()
                }
                _ => member.step(sim.elapsed(), &mut random),
            }
        }
        server.engine.sleep(WORK / 2).wait().unwrap();
    }

    let shares: Vec<_> = members.iter().map(|it| (it.manner, it.counted)).collect();
    let live = || shares.iter().filter(|(manner, _)| !matches!(manner, Manner::StopsAt(_)));
    let even = live().map(|(_, count)| count).sum::<usize>() / live().count();
    let cheated = |&(manner, count): &(_, usize)| manner == Manner::Healthy && 2 * count <= even;
    assert!(!shares.iter().any(cheated), "{shares:?}");

    sim.heal();
    members.iter_mut().for_each(|member| member.flights.clear());
    server.assert_idle();
}

#[test]
fn healthy_clients_keep_their_share_among_stopped_slow_and_greedy_ones() {
    for_each_seed(0..6, run);
}
