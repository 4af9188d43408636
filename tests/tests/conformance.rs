//! The conformance suite, for each transport that needs nothing installed.

use petasos_tests::conformance;
use petasos_tests::rig::Rig;

conformance!(tcp, |mode| Some(Rig::new("tcp://", mode)));
conformance!(udp, |mode| Some(Rig::new("udp://", mode)));
conformance!(shm, |mode| Some(Rig::new("shm://", mode)));
