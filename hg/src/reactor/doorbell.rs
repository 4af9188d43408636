//! A descriptor that wakes a sleeping thread.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use petasos_na::Result;
use petasos_na::fork::ParentOnly;
use rustix::event::{EventfdFlags, eventfd};

#[derive(Debug)]
#[repr(align(128))]
pub(super) struct Doorbell(ParentOnly);

impl Doorbell {
    pub fn new() -> Result<Arc<Self>> {
        let fd = ParentOnly::open(|| eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK))?;
        Ok(Arc::new(Self(fd)))
    }

    pub fn ring(&self) {
        // It fails only if it is ringing already.
        let _ = rustix::io::write(&self.0, &1u64.to_ne_bytes());
    }

    pub fn silence(&self) {
        // It fails only if it is silent already.
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }
}

impl AsFd for Doorbell {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
