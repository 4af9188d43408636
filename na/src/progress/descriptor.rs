//! One descriptor for a program's own event loop, readable whenever the engine needs a round.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::Bell;
use super::duty::Holder;
use crate::engine::Node;
use crate::error::{Error, ErrorKind, Result};
use crate::state::{Life, State};
use crate::time::Time;

pub(crate) struct Descriptor {
    set: OwnedFd,
    bell: Arc<Bell>,
    timer: OwnedFd,
    /// When the timer goes off.
    due: Time,
    /// How many of the engine's ports are in the set.
    ports: usize,
}

impl Descriptor {
    fn new() -> Result<Self> {
        let set = epoll::create(CreateFlags::CLOEXEC).map_err(io::Error::from)?;
        let timer = time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC);
        let (timer, bell) = (timer.map_err(io::Error::from)?, Arc::new(Bell::new()?));
        let descriptor = Self { set, bell, timer, due: Time::NEVER, ports: 0 };
        descriptor.add(&descriptor.timer)?;
        descriptor.add(&descriptor.bell)?;
        Ok(descriptor)
    }

    fn add(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.set, fd, EventData::new_u64(0), EventFlags::IN)?)
    }

    /// Setting the timer also makes it unreadable. One that is early enough is left alone.
    fn wake_by(&mut self, due: Time, now: Time) {
        if due < self.due || self.due <= now {
            let wait = if due == Time::NEVER { Duration::ZERO } else { due - now };
            let it_value = Timespec::try_from(wait).unwrap_or_default();
            let spec = Itimerspec { it_interval: Timespec::default(), it_value };
            let _ = time::timerfd_settime(&self.timer, TimerfdTimerFlags::empty(), &spec);
            self.due = due;
        }
    }
}

pub(super) fn no_descriptor() -> Error {
    let text = "an engine has a descriptor only if it is built with background(false)";
    Error::new(ErrorKind::InvalidInput, text)
}

impl Node {
    /// A copy of the descriptor that is readable whenever `progress` should be called.
    pub fn descriptor(&self) -> Result<OwnedFd> {
        let mut state = self.lock()?;
        if state.duty.background.is_some() || self.world().is_some() {
            return Err(no_descriptor());
        }
        let descriptor = state.duty.descriptor.take().map_or_else(Descriptor::new, Ok)?;
        let copy = descriptor.set.try_clone();
        state.duty.descriptor = Some(descriptor);
        if state.duty.holder == Holder::Nobody {
            state.now = self.now();
            state.arm_descriptor();
        }
        Ok(copy?)
    }
}

impl State {
    /// Makes the program's event loop the sleeper.
    pub(super) fn arm_descriptor(&mut self) {
        let mut due = if self.life == Life::Closed { Time::ZERO } else { self.arm() };
        let Some(descriptor) = &mut self.duty.descriptor else { return };
        for port in self.ports.iter().skip(descriptor.ports) {
            if port.descriptor.as_ref().is_some_and(|fd| descriptor.add(fd).is_err()) {
                // Out of memory. Until it can be added, the port is polled by the clock.
                due = due.min(self.now + Duration::from_millis(1));
                break;
            }
            descriptor.ports += 1;
        }
        self.duty.armed = true;
        if due <= self.now {
            return descriptor.bell.ring();
        }
        descriptor.bell.silence();
        descriptor.wake_by(due, self.now);
        self.duty.sleeper = Some((descriptor.bell.clone(), descriptor.due));
    }
}
