//! The calls that outlast their dispatch, listed so that a status can show the oldest.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use petasos_na::fork::Birthplace;
use petasos_na::provider::Time;

use crate::mutex::lock;
use crate::reactor::state::Request;
use crate::session::PeerInfo;
use crate::status::{CallStatus, MAX_LISTED};

/// When a call arrived, and its serial number.
type Age = (Time, u64);
/// Its RPC, its caller and its deadline.
type Facts = (&'static str, Arc<PeerInfo>, Time);

/// Those of one core. It has its cache lines to itself.
#[repr(align(128))]
pub(super) struct Underway {
    calls: Mutex<BTreeMap<Age, Facts>>,
    birthplace: Birthplace,
}

/// Keeps a call on the list.
pub(super) struct Listed(Arc<Underway>, Age);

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
        let age = (request.arrived, request.served.call.serial);
        lock(&self.calls).insert(age, (rpc, peer.clone(), request.served.call.deadline));
        Listed(self.clone(), age)
    }

    pub fn oldest(&self, now: Time) -> Vec<CallStatus> {
        let calls = lock(&self.calls);
        let listed =
            calls.iter().take(MAX_LISTED).map(|((arrived, _), (rpc, peer, deadline))| CallStatus {
                rpc: (*rpc).into(),
                remote: peer.to_string(),
                age_seconds: (now - *arrived).as_secs_f64(),
                remaining_seconds: (*deadline - now).as_secs_f64(),
            });
        listed.collect()
    }
}

impl Drop for Listed {
    fn drop(&mut self) {
        // In a forked child the lock may be held for good.
        if self.0.birthplace.is_here() {
            lock(&self.0.calls).remove(&self.1);
        }
    }
}
