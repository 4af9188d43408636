//! The clock that a reactor runs on: the real one, or a simulation's.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use petasos_na::provider::Time;

#[derive(Clone, Debug)]
pub(crate) enum Clock {
    Real,
    /// With its nanoseconds.
    Virtual(Arc<AtomicU64>),
}

impl Clock {
    #[inline]
    pub fn now(&self) -> Time {
        match self {
            Self::Real => Time::now(),
            Self::Virtual(nanos) => Self::read_virtual(nanos),
        }
    }

    #[cold]
    fn read_virtual(nanos: &AtomicU64) -> Time {
        Time::ZERO.plus_nanos(nanos.load(SeqCst))
    }

    /// False if it is cheap to prove that `time` is still to come.
    #[inline]
    pub fn may_have_reached(&self, time: Time) -> bool {
        match self {
            Self::Real => Time::may_have_reached(time),
            Self::Virtual(nanos) => Self::read_virtual(nanos) >= time,
        }
    }

    /// The time at a fraction of the cost, where being a few milliseconds behind does not matter.
    #[inline]
    pub fn coarse(&self) -> Time {
        match self {
            Self::Real => Time::coarse(),
            Self::Virtual(nanos) => Self::read_virtual(nanos),
        }
    }
}
