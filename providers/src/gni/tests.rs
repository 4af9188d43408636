//! The layers on a simulated network, with the test in the place of the engine.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use petasos_na::provider::{
    Access, ConnId, ConnInfo, Direction, Endpoint, Grant, Landing, Mapping, OpId, PLACED_HEAD,
    Sink, Span, Time,
};
use petasos_na::{Error, ErrorKind};

use super::framed::{DATA, REFUSAL, REQUEST};
use super::*;
use crate::sim::{Network, SimFabric, SimFaults};

type Boxed = Box<dyn Provider>;
type Completions = Vec<(OpId, Result<()>)>;

const CONN: ConnId = ConnId(0);
const GUARD: u8 = 0xee;
/// Ids from here up stand for the engine's. The wrapper's own stay far below.
const FIRST_ID: u64 = 1 << 40;

#[derive(Default)]
struct Heard {
    completions: Completions,
    strays: usize,
    down: Option<Error>,
}

impl Sink for Heard {
    fn up(&mut self, _: ConnId, _: ConnInfo) {}
    fn down(&mut self, _: ConnId, error: Error) {
        self.down = Some(error);
    }
    fn writable(&mut self, _: ConnId) {}
    fn frame(&mut self, _: ConnId, _: &[u8]) {}
    fn place(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) -> Option<&mut [u8]> {
        None
    }
    fn placed(&mut self, _: ConnId, _: &[u8; PLACED_HEAD], _: usize) {}
    fn completed(&mut self, op: OpId, result: Result<()>) {
        match op.as_private() {
            Some(FIRST_ID..) => self.completions.push((op, result)),
            _ => self.strays += 1,
        }
    }
}

/// A borrower connected to an owner. The memory is declared last, so that it outlives both.
struct Pair {
    network: Network,
    borrower: Boxed,
    owner: Boxed,
    heard: Heard,
    now: Time,
    source: Vec<u8>,
    /// Each GET's destination with its guard bytes, and what it should come to hold.
    gets: Vec<(Vec<u8>, Vec<u8>)>,
}

impl Pair {
    fn new(borrower: impl FnOnce(Boxed) -> Boxed, owner: impl FnOnce(Boxed) -> Boxed) -> Self {
        let network = Network::new(1);
        let port = || network.open(network.new_node(), SimFabric::ReadWrite);
        let (mut borrower, mut owner) = (borrower(port()), owner(port()));
        let at = owner.listen(&Endpoint::new("sim", "")).unwrap();
        borrower.connect(&at, Time::ZERO).unwrap();
        let source = (0..9000).map(|index| (index % 199 + 1) as u8).collect();
        let (heard, now, gets) = (Heard::default(), Time::ZERO, Vec::new());
        let mut pair = Self { network, borrower, owner, heard, now, source, gets };
        pair.settle();
        pair
    }

    fn of(wrap: fn(Boxed) -> Boxed) -> Self {
        Self::new(wrap, wrap)
    }

    fn settle(&mut self) {
        loop {
            let mut next = Time::NEVER;
            for provider in [&mut self.borrower, &mut self.owner] {
                provider.flush(self.now);
                provider.poll(self.now, &mut self.heard);
            }
            for provider in [&mut self.borrower, &mut self.owner] {
                next = next.min(provider.arm(self.now));
            }
            if next == Time::NEVER {
                return assert_eq!(self.network.audit().violation, None);
            }
            self.now = self.now.max(next);
        }
    }

    fn lend(&mut self, span: Span, access: Access) -> Grant {
        let rma = self.owner.rma().unwrap();
        // SAFETY: every test's memory outlives its providers.
        let registration = unsafe { rma.register(span, access) }.unwrap();
        // SAFETY: as above.
        unsafe { rma.lend(CONN, registration, span, None) }.unwrap()
    }

    fn lend_source(&mut self, offset: usize, len: usize) -> Grant {
        self.lend(Span::of(&self.source).part(offset, len).unwrap(), Access::RemoteRead)
    }

    fn start(&mut self, direction: Direction, remote: Grant, mut local: Vec<u8>, expected: &[u8]) {
        let span = Span::of_mut(&mut local).part(5, expected.len()).unwrap();
        let id = OpId::private(FIRST_ID + self.gets.len() as u64);
        self.gets.push((local, [&[GUARD; 5], expected, &[GUARD; 5]].concat()));
        let rma = self.borrower.rma().unwrap();
        // SAFETY: `gets` keeps the buffer, which nothing reads until the operation has ended.
        unsafe {
            let registration = rma.register(span, Access::LocalWrite).unwrap();
            rma.start(CONN, direction, registration, span, Landing::Exposed, remote, id);
        }
    }

    fn get_from(&mut self, remote: Grant, expected: &[u8]) {
        self.start(Direction::Pull, remote, vec![GUARD; expected.len() + 10], expected);
    }

    fn get(&mut self, offset: usize, len: usize) {
        let (remote, expected) =
            (self.lend_source(offset, len), self.source[offset..][..len].to_vec());
        self.get_from(remote, &expected);
    }

    /// Settles, and returns each GET's outcome. Each must have one, and be exact if it succeeded.
    fn outcomes(&mut self) -> Vec<Result<(), ErrorKind>> {
        self.settle();
        self.heard.completions.sort_by_key(|&(id, _)| id);
        assert_eq!(self.heard.completions.len(), self.gets.len());
        let ended = self.heard.completions.drain(..).zip(self.gets.drain(..));
        let check = |(number, ((id, result), (got, expected))): (u64, ((OpId, Result<()>), _))| {
            assert_eq!(id, OpId::private(number));
            assert!(result.is_err() || <Vec<u8> as PartialEq>::eq(&got, &expected), "wrong bytes");
            result.map_err(|error| error.kind())
        };
        (FIRST_ID..).zip(ended).map(check).collect()
    }
}

fn on_gets(carrier: Boxed) -> Boxed {
    // SAFETY: the tests lend parts of buffers that are made of whole words and are not written.
    unsafe { over_gets(carrier, 1) }.unwrap()
}

fn on_frames(carrier: Boxed) -> Boxed {
    over_frames(carrier, 1).unwrap()
}

fn framed(carrier: Boxed) -> Boxed {
    Framed::default().over(carrier)
}

/// Keeps the carrier's completions, and reports those that the test hands back.
#[derive(Clone, Default)]
struct Gate {
    kept: Arc<Mutex<Completions>>,
    handed_back: Arc<Mutex<Completions>>,
}

// SAFETY: operations only end later than they would have.
unsafe impl Layer for Gate {
    fn work(&mut self, _: &mut dyn Provider, above: &mut dyn Sink) {
        self.handed_back.lock().unwrap().drain(..).for_each(|(id, end)| above.completed(id, end));
    }

    fn has_work(&self) -> bool {
        !self.handed_back.lock().unwrap().is_empty()
    }

    fn completed(&mut self, _: &mut dyn Sink, op: OpId, result: Result<()>) {
        self.kept.lock().unwrap().push((op, result));
    }
}

impl Gate {
    fn pair() -> (Self, Pair) {
        let gate = Self::default();
        (gate.clone(), Pair::new(|carrier| on_gets(gate.over(carrier)), on_gets))
    }

    /// The fragments that have ended since the last call, in the order of their posting.
    fn fragments(&self, pair: &mut Pair) -> Vec<OpId> {
        pair.settle();
        let mut fragments: Vec<_> = self.kept.lock().unwrap().drain(..).map(|(id, _)| id).collect();
        fragments.sort();
        fragments
    }

    fn end(&self, pair: &mut Pair, fragment: OpId, result: Result<(), ErrorKind>) {
        let result = result.map_err(|kind| Error::new(kind, "injected"));
        self.handed_back.lock().unwrap().push((fragment, result));
        pair.settle();
    }
}

#[test]
fn every_offset_and_length_is_exact_between_its_guard_bytes() {
    for wrap in [on_gets, on_frames] {
        let mut pair = Pair::of(wrap);
        for len in (1..=130).chain(8188..=8196) {
            (0..8).for_each(|offset| pair.get(offset, len));
            assert_eq!(pair.outcomes(), [Ok(()); 8]);
        }
    }
}

#[test]
fn carrier_refuses_a_misaligned_get_without_the_wrapper() {
    let mut pair = Pair::of(|carrier| Strict::new(4).over(framed(carrier)));
    for (offset, len) in [(4, 8), (1, 8), (4, 7)] {
        pair.get(offset, len);
    }
    assert_eq!(pair.outcomes(), [Ok(()), Err(ErrorKind::Fabric), Err(ErrorKind::Fabric)]);
}

#[test]
fn fragments_that_fail_are_cancelled_or_repeat_in_any_order_give_one_completion() {
    let fates = [Ok(()), Err(ErrorKind::Fabric), Err(ErrorKind::Cancelled)];
    // With one bounce buffer, a leak would stall the next round.
    let (gate, mut pair) = Gate::pair();
    // Every sequence of four completions in which each fragment has one, and so one of them has two.
    let digits = |number: usize, count| (0..count).map(move |place| number / 3usize.pow(place) % 3);
    let orders = (0..81).map(|number| digits(number, 4).collect::<Vec<_>>());
    for order in orders.filter(|order| (0..3).all(|fragment| order.contains(&fragment))) {
        for fate in (0..27).map(|n| digits(n, 3).map(|digit| fates[digit]).collect::<Vec<_>>()) {
            pair.get(1, 101);
            let fragments = gate.fragments(&mut pair);
            assert_eq!(fragments.len(), 3);
            for (step, &fragment) in order.iter().enumerate() {
                gate.end(&mut pair, fragments[fragment], fate[fragment]);
                let all_ended = (0..3).all(|fragment| order[..=step].contains(&fragment));
                assert_eq!(pair.heard.completions.len(), usize::from(all_ended));
            }
            let expected = order.iter().try_for_each(|&fragment| fate[fragment]);
            let (got, _) = &pair.gets[0];
            assert_eq!([got[5], got[105]] == [GUARD; 2], expected.is_err(), "ends were copied");
            assert_eq!(pair.outcomes(), [expected]);
            assert_eq!(std::mem::take(&mut pair.heard.strays), 1);
        }
    }
}

#[test]
fn bounce_buffer_is_kept_after_an_error_until_every_fragment_has_ended() {
    let (gate, mut pair) = Gate::pair();
    pair.get(1, 101);
    pair.get(2, 3);
    let first = gate.fragments(&mut pair);
    gate.end(&mut pair, first[0], Err(ErrorKind::Fabric));
    gate.end(&mut pair, first[1], Ok(()));
    assert_eq!(gate.fragments(&mut pair), []);
    gate.end(&mut pair, first[2], Ok(()));
    let second = gate.fragments(&mut pair);
    // A late repeat must not be taken for a fragment of the buffer's next user.
    gate.end(&mut pair, first[0], Err(ErrorKind::Fabric));
    gate.end(&mut pair, second[0], Ok(()));
    assert_eq!(pair.outcomes(), [Err(ErrorKind::Fabric), Ok(())]);
}

#[test]
fn aligned_get_does_not_wait_for_a_bounce_buffer() {
    let (gate, mut pair) = Gate::pair();
    for (offset, len) in [(1, 1), (1, 1), (4, 4)] {
        pair.get(offset, len);
    }
    assert_eq!(gate.fragments(&mut pair).len(), 2);
}

#[test]
fn closing_ends_gets_in_flight_and_those_that_wait() {
    for wrap in [on_gets, on_frames] {
        let mut pair = Pair::of(wrap);
        (0..3).for_each(|_| pair.get(1, 101));
        pair.borrower.close(CONN);
        assert_eq!(pair.outcomes(), [Err(ErrorKind::Disconnected); 3]);
    }
}

#[test]
fn full_connection_stays_within_its_carriers_limit_under_faults() {
    // SAFETY: as in `on_gets`.
    let mut pair = Pair::of(|carrier| unsafe { over_gets(carrier, 128) }.unwrap());
    pair.network.set_faults(SimFaults {
        error_completions: 0.1,
        late_completions: 0.3,
        repeated_completions: 0.3,
        lateness: Duration::from_millis(1),
        ..SimFaults::default()
    });
    (0..128).for_each(|index| pair.get(1, 101 + 4 * index));
    let outcomes = pair.outcomes();
    assert!(outcomes.contains(&Ok(())) && outcomes.contains(&Err(ErrorKind::Fabric)));
}

#[test]
fn region_at_a_page_boundary_is_not_widened_past_it() {
    let page = Mapping::create("test", 4096).unwrap().0;
    let mut pair = Pair::of(on_gets);
    for (offset, len) in [(0, 1), (0, 4095), (1, 4095), (4095, 1)] {
        let remote = pair.lend(page.span().part(offset, len).unwrap(), Access::RemoteRead);
        pair.get_from(remote, &vec![0; len]);
        assert_eq!(pair.outcomes(), [Ok(())]);
        // One byte further is outside the page, and outside the grant.
        let beyond = Grant { address: remote.address + (4096 - offset) as u64, ..remote };
        pair.get_from(beyond, &[0]);
        assert_eq!(pair.outcomes(), [Err(ErrorKind::Revoked)]);
    }
}

#[test]
fn put_is_neither_split_nor_widened() {
    let mut target = [0u32; 2];
    let mut pair = Pair::of(on_gets);
    let span = Span::of_mut(zerocopy::IntoBytes::as_mut_bytes(&mut target));
    let remote = pair.lend(span.part(1, 2).unwrap(), Access::RemoteWrite);
    for len in [2, 3] {
        pair.start(Direction::Push, remote, vec![GUARD; len + 10], &vec![GUARD; len]);
    }
    assert_eq!(pair.outcomes(), [Ok(()), Err(ErrorKind::Revoked)]);
    assert_eq!(target[0].to_ne_bytes(), [0, GUARD, GUARD, 0]);
}

#[test]
fn recalled_grant_cannot_be_read() {
    for wrap in [on_gets, on_frames] {
        let mut pair = Pair::of(wrap);
        let remote = pair.lend_source(1, 101);
        pair.get_from(remote, &[0; 101]);
        pair.owner.rma().unwrap().recall(CONN, remote);
        assert_eq!(pair.outcomes(), [Err(ErrorKind::Revoked)]);
    }
}

#[test]
fn frames_carry_zeros_for_the_padding_and_nothing_beyond_it() {
    let mut pair = Pair::of(framed);
    let remote = pair.lend_source(1, 2);
    pair.get_from(Grant { address: 0, ..remote }, &[0, 2, 3, 0]);
    pair.get_from(Grant { address: 0, ..remote }, &[0; 5]);
    pair.get_from(Grant { address: u64::MAX, ..remote }, &[0; 2]);
    pair.get_from(Grant { key: remote.key + 1, ..remote }, &[0]);
    let refused = Err(ErrorKind::Revoked);
    assert_eq!(pair.outcomes(), [Ok(()), refused, refused, refused]);
}

#[test]
fn grant_at_the_end_of_the_address_space_is_an_error() {
    let mut pair = Pair::of(on_gets);
    pair.get_from(Grant { address: u64::MAX - 1, ..Grant::default() }, &[0; 8]);
    assert_eq!(pair.outcomes(), [Err(ErrorKind::Protocol)]);
}

#[test]
fn malformed_frames_end_the_connection_and_its_gets() {
    let frames: [(u8, &[u8], usize); 6] = [
        (0, &[], 1),
        (DATA, &[1; 5], 1),
        (REFUSAL, &[1], 1),
        (REQUEST, &[1; 23], 1),
        (REQUEST, &[0; 24], 1),
        // More requests than a peer may have, from one that reads no answers.
        (REQUEST, &[1; 24], 2000),
    ];
    for (tag, body, count) in frames {
        let mut pair = Pair::new(framed, |carrier| carrier);
        pair.get_from(Grant::default(), &[GUARD; 4]);
        (0..count).for_each(|_| pair.owner.send(CONN, &[tag], body).unwrap());
        pair.network.set_faults(SimFaults { delay: Duration::ZERO, ..SimFaults::default() });
        pair.settle();
        assert_eq!(pair.gets[0].0, pair.gets[0].1);
        assert_eq!(pair.outcomes(), [Err(ErrorKind::Disconnected)]);
        assert_eq!(pair.heard.down.unwrap().kind(), ErrorKind::Protocol);
    }
}

#[test]
fn empty_bounce_pool_is_refused() {
    let network = Network::new(1);
    let error =
        over_frames(network.open(network.new_node(), SimFabric::Messages), 0).err().unwrap();
    assert_eq!(error.kind(), ErrorKind::InvalidInput);
}
