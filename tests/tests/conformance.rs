//! The conformance suite, for each transport that needs nothing installed.

use petasos::{Engine, Sim};
use petasos_tests::rig::{Mode, Rig};
use petasos_tests::{conformance, conformance_in};

conformance!(tcp, |mode| Rig::new("tcp://", mode));
conformance!(udp, |mode| Rig::new("udp://", mode));
conformance!(shm, |mode| Rig::new("shm://", mode));
conformance!(gni_shm, |mode| Rig::new("gni+shm://", mode));
conformance!(gni_tcp, |mode| Rig::new("gni+tcp://", mode));
conformance!(sim, |mode| Rig::new("sim://", mode));

/// With the other transports and modes, `PETASOS_TEST_CORES=3` does the same.
mod three_cores {
    use super::*;

    fn rig(listen: &str, mode: Mode) -> Rig {
        Rig::new(listen, mode).with_builder(|| Engine::builder().cores(3))
    }

    conformance_in!(shm, rig("shm://", Mode::Background));
    conformance_in!(tcp, rig("tcp://", Mode::Descriptor));
    conformance_in!(udp, rig("udp://", Mode::Background));
    conformance_in!(sim_virtual, {
        let sim = Sim::new(1);
        Rig::new("sim://", Mode::Virtual).with_builder(move || sim.engine().cores(3))
    });
}

conformance_in!(sim_virtual, {
    let sim = Sim::new(1);
    Rig::new("sim://", Mode::Virtual).with_builder(move || sim.engine())
});
