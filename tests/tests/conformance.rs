//! The conformance suite, for each transport that needs nothing installed.

use petasos::Sim;
use petasos_tests::rig::{Mode, Rig};
use petasos_tests::{conformance, conformance_in};

conformance!(tcp, |mode| Rig::new("tcp://", mode));
conformance!(udp, |mode| Rig::new("udp://", mode));
conformance!(shm, |mode| Rig::new("shm://", mode));
conformance!(gni_shm, |mode| Rig::new("gni+shm://", mode));
conformance!(gni_tcp, |mode| Rig::new("gni+tcp://", mode));
conformance!(sim, |mode| Rig::new("sim://", mode));
conformance_in!(sim_virtual, {
    let sim = Sim::new(1);
    Rig::new("sim://", Mode::Virtual).with_builder(move || sim.engine())
});
