//! The conformance suite, for each transport that needs nothing installed.

use petasos::Sim;
use petasos_tests::rig::{Mode, Rig};
use petasos_tests::{conformance, conformance_in};

conformance!(tcp, |mode| Some(Rig::new("tcp://", mode)));
conformance!(udp, |mode| Some(Rig::new("udp://", mode)));
conformance!(shm, |mode| Some(Rig::new("shm://", mode)));
conformance!(gni_shm, |mode| Some(Rig::new("gni+shm://", mode)));
conformance!(gni_tcp, |mode| Some(Rig::new("gni+tcp://", mode)));
conformance!(sim, |mode| Some(Rig::new("sim://", mode)));
conformance_in!(sim_virtual, {
    let sim = Sim::new(1);
    Some(Rig::new("sim://", Mode::Virtual).with_builder(move || sim.engine()))
});
