//! Waiting, by driving the reactor meanwhile if nobody else does.

use std::future::{Future, poll_fn};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use petasos_bulk::OperationId;
use petasos_na::{Error, ErrorKind, Result};

use super::lock::{Guarded, Locked};
use super::rounds::{Until, drive, drive_once};
use super::state::{Outcome, closed};
use super::waiter::Waiter;
use super::{Anchor, Reactor, context};

/// An error if this thread must not wait for an engine.
#[inline]
pub(crate) fn check_may_block() -> Result<()> {
    #[cold]
    fn refusal() -> Error {
        let text = "a blocking wait inside an async handler would stop the engine; use .await, or \
                    register_blocking";
        Error::new(ErrorKind::WrongContext, text)
    }
    if context::role().must_not_block { Err(refusal()) } else { Ok(()) }
}

/// Runs `future` to its end.
#[inline]
pub(crate) fn block_on<F: Future + ?Sized>(
    reactor: &Reactor,
    mut future: Pin<&mut F>,
) -> Result<F::Output> {
    check_may_block()?;
    Waiter::with(context::role().driving.is_some(), |waiter, waker| {
        loop {
            waiter.reset();
            let polling = context::enter_poll(reactor.number);
            if let Poll::Ready(output) = future.as_mut().poll(&mut Context::from_waker(waker)) {
                return Ok(output);
            }
            drop(polling);
            until_woken(reactor, waiter)?;
        }
    })
}

/// Waits for an operation's result, and takes it.
#[inline(never)]
pub(crate) fn for_result(anchor: &Anchor, id: OperationId) -> Outcome {
    if let Ok(mut guard) = anchor.peek()
        && guard.state.operations().is_delivered(id)
    {
        return guard.state.operations().take(id);
    }
    drive_for(anchor, id)
}

#[inline(never)]
fn drive_for(anchor: &Anchor, id: OperationId) -> Outcome {
    let reactor: &Reactor = anchor;
    let mut locked = match reactor.lock() {
        Ok(locked) => locked,
        Err(error) => return Outcome::Failed(error),
    };
    if !anchor.drives_first
        && !is_passive(reactor)
        && reactor.world.is_none()
        && locked.driver.try_take_over()
    {
        take_turn(reactor, &mut locked, &Until::Delivered(id));
    }
    if locked.state.operations().is_delivered(id) {
        return locked.state.operations().take(id);
    }
    drop(locked);
    block_on(anchor.driven(), pin!(poll_fn(|context| poll_result(reactor, id, context.waker()))))
        .unwrap_or_else(Outcome::Failed)
}

/// Takes an operation's result, or has `waker` woken when it is there.
#[inline(never)]
pub(crate) fn poll_result(reactor: &Reactor, id: OperationId, waker: &Waker) -> Poll<Outcome> {
    let mut guard = match reactor.peek() {
        Ok(guard) => guard,
        Err(error) => return Poll::Ready(Outcome::Failed(error)),
    };
    let Guarded { state, driver } = &mut *guard;
    if state.operations().is_delivered(id) {
        return Poll::Ready(state.operations().take(id));
    }
    let replaced = state.operations().set_waker(id, waker);
    if context::role().driving != Some(reactor.number) {
        driver.summon();
    }
    drop((guard, replaced));
    Poll::Pending
}

/// An engine's own worker leaves its rounds to others, and every thread does to a pinned one.
fn is_passive(reactor: &Reactor) -> bool {
    reactor.is_pinned.load(Relaxed)
        || context::role().worker_of.is_some_and(|it| reactor.commons.core_with(it).is_some())
}

#[inline]
fn take_turn(reactor: &Reactor, locked: &mut Locked<'_>, until: &Until<'_>) {
    locked.driver.spinner.on_wait();
    drive(reactor, locked, until);
    let Guarded { state, driver } = &mut **locked;
    driver.step_down(state);
}

fn until_woken(reactor: &Reactor, waiter: &Arc<Waiter>) -> Result<()> {
    let mut locked = reactor.lock()?;
    while !waiter.is_woken() {
        if locked.state.life.is_closed() || is_passive(reactor) {
            locked.state.flush();
            locked.driver.summon();
            drop(locked);
            waiter.park(None);
        } else if let Some(world) = &reactor.world {
            drop(locked);
            world.step(waiter);
        } else if locked.driver.try_take_over() {
            take_turn(reactor, &mut locked, &Until::Woken(waiter));
            if !locked.state.life.is_closed() {
                continue;
            }
            drop(locked);
        } else {
            // A driver that is awake sends this thread's posts together with the others'.
            if locked.driver.has_sleeper() {
                locked.state.flush();
            }
            locked.driver.parked.push_back(waiter.clone());
            drop(locked);
            waiter.park(None);
            locked = reactor.lock()?;
            locked.driver.parked.retain(|other| !Arc::ptr_eq(other, waiter));
            if locked.state.life.is_closed() {
                locked.driver.offer();
            }
            continue;
        }
        locked = reactor.lock()?;
    }
    // This thread may have been asked to drive, and a wake can come at any moment after that.
    locked.driver.offer();
    Ok(())
}

/// Runs rounds until something has moved or `timeout` has passed, and at least one. Returns whether
/// anything moved. While another thread drives it only waits, at most 1 ms.
#[inline]
pub(crate) fn progress(reactor: &Reactor, timeout: Duration) -> Result<bool> {
    check_may_block()?;
    let mut locked = reactor.lock()?;
    let Guarded { state, driver } = &mut *locked;
    if state.life.is_closed() {
        return Err(closed());
    }
    if !driver.try_take_over() {
        std::hint::cold_path();
        state.flush();
        drop(locked);
        std::thread::sleep(timeout.min(Duration::from_millis(1)));
        return Ok(false);
    }
    let at_once = timeout.is_zero() || reactor.world.is_some();
    let moved = if at_once {
        drive_once(reactor, &mut locked)
    } else {
        drive_until(reactor, &mut locked, timeout)
    };
    let Guarded { state, driver } = &mut *locked;
    driver.step_down(state);
    locked.unlock();
    Ok(moved)
}

#[inline(never)]
fn drive_until(reactor: &Reactor, locked: &mut Locked<'_>, timeout: Duration) -> bool {
    drive(reactor, locked, &Until::Progress(reactor.now() + timeout))
}
