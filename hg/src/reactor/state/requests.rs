//! The requests that a round starts, on their way to their handlers and back.

use std::sync::Arc;
use std::time::Duration;

use petasos_na::provider::Time;
use petasos_na::{Error, Payload};

use super::served::{Job, Served, Verdict};
use crate::session::PeerInfo;

pub(crate) struct Request {
    pub served: Served,
    pub arrived: Time,
    /// What the peer sent; and then the reply, if there is one at once.
    pub payload: Payload,
    pub fate: Fate,
    /// Only a request that is to be dispatched needs one.
    pub sender: Option<Arc<PeerInfo>>,
    pub detour: Option<Box<Detour>>,
}

/// What the dispatch made of a request.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Nothing. It is dispatched again later.
    Unserved,
    Succeeded,
    /// Its reply is its handler's own error.
    Erred,
    /// It has a [`Detour`], or else something has taken on its [`Served`].
    Diverted,
}

pub(crate) enum Detour {
    /// It has no reply, for this reason.
    Failure(Error),
    /// It needs a worker, for about this long.
    Job(Job, Duration),
}

impl Request {
    /// Takes it over for another core to dispatch.
    pub fn lend(&mut self) -> Self {
        let mut lent = Self::new(self.served, std::mem::take(&mut self.payload));
        (lent.arrived, lent.sender, self.fate) =
            (self.arrived, self.sender.clone(), Fate::Diverted);
        lent
    }

    pub fn new(served: Served, payload: Payload) -> Self {
        Self {
            served,
            arrived: Time::ZERO,
            payload,
            fate: Fate::Unserved,
            sender: None,
            detour: None,
        }
    }

    /// Has it answered with the reply in its payload, or with why there is none.
    #[inline]
    pub fn answer(&mut self, verdict: Verdict) {
        match verdict {
            Ok(succeeded) => self.fate = if succeeded { Fate::Succeeded } else { Fate::Erred },
            Err(error) => self.fail(error),
        }
    }

    #[cold]
    pub fn fail(&mut self, error: Error) {
        self.divert(Detour::Failure(error));
    }

    pub fn divert(&mut self, detour: Detour) {
        (self.fate, self.detour) = (Fate::Diverted, Some(Box::new(detour)));
    }

    #[inline]
    pub fn is_from(&self, sender: &Arc<PeerInfo>) -> bool {
        self.sender.as_ref().is_some_and(|it| Arc::ptr_eq(it, sender))
    }
}

/// Its entries are used again where they lie, each with its sender, who mostly sends the next too.
#[derive(Default)]
pub(crate) struct Requests {
    /// Those beyond `len` have neither bytes nor a detour.
    entries: Vec<Request>,
    len: usize,
}

impl Requests {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn as_mut_slice(&mut self) -> &mut [Request] {
        &mut self.entries[..self.len]
    }

    /// Adds a request that has no bytes yet.
    #[inline]
    pub(super) fn push(
        &mut self,
        served: Served,
        arrived: Time,
        sender: &Arc<PeerInfo>,
    ) -> &mut Request {
        self.len += 1;
        let reusable =
            self.entries.get(self.len - 1).is_some_and(|request| request.is_from(sender));
        let request =
            if reusable { &mut self.entries[self.len - 1] } else { self.prepare_last(sender) };
        (request.served, request.arrived, request.fate) = (served, arrived, Fate::Unserved);
        request
    }

    #[inline(never)]
    fn prepare_last(&mut self, sender: &Arc<PeerInfo>) -> &mut Request {
        if self.len > self.entries.len() {
            self.entries.push(Request::new(Served::NONE, Payload::default()));
        }
        let request = &mut self.entries[self.len - 1];
        request.sender = Some(sender.clone());
        request
    }

    /// Removes the last request, and returns it with its bytes.
    pub(super) fn pop(&mut self) -> Option<(Served, Payload)> {
        self.len = self.len.checked_sub(1)?;
        let request = &mut self.entries[self.len];
        request.detour = None;
        Some((request.served, std::mem::take(&mut request.payload)))
    }

    /// Empties it, once its requests have been answered or passed on. It keeps `room` entries.
    #[inline]
    pub(super) fn clear(&mut self, room: usize) {
        if std::mem::take(&mut self.len) > room {
            self.entries.truncate(room);
            self.entries.shrink_to_fit();
        }
    }
}
