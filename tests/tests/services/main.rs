//! Restarts, groups and streams: on each transport, in the simulator, and with real processes.

mod everywhere;
mod groups;
mod processes;
mod restarts;
mod streams;
mod wire;

use std::time::Duration;

use petasos::{Engine, Sim, SimFaults};
use petasos_tests::rig::{Mode, Rig, with_watchdog};

const SECOND: Duration = Duration::from_secs(1);

/// A simulation in which one frame in a hundred breaks its link.
fn stormy(seed: u64) -> Sim {
    let (sim, mut faults) = (Sim::new(seed), SimFaults::default());
    faults.broken_links = 0.01;
    sim.set_faults(faults);
    sim
}

macro_rules! cases {
    ($(#[$attribute:meta])* $name:ident, $rig:expr) => {
        cases! { @each [$(#[$attribute])*] $name, $rig;
            peer_follows_its_file_to_a_new_address
            group_shards_calls_all_and_reduces
            stream_is_ordered_and_ends_from_either_side
        }
    };
    (@each $attributes:tt $name:ident, $rig:expr; $($case:ident)*) => {
        mod $name {
            use super::*;

            $(cases! { @one $attributes $case, $rig })*
        }
    };
    (@one [$(#[$attribute:meta])*] $case:ident, $rig:expr) => {
        #[test]
        $(#[$attribute])*
        fn $case() {
            with_watchdog(|| everywhere::$case(&$rig));
        }
    };
}

macro_rules! transport {
    ($(#[$attribute:meta])* $name:ident, $listen:literal) => {
        mod $name {
            use super::*;

            cases!($(#[$attribute])* background, Rig::new($listen, Mode::Background));
            cases!($(#[$attribute])* spin, Rig::new($listen, Mode::Spin));
            cases!($(#[$attribute])* manual, Rig::new($listen, Mode::Manual));
            cases!($(#[$attribute])* descriptor, Rig::new($listen, Mode::Descriptor));
        }
    };
}

transport!(tcp, "tcp://");
transport!(udp, "udp://");
transport!(shm, "shm://");
transport!(gni_shm, "gni+shm://");
transport!(gni_tcp, "gni+tcp://");
transport!(sim, "sim://");
transport!(
    #[ignore = "needs libfabric"]
    ofi_tcp,
    "ofi+tcp://"
);
transport!(
    #[ignore = "needs libfabric"]
    ofi_tcp_msg,
    "ofi+tcp+msg://"
);
transport!(
    #[ignore = "needs libfabric"]
    ofi_shm,
    "ofi+shm://"
);
cases!(
    three_cores,
    Rig::new("tcp://", Mode::Background).with_builder(|| Engine::builder().cores(3))
);
cases!(sim_virtual, {
    let sim = Sim::new(1);
    Rig::new("sim://", Mode::Virtual).with_builder(move || sim.engine())
});
