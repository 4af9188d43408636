//! A session that is driven as a reactor would drive it, on a wire with no one-sided access.

use petasos_bulk::protocol::{Path, Resources};
use petasos_bulk::{
    LinkId, Offers, OperationId, RemoteRead, RemoteReadWrite, Task, receiving_inline,
};
use petasos_na::provider::{ConnId, Full, Label, Rma};
use petasos_na::table::Table;
use petasos_na::{Error, ErrorKind, Payload, Result};
use serde::Serialize;
use serde::de::DeserializeOwned;
use zerocopy::IntoBytes;

use super::{ARGUMENTS_AT, Lead, Session};
use crate::codec::{Encoding, RawBytes};
use crate::dialect::Dialect;
use crate::limits::Limits;
use crate::rpc::{OK, Rpc};
use crate::session::{Context, Event, Inbound, Outbound, Wire};

pub(super) const TASK: Task = Task([1, 1]);
pub(super) const ADD: Rpc<(i32, i32), i32> = Rpc::new("add").service(7);

/// The frames that were sent.
#[derive(Default)]
pub(super) struct Sent(pub Vec<Vec<u8>>);

impl Wire for Sent {
    fn send(&mut self, head: &[u8], body: &[u8]) -> Result<(), Full> {
        Ok(self.0.push([head, body].concat()))
    }

    fn rma(&mut self) -> Option<&mut dyn Rma> {
        None
    }
}

pub(super) struct Request(pub Inbound, Encoding, Payload);

impl Request {
    pub fn arguments<A: DeserializeOwned>(&self) -> Result<A> {
        receiving_inline(TASK, || self.1.decode(&self.2[ARGUMENTS_AT..]))
    }
}

pub(super) struct Rig {
    pub session: Session,
    pub cx: Context,
    pub wire: Sent,
    pub requests: Vec<Request>,
    /// How our calls ended.
    pub results: Vec<Result<Payload, (ErrorKind, bool)>>,
    calls: Table<OperationId, ()>,
}

impl Rig {
    pub fn new(limits: Limits) -> Self {
        // SAFETY: there is no provider.
        #[expect(unsafe_code)]
        let bulk = unsafe { Resources::new(limits.bulk_window, limits.max_quarantine) };
        let (mut session, mut cx) = (Session::new(0), Context::new(limits, bulk));
        let (link, conn) = (Table::<LinkId, ()>::default().insert(()), ConnId(0));
        let (direct, incarnation, lists, mercury) = (None, 0, false, true);
        let path = Path { link, endpoint: 0, conn, direct, incarnation, lists, mercury };
        session.establish(path, 4096, 0);
        let named = ["echo", "sum", "note", "length"].map(Rpc::new);
        for rpc in named.into_iter().chain([ADD, ADD.dialect(Dialect::MercuryId(77))]) {
            cx.names.add(rpc.header(), &rpc.aliases());
        }
        let (wire, requests, results, calls) = Default::default();
        Self { session, cx, wire, requests, results, calls }
    }

    pub fn receive(&mut self, kind: u32, tag: u32, message: &[u8]) {
        self.session
            .handle_frame(&[Label::new(kind, tag).as_bytes(), message].concat(), &mut self.cx);
        self.turn();
    }

    pub fn turn(&mut self) {
        let _ = self.session.send(&mut self.wire, &mut self.cx);
        while let Some(event) = self.cx.events.pop_front() {
            match event {
                Event::Arrived(_, call) => self.requests.push(Request(call.0, call.1, call.2)),
                Event::Replied(_, reply) => self.results.push(Ok(reply)),
                Event::Failed(_, error, ran) => self.results.push(Err((error.kind(), ran))),
                _ => {}
            }
        }
    }

    pub fn answer(&mut self, Request(call, encoding, _): Request, reply: Result<impl Serialize>) {
        let (mut bytes, id) = (Payload::from_slice(&[OK]), (call.slot, call.serial));
        self.cx.buffered -= u64::from(call.charge);
        match reply.and_then(|reply| encoding.encode(&reply, &mut bytes)) {
            Ok(()) => _ = self.session.reply(id, &mut bytes, &mut self.wire, &mut self.cx),
            Err(error) => self.session.fail(id, &error),
        }
        self.turn();
    }

    pub fn call<A: Serialize, R>(&mut self, rpc: Rpc<A, R>, args: &A) {
        let (id, mut bytes) = (self.calls.insert(()), Lead::of(rpc.alias()));
        let _ = rpc.alias().encoding.encode(args, &mut bytes);
        let call = Outbound { id, deadline: None, one_way: false, enveloped: false, depth: 0 };
        self.session.call(call, bytes, Offers::default());
        self.turn();
    }

    /// The tag of the last frame that was sent.
    pub fn last_tag(&self) -> u32 {
        self.wire.0.last().map_or(0, |frame| u32::from_le_bytes(frame.as_chunks().0[1]))
    }
}

/// Plays `input` as a peer's messages, each after a byte that says what to do and one for its length.
#[doc(hidden)]
pub fn fuzz_mercury(mut input: &[u8]) {
    let limits = Limits { max_calls_per_peer: 2, max_message_size: 1 << 16, ..Limits::default() };
    let mut rig = Rig::new(limits);
    while let [action, len, rest @ ..] = input {
        let message;
        (message, input) = rest.split_at(rest.len().min(2 * usize::from(*len)));
        match action % 8 {
            0 => rig.receive(Label::UNEXPECTED, (action / 8).into(), message),
            // The first bytes of a request are too many to be found by chance.
            1 | 2 => {
                let rpc = [ADD, Rpc::new("sum").dialect(Dialect::Mercury)][usize::from(action % 2)];
                let message = [&[0xd7, 5][..], &rpc.alias().id.to_be_bytes(), message].concat();
                rig.receive(Label::UNEXPECTED, (action / 8).into(), &message);
            }
            3 => rig.receive(Label::EXPECTED, rig.last_tag(), message),
            4 => rig.call(ADD, &(1, 2)),
            5 => _ = rig.session.tick(false, &mut rig.cx),
            _ => {
                let Some(request) = rig.requests.pop() else { continue };
                let _ = request
                    .arguments::<(u64, RemoteReadWrite, RawBytes)>()
                    .map(|it| it.1.slice(1..));
                let _ = request.arguments::<(Vec<Option<RemoteRead>>, Vec<Vec<()>>)>();
                let reply = request.arguments::<(Option<String>, Vec<u16>)>();
                rig.answer(request, reply);
            }
        }
    }
    rig.session.close(&Error::other("the input has ended"), &mut rig.cx);
    rig.turn();
    std::mem::take(&mut rig.requests).into_iter().for_each(|it| rig.answer(it, Ok(())));
    assert_eq!(rig.cx.buffered, 0, "bytes stay charged to a link that has ended");
}
