//! An epoll set: the one descriptor behind which a provider keeps all of its own.

use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use petasos_na::fork::ParentOnly;
use rustix::buffer::spare_capacity;
use rustix::event::Timespec;
pub(crate) use rustix::event::epoll::EventFlags as Interest;
use rustix::event::epoll::{self, CreateFlags, Event, EventData};

/// The most descriptors that one poll reports. The kernel takes turns among the rest.
const BATCH: usize = 64;

/// A level-triggered set of descriptors, each with a token of its owner's choice.
pub(crate) struct Poller {
    set: ParentOnly,
    ready: Vec<Event>,
}

// SAFETY: an event's data can be a pointer, but here it is always a number.
unsafe impl Send for Poller {}

impl Poller {
    pub fn new() -> io::Result<Self> {
        let set = ParentOnly::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        Ok(Self { set, ready: Vec::with_capacity(BATCH) })
    }

    pub fn add(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::add(&self.set, fd, EventData::new_u64(token), interest)?)
    }

    pub fn modify(&self, fd: impl AsFd, token: u64, interest: Interest) -> io::Result<()> {
        Ok(epoll::modify(&self.set, fd, EventData::new_u64(token), interest)?)
    }

    /// Call this before closing `fd`: a child that is just starting has a copy, which would keep it
    /// in the set.
    pub fn remove(&self, fd: impl AsFd) {
        // The only failure is that it was not in the set.
        let _ = epoll::delete(&self.set, fd);
    }

    /// Asks, without waiting, which descriptors are ready; [`pop`](Self::pop) yields them.
    pub fn poll(&mut self) {
        self.ready.clear();
        // An interrupted call reports nothing, and the next round asks again.
        let _ = epoll::wait(&self.set, spare_capacity(&mut self.ready), Some(&Timespec::default()));
    }

    pub fn pop(&mut self) -> Option<(u64, Interest)> {
        self.ready.pop().map(|Event { data, flags, .. }| (data.u64(), flags))
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
