//! Operations that have started, and taking their results.

use std::future::poll_fn;
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};
use std::time::Duration;

use petasos::{CallError, EngineHandle, Error, ErrorKind, Foreign, Result, Undecoded};

use crate::boundary::{array, duration, enter, free, invalid, need, yield_to};
use crate::engine::Engine;
use crate::loan::Claim;
use crate::reader::Reader;
use crate::spare::Spare;
use crate::status::{Failed, Status};

thread_local!(static SPARE: Spare<MaybeUninit<Pending>> = const { Spare::new() });

type Ending = Result<Undecoded, CallError<Undecoded>>;

/// A call or a transfer that has started. Give it to petasos_pending_wait or petasos_pending_cancel,
/// either of which frees it.
pub struct Pending {
    stage: Stage,
    app_errors: bool,
}

enum Stage {
    Call(petasos::Pending<Undecoded, CallError<Undecoded>>),
    OneWay(petasos::Pending<()>),
    Transfer { pending: petasos::Pending<Foreign>, _claim: Claim },
    Replied(Ending),
    Ended(Result<()>),
}

impl Pending {
    #[inline]
    pub(crate) fn call(
        pending: petasos::Pending<Undecoded, CallError<Undecoded>>,
        app_errors: bool,
    ) -> Box<Self> {
        let room = Spare::take(&SPARE).unwrap_or_else(Box::new_uninit);
        Box::write(room, Self { stage: Stage::Call(pending), app_errors })
    }

    /// Takes it out of its box, which this thread's next call gets.
    #[inline]
    fn unbox(self: Box<Self>) -> Self {
        // SAFETY: the two types have one layout, and the value is read out once.
        let (pending, room) = unsafe {
            let room = Box::from_raw(Box::into_raw(self).cast::<MaybeUninit<Self>>());
            (room.assume_init_read(), room)
        };
        Spare::put(&SPARE, room);
        pending
    }

    pub(crate) fn one_way(pending: petasos::Pending<()>) -> Self {
        Self { stage: Stage::OneWay(pending), app_errors: false }
    }

    pub(crate) fn transfer(pending: petasos::Pending<Foreign>, _claim: Claim) -> Self {
        Self { stage: Stage::Transfer { pending, _claim }, app_errors: false }
    }

    /// Takes in the result, if it is there. Waiting for it is then allowed where blocking is not.
    fn poll(&mut self, context: &mut Context<'_>) -> Poll<()> {
        self.stage = match &mut self.stage {
            Stage::Call(it) => Stage::Replied(ready!(Pin::new(it).poll(context))),
            Stage::OneWay(it) => Stage::Ended(ready!(Pin::new(it).poll(context))),
            Stage::Transfer { pending, .. } => {
                Stage::Ended(ready!(Pin::new(pending).poll(context)).map(drop))
            }
            Stage::Replied(_) | Stage::Ended(_) => return Poll::Ready(()),
        };
        Poll::Ready(())
    }

    fn test(&mut self) -> bool {
        let is_finished = match &self.stage {
            Stage::Call(it) => it.is_finished(),
            Stage::OneWay(it) => it.is_finished(),
            Stage::Transfer { pending, .. } => pending.is_finished(),
            Stage::Replied(_) | Stage::Ended(_) => true,
        };
        is_finished && self.poll(&mut Context::from_waker(Waker::noop())).is_ready()
    }
}

/// Gives the program what came of a call.
#[inline(always)]
pub(crate) fn deliver(
    reply: Ending,
    app_errors: bool,
    reader: Option<&mut Reader>,
) -> Result<(), Failed> {
    match (reply, reader) {
        (Ok(message), Some(reader)) => Ok(reader.load(message)),
        (Ok(_), None) => Ok(()),
        (Err(error), reader) => Err(deliver_error(error, app_errors, reader)),
    }
}

#[cold]
fn deliver_error(
    error: CallError<Undecoded>,
    app_errors: bool,
    reader: Option<&mut Reader>,
) -> Failed {
    match error {
        CallError::Failed(error) => error.into(),
        CallError::App(message) if app_errors => {
            if let Some(reader) = reader {
                reader.load(message);
            }
            Failed::own_error()
        }
        CallError::App(mut message) => {
            let error = message.read().and_then(|error| message.finish().map(|()| error));
            Failed::from_handler(error.unwrap_or_else(|cause: Error| {
                cause.context("cannot decode the handler's error; see petasos_rpc_set_app_errors")
            }))
        }
    }
}

/// Drives `engine` until `poll` is ready. Yields `None` if `timeout` passes first.
pub(crate) fn block_until<T>(
    engine: &EngineHandle,
    timeout: Option<Duration>,
    mut poll: impl FnMut(&mut Context<'_>) -> Poll<T>,
) -> Result<Option<T>> {
    let mut timer = None;
    engine.block_on(poll_fn(|context| match (poll(context), timeout) {
        (Poll::Ready(value), _) => Poll::Ready(Ok(Some(value))),
        (Poll::Pending, None) => Poll::Pending,
        (Poll::Pending, Some(timeout)) => {
            let timer = timer.get_or_insert_with(|| engine.sleep(timeout).detach().start());
            Pin::new(timer).poll(context).map_ok(|()| None)
        }
    }))?
}

/// Says whether it has ended, so that waiting would not block. This makes no progress: without a
/// background thread, call petasos_engine_progress between tests.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_pending_is_finished(
    pending: Option<&mut Pending>,
    is_finished: Option<&mut MaybeUninit<bool>>,
) -> Status {
    yield_to(is_finished, false, || Ok(need(pending, "pending")?.test()))
}

/// Blocks until it has ended, frees it whatever came of it, and returns its status. The reply of a
/// call goes to `reply`, which may be NULL.
///
/// A handler that must not block may call this once petasos_pending_is_finished has said that it has ended.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_pending_wait(
    pending: Option<Box<Pending>>,
    mut reply: Option<&mut Reader>,
) -> Status {
    enter(|| {
        reply.iter_mut().for_each(|reply| reply.unload());
        let pending = need(pending, "pending")?.unbox();
        let result = match pending.stage {
            Stage::Call(it) => it.wait(),
            Stage::Replied(result) => result,
            Stage::OneWay(it) => return Ok(it.wait()?),
            Stage::Transfer { pending, _claim } => return Ok(drop(pending.wait()?)),
            Stage::Ended(result) => return Ok(result?),
        };
        deliver(result, pending.app_errors, reply)
    })
}

/// Blocks until one of `count` operations has ended, and gives the index of the first that has. Take
/// its result with petasos_pending_wait. Entries that are NULL are passed over; one must not be.
///
/// This drives `engine`, and by default has no timeout. If one passes, it fails with PETASOS_TIMED_OUT
/// and the operations go on. On failure `index` is `count`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn petasos_pending_wait_any(
    engine: Option<&Engine>,
    pendings: *const *mut Pending,
    count: usize,
    timeout_ms: i64,
    index: Option<&mut MaybeUninit<usize>>,
) -> Status {
    yield_to(index, count, || {
        // SAFETY: the program says how many there are.
        let (engine, all) =
            (need(engine, "engine")?, unsafe { array(pendings, count, "pendings") }?);
        if all.iter().all(|it| it.is_null()) {
            return Err(invalid("there is no pending operation to wait for"));
        }
        let first = block_until(&engine.handle, duration(timeout_ms), |context| {
            // SAFETY: each is null, or an operation that this function has to itself.
            let mut each = all.iter().map(|it| unsafe { it.as_mut() });
            let first = each.position(|it| it.is_some_and(|it| it.poll(context).is_ready()));
            first.map_or(Poll::Pending, Poll::Ready)
        });
        first?.ok_or_else(|| {
            let text = format_args!("none of the operations ended within {timeout_ms} ms");
            Error::new(ErrorKind::TimedOut, text)
        })
    })
}

/// Cancels it, if it has not ended, and frees it. It may be NULL. A handler that has begun is told,
/// and is not interrupted. The memory of a transfer is yours once petasos_memory_reclaim says so.
#[unsafe(no_mangle)]
pub extern "C" fn petasos_pending_cancel(pending: Option<Box<Pending>>) -> Status {
    free(pending)
}
