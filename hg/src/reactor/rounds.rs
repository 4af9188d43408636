//! The progress loop, which the driver runs.

use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use petasos_bulk::OperationId;
use petasos_na::fork::ParentOnly;
use petasos_na::provider::Time;
use petasos_na::{catch, log};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;

use super::Reactor;
use super::doorbell::Doorbell;
use super::driver::Holder;
use super::lock::{Guarded, Locked};
use super::state::{Batch, Shutdown};
use super::team::Team;
use super::waiter::Waiter;

/// Why a thread runs the loop.
#[derive(Clone, Copy)]
pub(super) enum Until<'a> {
    Woken(&'a Waiter),
    /// An operation's result is there. The thread looks for itself, and needs no waker.
    Delivered(OperationId),
    /// Something has moved, or this time has come.
    Progress(Time),
    /// A caller wants to drive.
    Relieved,
}

/// Runs rounds, and returns whether the last one moved anything.
#[inline]
pub(super) fn drive(reactor: &Reactor, locked: &mut Locked<'_>, until: &Until<'_>) -> bool {
    catch(|| run(reactor, locked, until)).unwrap_or_else(|_| give_up(locked))
}

/// Runs one round, likewise. What it leaves is done as the lock is released.
#[inline]
pub(super) fn drive_once(reactor: &Reactor, locked: &mut Locked<'_>) -> bool {
    catch(|| round(reactor, locked, false)).unwrap_or_else(|_| give_up(locked))
}

/// User code is contained further in, so a panic here is a bug of ours. It must not hang the waiters.
#[cold]
fn give_up(locked: &mut Locked<'_>) -> bool {
    locked.relock();
    locked.state.in_round = false;
    Shutdown(&mut locked.state).close();
    locked.unlocked(|| ());
    true
}

fn run(reactor: &Reactor, locked: &mut Locked<'_>, until: &Until<'_>) -> bool {
    let mut spinning = false;
    loop {
        let moved = round(reactor, locked, std::mem::take(&mut spinning));
        if locked.state.has_leftovers() | log::has_deferred() {
            std::hint::cold_path();
            locked.unlocked(|| ());
        }
        let Guarded { state, driver } = &mut **locked;
        let (over, limit) = match *until {
            Until::Woken(waiter) => (waiter.is_woken(), Time::NEVER),
            Until::Delivered(id) => (state.operations().is_delivered(id), Time::NEVER),
            Until::Progress(limit) => (moved || state.now() >= limit, limit),
            Until::Relieved => (!driver.parked.is_empty(), Time::NEVER),
        };
        if moved {
            driver.spinner.on_work();
        }
        if over || state.life.is_closed() {
            return moved;
        }
        if !moved && driver.spinner.on_idle(state.now()) {
            sleep(reactor, locked, until, limit);
            if matches!(until, Until::Relieved) && locked.driver.holder != Holder::Background {
                return false;
            }
        } else if !moved && driver.spinner.should_yield(state.now()) {
            locked.unlocked(std::thread::yield_now);
        } else {
            // The lock stays held through a spin, so it must be offered to whoever asks.
            spinning = !locked.make_way() && !moved;
        }
    }
}

#[inline]
fn round(reactor: &Reactor, locked: &mut Locked<'_>, spinning: bool) -> bool {
    match &reactor.team {
        None => own_round(reactor, locked, spinning),
        Some((team, core)) => team_round(reactor, locked, spinning, team, *core),
    }
}

/// The round of one of several cores, which helps the others if it has no work of its own.
#[inline(never)]
fn team_round(
    reactor: &Reactor,
    locked: &mut Locked<'_>,
    spinning: bool,
    team: &Team,
    core: usize,
) -> bool {
    let moved = team.sharing(core, || own_round(reactor, locked, spinning));
    if moved {
        reactor.commons.note_work(reactor.number, locked.state.now());
    } else if team.has_news(&mut locked.driver.copies_seen) {
        locked.unlocked(|| team.help());
        // It stays awake for the next.
        locked.driver.spinner.on_work();
    }
    moved
}

/// Collects under the lock, runs user code outside it, and sends what that posted.
#[inline(never)]
fn own_round(reactor: &Reactor, locked: &mut Locked<'_>, spinning: bool) -> bool {
    let Guarded { state, driver } = &mut **locked;
    state.in_round = true;
    let mut moved = state.round(std::mem::take(&mut driver.armed), spinning);
    if Batch::is_due(state) {
        let mut batch = driver.batch.take().unwrap_or_default();
        batch.fill(state);
        locked.unlocked(|| {
            reactor.relay.wake_all(&mut batch.wakers);
            batch.run();
        });
        batch.empty(&mut locked.state);
        locked.driver.batch.get_or_insert(batch);
        moved = true;
    }
    let state = &mut locked.state;
    state.in_round = false;
    state.flush();
    moved
}

#[inline(never)]
fn sleep(reactor: &Reactor, locked: &mut Locked<'_>, until: &Until<'_>, limit: Time) {
    let Guarded { state, driver } = &mut **locked;
    driver.armed = true;
    let (due, background) = (state.arm().min(limit), matches!(until, Until::Relieved));
    let Some(doorbells) = reactor.doorbells.as_ref().filter(|_| due > state.now()) else {
        locked.make_way();
        return;
    };
    let doorbell = &doorbells[usize::from(background)];
    let descriptors: SmallVec<[_; 4]> = state.endpoints.descriptors().flatten().cloned().collect();
    let timeout = (due != Time::NEVER).then(|| due - state.now());
    driver.sleeper = Some((doorbell.clone(), due));
    locked.asleep(|| match until {
        Until::Woken(waiter) => {
            waiter.poll_with(doorbell, || wait_on(doorbell, &descriptors, timeout))
        }
        _ => wait_on(doorbell, &descriptors, timeout),
    });
    locked.driver.sleeper.take_if(|(other, _)| Arc::ptr_eq(other, doorbell));
}

fn wait_on(doorbell: &Doorbell, descriptors: &[Arc<ParentOnly>], timeout: Option<Duration>) {
    let all = std::iter::once(doorbell.as_fd()).chain(descriptors.iter().map(AsFd::as_fd));
    let mut all: SmallVec<[_; 5]> =
        all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    // A signal ends the sleep early, which costs one round.
    let _ = poll(&mut all, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
    if !all[0].revents().is_empty() {
        doorbell.silence();
    }
}
