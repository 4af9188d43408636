//! The providers by themselves, driven as an engine would drive them.
//!
//! Those on verbs run where Soft-RoCE is, which `scripts/test-fabrics` arranges.

mod software;
mod verbs;

use std::process::Command;
use std::time::Duration;

use petasos_na::provider::*;

use super::*;
use crate::testing::*;

const WINDOW: u64 = 2 << 20;

/// Runs the calling test again in a process of its own, with `variables`. True only there.
pub(super) fn alone(variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "PETASOS_TEST_ALONE";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--include-ignored", "--exact", std::thread::current().name().unwrap()]);
    let output = child.env(MARK, "1").envs(variables.iter().copied()).output().unwrap();
    let [said, complained] =
        [&output.stdout, &output.stderr].map(|text| String::from_utf8_lossy(text));
    assert!(output.status.success() && said.contains("1 passed"), "{said}{complained}");
    false
}

impl Side {
    fn open(at: &Endpoint, role: Role) -> Result<(Self, Endpoint)> {
        let route = resolve(at, role, &FabricConfig::default())?.remove(0);
        let provider =
            open(&route, (&FabricConfig::default(), &Default::default()), false, WINDOW)?;
        Ok((Self::new(provider), route.endpoint))
    }

    pub fn server(at: &str) -> (Self, Endpoint) {
        let (mut side, at) = Self::open(&endpoint(at), Role::Listen).unwrap();
        let address = side.provider.listen(&at).unwrap();
        (side, address)
    }

    fn client(to: &Endpoint) -> Self {
        let (mut side, to) = Self::open(to, Role::Connect).unwrap();
        side.provider.connect(&to, Time::now()).unwrap();
        side
    }
}

fn endpoint(text: &str) -> Endpoint {
    endpoints(&text.parse().unwrap())[0].clone()
}

/// A client and a server.
fn connected(at: &str) -> ([Side; 2], Endpoint) {
    let (server, address) = Side::server(at);
    let mut sides = [Side::client(&address), server];
    run(&mut sides, all_up);
    (sides, address)
}

fn transfer(
    sides: &mut [Side],
    direction: Direction,
    memory: &mut [u8],
    grant: Grant,
) -> Result<()> {
    let op = sides[0].start(direction, memory, grant);
    run(sides, |sides| sides[0].log.completed.contains_key(&op));
    sides[0].log.completed[&op].clone()
}

/// Sends frames of many sizes from the first side to the second, and closes at once after the last.
fn stream_and_close(sides: &mut [Side]) {
    let most = sides[0].log.ups.last().unwrap().1;
    let lens = (0..150).map(|n| 1 + n * n * n * 31 % most).chain([most; 12]).chain(1..200);
    let frames: Vec<Vec<u8>> = lens.map(|len| vec![len as u8; len]).collect();
    let mut unsent = frames.iter().peekable();
    run(sides, |sides| {
        while unsent.next_if(|frame| sides[0].send(frame).is_ok()).is_some() {}
        unsent.peek().is_none() && sides[0].provider.is_drained(sides[0].conn())
    });
    sides[0].provider.close(sides[0].conn());
    run(sides, |sides| !sides[1].log.downs.is_empty());
    assert!(sides[1].log.frames == frames);
    assert_eq!(sides[1].log.downs[0].1.kind(), ErrorKind::Disconnected);
}

/// The same over connected endpoints that each have their own receive queue.
fn stream_without_a_shared_queue(at: &str) {
    let route = resolve(&endpoint(at), Role::Listen, &FabricConfig::default()).unwrap().remove(0);
    let mut sides = [(); 2].map(|()| {
        let site = Site::of(&route).unwrap();
        let info = site.offer(&FabricConfig::default()).unwrap();
        let provider = connected::start(port::Port::open(site.scheme, info).unwrap()).unwrap();
        Side::new(Box::new(provider))
    });
    let address = sides[1].provider.listen(&route.endpoint).unwrap();
    sides[0].provider.connect(&address, Time::now()).unwrap();
    run(&mut sides, all_up);
    stream_and_close(&mut sides);
}

/// More peers stall than there are shared buffers for, and a newcomer still gets its frames.
fn stalled_peers_starve_no_one(at: &str) {
    let (server, address) = Side::server(at);
    let mut sides = vec![server, Side::client(&address)];
    (1..12).for_each(|_| _ = sides[1].provider.connect(&address, Time::now()).unwrap());
    run(&mut sides, |sides| sides.iter().all(|side| side.log.ups.len() == 12));
    let _stalled = sides.pop();
    for (conn, most) in sides[0].log.ups.clone() {
        let frame = vec![0; most];
        // Until the network's own buffers are full, completions make room again.
        while sides[0].provider.send(conn, &frame, &[]).is_ok() {
            let Side { provider, log, .. } = &mut sides[0];
            provider.poll(Time::now(), log);
            assert!(log.downs.is_empty(), "{:?}", log.downs);
        }
    }
    sides.push(Side::client(&address));
    run(&mut sides, |sides| all_up(sides) && sides[0].log.ups.len() == 13);
    stream_and_close(&mut sides);
}
