//! Petasos on emulated verbs, Slingshot, EFA and Omni-Path. These tests need no libfabric: a strict
//! [`provider`] takes its place.
#![cfg(target_env = "gnu")]

mod engines;
mod ports;
mod provider;

use petasos_tests::conformance_in;
use petasos_tests::rig::{Mode, Rig};

const VERBS: &str = "verbs+rc://127.0.0.1:0";
const CXI: &str = "ofi+cxi://";
const EFA: &str = "ofi+efa://";
const OPX: &str = "ofi+opx://";

fn rig(listen: &str) -> Rig {
    let mut rig = Rig::new(listen, Mode::Background);
    rig.picks_its_address = listen != VERBS;
    rig
}

conformance_in!(verbs, rig(VERBS));
conformance_in!(cxi, rig(CXI));
conformance_in!(efa, rig(EFA));
conformance_in!(opx, rig(OPX));
