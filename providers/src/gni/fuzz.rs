//! The entry point for a fuzzer.

use petasos_na::provider::{
    Access, ConnId, ConnInfo, Direction, Endpoint, Grant, Landing, OpId, PLACED_HEAD, Provider,
    Sink, Span, Time,
};
use petasos_na::{Error, Result};

use super::framed::DATA;
use crate::sim::{Network, SimFabric};

const CONN: ConnId = ConnId(0);
const GUARD: u8 = 0xee;
const LENT: u8 = 0x11;
/// The lengths of the GETs: within a word, through a bounce buffer, and chained.
const GETS: [usize; 3] = [2, 21, 101];
/// Ids from here up stand for the engine's. The wrapper's own stay far below.
const FIRST_ID: u64 = 1 << 40;

#[derive(Default)]
struct Heard {
    frames: Vec<Vec<u8>>,
    completed: Vec<Option<u64>>,
}

impl Sink for Heard {
    fn up(&mut self, _: ConnId, _: ConnInfo) {}
    fn down(&mut self, _: ConnId, _: Error) {}
    fn writable(&mut self, _: ConnId) {}
    fn frame(&mut self, _: ConnId, frame: &[u8]) {
        self.frames.push(frame.to_vec());
    }
    fn place(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) -> Option<&mut [u8]> {
        None
    }
    fn placed(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) {}
    fn completed(&mut self, op: OpId, _: Result<()>) {
        self.completed.push(op.as_private().and_then(|id| id.checked_sub(FIRST_ID)));
    }
}

type Side = (Box<dyn Provider>, Heard);

fn settle(sides: &mut [Side; 2], now: &mut Time) {
    loop {
        for (provider, heard) in &mut *sides {
            provider.flush(*now);
            provider.poll(*now, heard);
        }
        match sides.iter_mut().fold(Time::NEVER, |next, side| next.min(side.0.arm(*now))) {
            Time::NEVER => return,
            next => *now = next.max(*now),
        }
    }
}

/// Sends raw frames to a `gni+tcp` provider that has lent memory and has GETs in flight. Panics if
/// it shows a byte that it has not lent, writes outside a GET, or does not end each GET once.
///
/// The input is frames, each after a byte with its length.
pub fn fuzz_gni(mut input: &[u8]) {
    let source = [&[GUARD; 5][..], &[LENT; 30], &[GUARD; 5]].concat();
    let mut sinks = GETS.map(|len| vec![GUARD; len + 10]);
    let (network, mut now) = (Network::new(1), Time::ZERO);
    let port = || network.open(network.new_node(), SimFabric::ReadWrite);
    let mut sides =
        [super::over_frames(port(), 2).unwrap(), port()].map(|it| (it, Heard::default()));
    let at = sides[1].0.listen(&Endpoint::new("sim", "")).unwrap();
    sides[0].0.connect(&at, now).unwrap();
    settle(&mut sides, &mut now);
    let (rma, lent) = (sides[0].0.rma().unwrap(), Span::of(&source[5..35]));
    // SAFETY: the memory outlives the providers, and is not touched until they are gone.
    unsafe {
        let registration = rma.register(lent, Access::RemoteRead).unwrap();
        rma.lend(CONN, registration, lent, None).unwrap();
        for (id, (sink, len)) in (FIRST_ID..).zip(sinks.iter_mut().zip(GETS)) {
            let (local, op) = (Span::of_mut(&mut sink[5..5 + len]), OpId::private(id));
            let registration = rma.register(local, Access::LocalWrite).unwrap();
            let remote = Grant { address: 1, key: 1, extra: 0 };
            rma.start(CONN, Direction::Pull, registration, local, Landing::Exposed, remote, op);
        }
    }
    settle(&mut sides, &mut now);
    while let Some(&len) = input.split_off_first()
        && let Some(frame @ [_, ..]) = input.split_off(..usize::from(len))
    {
        let _ = sides[1].0.send(CONN, frame, &[]);
        settle(&mut sides, &mut now);
    }
    sides[0].0.close(CONN);
    settle(&mut sides, &mut now);
    let [mut victim, peer] = sides.map(|(_, heard)| heard);
    victim.completed.retain(Option::is_some);
    victim.completed.sort();
    assert_eq!(victim.completed, [0, 1, 2].map(Some));
    let mut shown = peer.frames.iter().filter_map(|frame| frame.strip_prefix(&[DATA])).flatten();
    assert!(shown.all(|byte| [LENT, 0].contains(byte)));
    for (sink, len) in sinks.iter().zip(GETS) {
        assert_eq!([&sink[..5], &sink[5 + len..]], [[GUARD; 5]; 2]);
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::datagram::testbed::seeded(64))]

    #[test]
    fn raw_frames_reach_only_what_was_lent(
        frames in proptest::collection::vec((0..4, 0..40u64, 1..40u64), 0..12),
    ) {
        use super::framed::{REFUSAL, REQUEST};
        let framed = frames.into_iter().flat_map(|(kind, address, len)| match kind {
            0 | 1 => [&[25, REQUEST], [1, address, len].map(u64::to_le_bytes).as_flattened()].concat(),
            2 => [vec![len as u8 + 1, DATA], vec![7; len as usize]].concat(),
            _ => vec![1, REFUSAL],
        });
        fuzz_gni(&framed.collect::<Vec<_>>());
    }
}
