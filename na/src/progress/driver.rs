//! The progress loop, and waiting by running it.

use std::future::Future;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use smallvec::SmallVec;

use super::context::{self, DRIVING, MUST_NOT_BLOCK, WORKER_OF};
use super::duty::Holder;
use super::waiter::Waiter;
use super::{Bell, tasks};
use crate::engine::{Locked, Node, Service};
use crate::error::{Error, ErrorKind, Result};
use crate::state::{Batch, Life, Outcome, State, TicketId};
use crate::time::Time;
use crate::unwind::catch;

/// Why a thread runs the loop.
#[derive(Clone, Copy)]
pub(super) enum Until<'a> {
    Woken(&'a Waiter),
    /// An operation's result is there. The thread looks for itself, and needs no waker.
    Delivered(TicketId),
    /// Something has moved, or this time has come.
    Progress(Time),
    /// A caller wants the duty.
    Relieved,
}

impl Node {
    /// Runs `future` to its end, and this engine meanwhile.
    #[inline]
    pub fn block_on<F: Future + ?Sized>(&self, mut future: Pin<&mut F>) -> Result<F::Output> {
        self.check_may_block()?;
        Waiter::with(DRIVING.get() != 0, |waiter, waker| {
            loop {
                waiter.reset();
                let polling = context::set(&DRIVING, self.number());
                if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                    return Ok(output);
                }
                drop(polling);
                self.wait_for(waiter, WORKER_OF.get() == self.number())?;
            }
        })
    }

    /// The quick way to wait for one operation, under one hold of the lock: its result is there,
    /// or the duty is free. `None` means that the thread must wait as for any future.
    #[inline(always)]
    pub(crate) fn drive_for(&self, ticket: TicketId) -> Option<Result<Outcome>> {
        let mut state = self.lock().ok()?;
        if !state.tickets.is_delivered(ticket)
            && WORKER_OF.get() != self.number()
            && self.world().is_none()
            && state.duty.try_take()
        {
            self.take_turn(&mut state, Until::Delivered(ticket));
        }
        state.tickets.take(ticket)
    }

    /// Drives the engine for a waiting thread that has taken the duty.
    #[inline(never)]
    fn take_turn(&self, state: &mut Locked<'_>, until: Until<'_>) {
        state.duty.spinner.on_wait();
        self.drive(state, until);
        state.give_up_duty();
    }

    /// An error if this thread must not wait for the engine.
    #[inline]
    pub fn check_may_block(&self) -> Result<()> {
        if MUST_NOT_BLOCK.get() {
            let text = "a blocking wait inside an async handler would stop the engine; use .await, \
                        or register_blocking";
            return Err(Error::new(ErrorKind::WrongContext, text));
        }
        Ok(())
    }

    /// Returns once `waiter` is woken. A `passive` thread leaves the duty to others.
    fn wait_for(&self, waiter: &Arc<Waiter>, passive: bool) -> Result<()> {
        let mut state = self.lock()?;
        while !waiter.is_woken() {
            if state.life == Life::Closed || passive {
                state.flush();
                state.duty.summon();
                drop(state);
                waiter.park(None);
            } else if let Some(world) = self.world() {
                drop(state);
                world.step(waiter);
            } else if state.duty.try_take() {
                self.take_turn(&mut state, Until::Woken(waiter));
                continue;
            } else {
                // A driver that is awake sends this thread's posts together with the others'.
                if state.duty.has_sleeper() {
                    state.flush();
                }
                state.duty.parked.push_back(waiter.clone());
                drop(state);
                waiter.park(None);
                state = self.lock()?;
                state.duty.parked.retain(|other| !Arc::ptr_eq(other, waiter));
                if state.life == Life::Closed {
                    state.duty.offer();
                }
                continue;
            }
            state = self.lock()?;
        }
        // This thread may have been offered the duty, and a wake can come at any moment after that.
        state.duty.offer();
        Ok(())
    }

    /// Runs rounds until something has moved or `timeout` has passed, and at least one. Returns
    /// whether anything moved. While another thread has the duty it only waits, at most 1 ms.
    pub fn progress(&self, timeout: Duration) -> Result<bool> {
        self.check_may_block()?;
        let mut state = self.lock()?;
        if state.life == Life::Closed {
            return Err(crate::state::closed());
        }
        if !state.duty.try_take() {
            state.flush();
            drop(state);
            std::thread::sleep(timeout.min(Duration::from_millis(1)));
            return Ok(false);
        }
        let until = if timeout.is_zero() || self.world().is_some() {
            Time::ZERO
        } else {
            self.now() + timeout
        };
        let moved = self.drive(&mut state, Until::Progress(until));
        state.give_up_duty();
        Ok(moved)
    }

    /// The loop, for the thread that has the duty. Returns whether the last round moved anything.
    pub(super) fn drive(&self, state: &mut Locked<'_>, until: Until<'_>) -> bool {
        let rounds = || self.run_rounds(state, until);
        // User code is contained further in, so this is a bug of ours. It must not hang the waiters.
        context::enter_loop(self.number(), || catch(rounds)).unwrap_or_else(|_| {
            state.relock();
            state.duty.in_round = false;
            state.close();
            true
        })
    }

    fn run_rounds(&self, state: &mut Locked<'_>, until: Until<'_>) -> bool {
        let mut spinning = false;
        loop {
            let moved = self.round(state, std::mem::take(&mut spinning));
            let (over, limit) = match until {
                Until::Woken(waiter) => (waiter.is_woken(), Time::NEVER),
                Until::Delivered(ticket) => (state.tickets.is_delivered(ticket), Time::NEVER),
                Until::Progress(limit) => (moved || state.now >= limit, limit),
                Until::Relieved => (!state.duty.parked.is_empty(), Time::NEVER),
            };
            let now = state.now;
            if moved {
                state.duty.spinner.on_work();
            }
            if over || state.life == Life::Closed {
                return moved;
            }
            if !moved && state.duty.spinner.on_idle(now) {
                self.sleep(state, until, limit);
                if matches!(until, Until::Relieved) && state.duty.holder != Holder::Background {
                    return false;
                }
            } else if !moved && state.duty.spinner.should_yield(now) {
                state.unlocked(std::thread::yield_now);
            } else {
                // The lock stays held through a spin, so it must be offered to whoever asks.
                spinning = !state.make_way() && !moved;
            }
        }
    }

    /// Collects under the lock, runs user code outside it, and sends what that posted.
    #[inline]
    fn round(&self, state: &mut Locked<'_>, spinning: bool) -> bool {
        state.duty.in_round = true;
        let thorough = std::mem::take(&mut state.duty.armed);
        let moved = state.round(thorough, spinning);
        if !state.batch.is_empty() || !state.garbage.is_empty() {
            let State { batch, duty, service, .. } = &mut **state;
            let mut batch = std::mem::replace(batch, duty.spare.take().unwrap_or_default());
            let mut service = service.take();
            state.unlocked(|| {
                self.relay.wake_all(&mut batch.wakers);
                run(&mut batch, service.as_deref_mut());
            });
            state.return_service(service);
            batch.replies.drain(..).for_each(|reply| state.answer_call(reply.id, reply.result));
            batch.polled.drain(..).for_each(|key| state.tasks.reap(key));
            batch.copies.drain(..).for_each(|job| state.end_staging(job));
            state.duty.spare = Some(batch);
            state.do_chores();
        }
        state.duty.in_round = false;
        state.flush();
        moved
    }

    fn sleep(&self, state: &mut Locked<'_>, until: Until<'_>, limit: Time) {
        state.duty.armed = true;
        let due = state.arm().min(limit);
        let (Some(bell), true) = (self.bell(matches!(until, Until::Relieved)), due > state.now)
        else {
            state.make_way();
            return;
        };
        let descriptors = state.ports.iter().filter_map(|port| port.descriptor.clone());
        let descriptors: SmallVec<[Arc<OwnedFd>; 4]> = descriptors.collect();
        let timeout = (due != Time::NEVER).then(|| due - state.now);
        state.duty.sleeper = Some((bell.clone(), due));
        state.unlocked_quietly(|| match until {
            Until::Woken(waiter) => waiter.poll_with(bell, || wait_on(bell, &descriptors, timeout)),
            _ => wait_on(bell, &descriptors, timeout),
        });
        state.duty.sleeper.take_if(|(other, _)| Arc::ptr_eq(other, bell));
    }
}

fn wait_on(bell: &Bell, descriptors: &[Arc<OwnedFd>], timeout: Option<Duration>) {
    let all = std::iter::once(bell.as_fd()).chain(descriptors.iter().map(AsFd::as_fd));
    let mut all: SmallVec<[_; 5]> =
        all.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
    // A signal ends the sleep early, which costs one round.
    let _ = poll(&mut all, timeout.and_then(|timeout| Timespec::try_from(timeout).ok()).as_ref());
    if !all[0].revents().is_empty() {
        bell.silence();
    }
}

/// Runs a batch. A panic in user code must not end the loop or lose the rest.
#[inline]
fn run(batch: &mut Batch, service: Option<&mut (dyn Service + 'static)>) {
    if let Some(service) = service {
        // A peer comes before its calls, and leaves after them.
        for change in batch.changes.extract_if(.., |change| change.error.is_none()) {
            let _ = catch(|| service.peer_changed(change));
        }
        if !batch.requests.is_empty() {
            let _ = catch(|| service.serve(&mut batch.requests, &mut batch.replies));
        }
        for change in batch.changes.drain(..) {
            let _ = catch(|| service.peer_changed(change));
        }
    }
    batch.requests.clear();
    batch.changes.clear();
    batch.polled.extend(batch.tasks.drain(..).map(tasks::run));
    batch.copies.iter_mut().for_each(|job| job.run());
}
