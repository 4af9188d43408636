//! The calls that outlast their dispatch, listed so that a status can show the oldest.

use std::sync::{Arc, Mutex};

use petasos_na::fork::Birthplace;
use petasos_na::provider::Time;
use petasos_na::table::{Table, id};

use crate::mutex::lock;
use crate::reactor::state::Request;
use crate::session::PeerInfo;
use crate::status::{CallStatus, MAX_LISTED};

id!(CallId);

struct Call {
    rpc: &'static str,
    peer: Arc<PeerInfo>,
    arrived: Time,
    deadline: Time,
}

/// Those of one core. It has its cache lines to itself.
#[repr(align(128))]
pub(super) struct Underway {
    calls: Mutex<Table<CallId, Call>>,
    birthplace: Birthplace,
}

/// Keeps a call on the list.
pub(super) struct Listed(Arc<Underway>, CallId);

impl Underway {
    pub fn new() -> Arc<Self> {
        Arc::new(Self { calls: Mutex::default(), birthplace: Birthplace::here() })
    }

    pub fn list(
        self: &Arc<Self>,
        rpc: &'static str,
        peer: &Arc<PeerInfo>,
        request: &Request,
    ) -> Listed {
        let (peer, arrived, deadline) =
            (peer.clone(), request.arrived, request.served.call.deadline);
        Listed(self.clone(), lock(&self.calls).insert(Call { rpc, peer, arrived, deadline }))
    }

    pub fn oldest(&self, now: Time) -> Vec<CallStatus> {
        let calls = lock(&self.calls);
        let mut calls: Vec<_> = calls.iter().map(|(_, call)| call).collect();
        calls.sort_by_key(|call| call.arrived);
        let listed = calls.into_iter().take(MAX_LISTED).map(|call| CallStatus {
            rpc: call.rpc.into(),
            remote: call.peer.to_string(),
            age_seconds: (now - call.arrived).as_secs_f64(),
            remaining_seconds: (call.deadline - now).as_secs_f64(),
        });
        listed.collect()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        // In a forked child the lock may be held for good.
        if self.0.birthplace.is_here() {
            lock(&self.0.calls).remove(self.1);
        }
    }
}
