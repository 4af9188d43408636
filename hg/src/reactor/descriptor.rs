//! One descriptor for a program's own event loop, readable whenever the reactor needs a round.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;
use std::time::Duration;

use petasos_na::Result;
use petasos_na::fork::ParentOnly;
use petasos_na::provider::Time;
use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::time::{self, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec};

use super::doorbell::Doorbell;
use super::state::State;

pub(super) struct Descriptor {
    set: ParentOnly,
    doorbell: Arc<Doorbell>,
    timer: ParentOnly,
    /// When the timer goes off.
    due: Time,
    /// How many of the reactor's endpoints are in the set.
    endpoints: usize,
}

impl Descriptor {
    pub fn new() -> Result<Self> {
        let set = ParentOnly::open(|| epoll::create(CreateFlags::CLOEXEC))?;
        let timer = ParentOnly::open(|| {
            time::timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
        })?;
        let descriptor =
            Self { set, doorbell: Doorbell::new()?, timer, due: Time::NEVER, endpoints: 0 };
        descriptor.add(&descriptor.timer)?;
        descriptor.add(&descriptor.doorbell)?;
        Ok(descriptor)
    }

    pub fn duplicate(&self) -> Result<OwnedFd> {
        Ok(self.set.try_clone()?)
    }

    fn add(&self, fd: impl AsFd) -> io::Result<()> {
        Ok(epoll::add(&self.set, fd, EventData::new_u64(0), EventFlags::IN)?)
    }

    /// Prepares for the event loop's sleep. Unless there is work now, it returns how to wake that
    /// loop, and when it will wake by itself.
    pub fn arm(&mut self, state: &mut State) -> Option<(Arc<Doorbell>, Time)> {
        let (mut due, now) =
            (if state.life.is_closed() { Time::ZERO } else { state.arm() }, state.now());
        for descriptor in state.endpoints.descriptors().skip(self.endpoints) {
            if descriptor.is_some_and(|fd| self.add(fd).is_err()) {
                // Out of memory. Until it can be added, the endpoint is polled by the clock.
                due = due.min(now + Duration::from_millis(1));
                break;
            }
            self.endpoints += 1;
        }
        if due <= now {
            self.doorbell.ring();
            return None;
        }
        self.doorbell.silence();
        self.wake_by(due, now);
        Some((self.doorbell.clone(), self.due))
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
