//! The conformance suite on each transport over libfabric.
//!
//! Those on verbs run in the Soft-RoCE guest, which `scripts/test-fabrics` starts.

use petasos_tests::conformance;
use petasos_tests::rig::{Mode, PATIENCE, Rig};

conformance! {
    #[ignore = "needs libfabric"]
    ofi_tcp, |mode| Rig::new("ofi+tcp://", mode)
}
conformance! {
    #[ignore = "needs libfabric"]
    ofi_tcp_msg, |mode| Rig::new("ofi+tcp+msg://", mode)
}
conformance! {
    #[ignore = "needs libfabric"]
    ofi_shm, |mode| Rig::new("ofi+shm://", mode)
}
conformance! {
    #[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
    verbs_rc, |mode| patient(verbs("verbs+rc", mode))
}
conformance! {
    #[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
    verbs_ud, |mode| verbs("verbs+ud", mode)
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn verbs_rc_handler_pulls_and_pushes_while_the_owner_computes() {
    let rig = patient(verbs("verbs+rc", Mode::Background));
    conformance::absence::handler_needs_nothing_of_the_owner(&rig, true);
}

/// Servers listen at `PETASOS_VERBS_HOST`, or else at the first device.
fn verbs(scheme: &str, mode: Mode) -> Rig {
    let host = std::env::var("PETASOS_VERBS_HOST").unwrap_or_default();
    Rig::new(format!("{scheme}://{host}"), mode)
}

/// Under loss a queue pair stalls for seconds at a time, and heartbeats wait behind its data.
fn patient(rig: Rig) -> Rig {
    rig.with_builder(|| {
        petasos::Engine::builder().configure(|config| config.limits.peer_timeout = PATIENCE)
    })
}
