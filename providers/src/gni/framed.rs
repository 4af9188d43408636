//! GET for a carrier that has only frames.
//!
//! Every frame gains a leading tag. The owner answers requests in order, with the bytes or with a
//! refusal, so neither needs an id. A grant reads as if it were padded to whole words with zeros.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::sync::Arc;

use petasos_na::provider::{
    Access, Arena, ConnId, ConnInfo, Direct, Fence, Full, Grant, OpId, Provider, Registration,
    Sink, Span,
};
use petasos_na::{Error, ErrorKind, Result};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, IntoBytes};

use super::layer::{Layer, MAX_OPERATIONS, Operation, closed};
use super::plan::Rules;

/// The rest is a frame of the engine's.
const ENGINE: u8 = 0xa0;
/// The rest is a key, an address and a length.
pub(super) const REQUEST: u8 = 0xa1;
/// The rest is the next bytes of the oldest unanswered request.
pub(super) const DATA: u8 = 0xa2;
/// The oldest unanswered request gets no more.
pub(super) const REFUSAL: u8 = 0xa3;

const WORD: usize = Rules::ARIES.word;
/// The most frames that one connection sends in a poll.
const BATCH: usize = 16;

/// Serves and makes GETs in frames. The carrier's frames must be longer than the least allowed.
#[derive(Default)]
pub(super) struct Framed {
    links: BTreeMap<ConnId, Link>,
    /// The links that have something to send, and room for it.
    ready: BTreeSet<ConnId>,
    next_key: u64,
    failed: Vec<OpId>,
    tagged_head: Vec<u8>,
}

#[derive(Default)]
struct Link {
    /// The most bytes after a tag.
    max_body: usize,
    full: bool,
    grants: HashMap<u64, Span>,
    /// Our requests that have not been sent.
    unsent: VecDeque<Request>,
    /// Our GETs, oldest first, each with the part of its destination that is still to be filled.
    gets: VecDeque<(OpId, Span)>,
    /// What remains of the peer's requests.
    asked: VecDeque<Request>,
}

#[derive(Clone, Copy)]
struct Request {
    key: u64,
    address: u64,
    len: u64,
}

/// Where a lent span starts in its first word, which is also its address in a grant.
fn lead(grant: Span) -> usize {
    grant.as_ptr().addr() % WORD
}

impl Link {
    fn can_send(&self) -> bool {
        !(self.full || self.unsent.is_empty() && self.asked.is_empty())
    }

    /// The next bytes for `request`, if all that remains of it lies in a grant that still stands.
    fn fragment(&self, request: Request) -> Option<&[u8]> {
        let grant = *self.grants.get(&request.key)?;
        let (start, end) = (lead(grant), lead(grant) + grant.len());
        if request.address.checked_add(request.len)? > end.next_multiple_of(WORD) as u64 {
            return None;
        }
        let at = request.address as usize;
        let bytes = if at < start {
            &[0; WORD][at..start]
        } else if at < end {
            // SAFETY: lent memory is valid and frozen until it is recalled or its link is closed.
            unsafe { &grant.as_slice()[at - start..] }
        } else {
            &[0; WORD]
        };
        Some(&bytes[..bytes.len().min(request.len as usize).min(self.max_body)])
    }

    /// Sends one frame, if there is one to send.
    fn send_next(&mut self, below: &mut dyn Provider, conn: ConnId) -> Result<(), Full> {
        if let Some(&Request { key, address, len }) = self.unsent.front() {
            below.send(conn, &[REQUEST], [key, address, len].map(U64::new).as_bytes())?;
            self.unsent.pop_front();
        } else if let Some(&request) = self.asked.front() {
            let done = match self.fragment(request) {
                Some(bytes) => below.send(conn, &[DATA], bytes).map(|()| bytes.len() as u64)?,
                None => below.send(conn, &[REFUSAL], &[]).map(|()| request.len)?,
            };
            if done == request.len {
                self.asked.pop_front();
            } else {
                self.asked[0].address += done;
                self.asked[0].len -= done;
            }
        }
        Ok(())
    }

    /// Takes in a frame, or returns `None` if it breaks the protocol.
    fn receive(&mut self, above: &mut dyn Sink, conn: ConnId, frame: &[u8]) -> Option<()> {
        match frame.split_first()? {
            (&ENGINE, frame) => above.frame(conn, frame),
            (&REQUEST, body) => {
                let [key, address, len] = <[U64; 3]>::read_from_bytes(body).ok()?.map(U64::get);
                if len == 0 || self.asked.len() == MAX_OPERATIONS {
                    return None;
                }
                self.asked.push_back(Request { key, address, len });
            }
            (&DATA, bytes) => {
                let (_, rest) = self.gets.front_mut()?;
                // SAFETY: a GET's destination is ours to write until we complete it.
                petasos_na::copy::fill(unsafe { rest.part(0, bytes.len())?.as_mut_slice() }, bytes);
                *rest = rest.part(bytes.len(), rest.len() - bytes.len())?;
                if rest.is_empty() {
                    above.completed(self.gets.pop_front()?.0, Ok(()));
                }
            }
            (&REFUSAL, []) => {
                let text = "the owner refused the GET; it may have reclaimed the memory";
                above
                    .completed(self.gets.pop_front()?.0, Err(Error::new(ErrorKind::Revoked, text)));
            }
            _ => return None,
        }
        Some(())
    }
}

// SAFETY: each fragment is checked against a grant that still stands and is copied at once, and
// only the destination of an unfinished GET is written.
unsafe impl Layer for Framed {
    fn direct(&self, _: Option<Direct>) -> Option<Direct> {
        let (fence, max_len) = (Fence::Revoke, 1 << 30);
        // The owner serves each GET, so an advance grant would not let it stay away.
        Some(Direct { fence, put: false, threshold: 0, max_len, max_advance: 0, get_alignment: 1 })
    }

    fn work(&mut self, below: &mut dyn Provider, above: &mut dyn Sink) {
        for id in self.failed.drain(..) {
            above.completed(id, Err(closed()));
        }
        self.ready.retain(|&conn| {
            let Some(link) = self.links.get_mut(&conn) else { return false };
            link.full = (0..BATCH).try_for_each(|_| link.send_next(below, conn)).is_err();
            link.can_send()
        });
    }

    fn has_work(&self) -> bool {
        !self.failed.is_empty() || !self.ready.is_empty()
    }

    fn closed(&mut self, conn: ConnId) {
        let gets = self.links.remove(&conn).into_iter().flat_map(|link| link.gets);
        self.failed.extend(gets.map(|(id, _)| id));
    }

    fn send(
        &mut self,
        below: &mut dyn Provider,
        conn: ConnId,
        head: &[u8],
        body: &[u8],
    ) -> Result<(), Full> {
        self.tagged_head.clear();
        self.tagged_head.push(ENGINE);
        self.tagged_head.extend_from_slice(head);
        below.send(conn, &self.tagged_head, body)
    }

    unsafe fn register(
        &mut self,
        _: &mut dyn Provider,
        _: Span,
        _: Access,
    ) -> Result<Registration> {
        Ok(Registration(0))
    }

    unsafe fn lend(
        &mut self,
        _below: &mut dyn Provider,
        conn: ConnId,
        _registration: Registration,
        span: Span,
        _arena: Option<&Arc<Arena>>,
    ) -> Option<Grant> {
        self.next_key += 1;
        self.links.get_mut(&conn)?.grants.insert(self.next_key, span);
        Some(Grant { address: lead(span) as u64, key: self.next_key, extra: 0 })
    }

    fn recall(&mut self, _below: &mut dyn Provider, conn: ConnId, grant: Grant) {
        if let Some(link) = self.links.get_mut(&conn) {
            link.grants.remove(&grant.key);
        }
    }

    unsafe fn start(&mut self, _below: &mut dyn Provider, operation: Operation) {
        let Operation { conn, local, remote: Grant { key, address, .. }, id, .. } = operation;
        let Some(link) = self.links.get_mut(&conn) else { return self.failed.push(id) };
        link.unsent.push_back(Request { key, address, len: local.len() as u64 });
        link.gets.push_back((id, local));
        self.ready.extend(link.can_send().then_some(conn));
    }

    fn up(&mut self, above: &mut dyn Sink, conn: ConnId, info: ConnInfo) {
        let max_body = info.max_frame - 1;
        self.links.insert(conn, Link { max_body, ..Link::default() });
        above.up(conn, ConnInfo { max_frame: max_body, ..info });
    }

    fn writable(&mut self, conn: ConnId) {
        if let Some(link) = self.links.get_mut(&conn) {
            link.full = false;
            self.ready.extend(link.can_send().then_some(conn));
        }
    }

    fn frame(&mut self, above: &mut dyn Sink, conn: ConnId, frame: &[u8]) {
        let Some(link) = self.links.get_mut(&conn) else { return };
        if link.receive(above, conn, frame).is_none() {
            self.closed(conn);
            let text = "the peer sent a malformed frame; do both sides use a gni+ address?";
            above.down(conn, Error::new(ErrorKind::Protocol, text));
        } else if link.can_send() {
            self.ready.insert(conn);
        }
    }

    fn passes_frames(&self) -> bool {
        false
    }
}
