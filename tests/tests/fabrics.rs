//! The conformance suite on each transport over libfabric.
//!
//! Those on verbs run in the Soft-RoCE guest, which `scripts/test-fabrics` starts.

use std::io::Write;

use petasos_tests::conformance;
use petasos_tests::rig::{Mode, PATIENCE, Rig};

conformance!(ofi_tcp, |mode| software("ofi+tcp://", mode));
conformance!(ofi_tcp_msg, |mode| software("ofi+tcp+msg://", mode));
conformance!(ofi_shm, |mode| software("ofi+shm://", mode));
conformance!(verbs_rc, |mode| verbs("verbs+rc", mode).map(patient));
conformance!(verbs_ud, |mode| verbs("verbs+ud", mode));

/// Says once for the whole run that `what` is left out. The harness would hide `eprintln`.
fn leave_out(what: &str) {
    static SAID: std::sync::Mutex<Vec<String>> = std::sync::Mutex::new(Vec::new());
    let mut said = SAID.lock().unwrap();
    if !said.iter().any(|earlier| earlier == what) {
        said.push(what.to_owned());
        let _ = writeln!(std::io::stderr(), "left out: {what}");
    }
}

fn software(listen: &str, mode: Mode) -> Option<Rig> {
    static REPORT: std::sync::OnceLock<petasos::Result<()>> = std::sync::OnceLock::new();
    let Err(error) = REPORT.get_or_init(|| petasos::fabric_report().map(drop)) else {
        return Some(Rig::new(listen, mode));
    };
    assert!(std::env::var_os("CI").is_none(), "CI must not leave out {listen}: {error}");
    leave_out(&format!("the tests on {listen} ({error})"));
    None
}

/// Servers listen at `PETASOS_VERBS_HOST`, or else at the first device.
fn verbs(scheme: &str, mode: Mode) -> Option<Rig> {
    if std::env::var_os("PETASOS_RDMA_GUEST").is_none() {
        leave_out(&format!("the tests on {scheme}:// (scripts/test-fabrics runs them)"));
        return None;
    }
    let host = std::env::var("PETASOS_VERBS_HOST").unwrap_or_default();
    Some(Rig::new(format!("{scheme}://{host}"), mode))
}

/// Under loss a queue pair stalls for seconds at a time, and heartbeats wait behind its data.
fn patient(rig: Rig) -> Rig {
    rig.with_builder(|| {
        petasos::Engine::builder().configure(|config| config.limits.peer_timeout = PATIENCE)
    })
}
