//! Driving an engine through its descriptor.

use std::time::Duration;

use petasos::{Engine, ErrorKind};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

#[test]
fn descriptor_made_after_a_deadline_is_readable_at_once() {
    let engine = Engine::builder().background(false).build().unwrap();
    let nap = Duration::from_millis(50);
    let _overdue = engine.sleep(nap).start();
    std::thread::sleep(nap);
    let descriptor = engine.descriptor().unwrap();
    let watched = &mut [PollFd::new(&descriptor, PollFlags::IN)];
    assert_eq!(poll(watched, Some(&Timespec::default())), Ok(1));
}

#[test]
fn engine_cannot_get_both_a_descriptor_and_a_background_thread() {
    let built = Engine::builder().build_with(|engine| engine.descriptor().map(drop));
    assert_eq!(built.unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn handler_pulls_over_shm_while_the_owner_computes() {
    let rig = petasos_tests::rig::Rig::new("shm://", petasos_tests::rig::Mode::Background);
    petasos_tests::conformance::absence::handler_needs_nothing_of_the_owner(&rig, false);
}
