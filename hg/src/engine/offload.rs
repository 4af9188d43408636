//! Handing one step to the workers.

use std::sync::Arc;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Exclusive, Result, catch};

use crate::operation::{Operation, Work, failure};
use crate::reactor::state::{Outcome, Step};
use crate::reactor::{Anchor, World, context};
use crate::trace::CallSpan;
use crate::{steps, task};

pub(crate) fn offload<T: Send + 'static>(
    anchor: &Arc<Anchor>,
    step: impl FnOnce() -> T + Send + 'static,
) -> Operation<T> {
    let (reactor, span) = (Arc::clone(anchor), CallSpan::current());
    let hold = anchor.world.as_ref().map(World::hold);
    let run = Box::new(move |id, call| {
        let _hold = hold;
        let entered = (span.enter(), context::enter_blocking(&call));
        let output = catch(step).map(|output| Outcome::Output(Box::new(output)));
        drop(entered);
        let result = output.map_err(|message| {
            Error::new(ErrorKind::HandlerFailed, format!("a step for a worker panicked: {message}"))
                .mark_as_run()
        });
        let _ = reactor.with_state(|state| state.finish(id, result));
    });
    let step = Step { run, from_worker: context::role().worker_of.is_some() };
    Operation::new(anchor, Work::Step(Exclusive::new(step)), |outcome, _| match outcome {
        Outcome::Output(output) => {
            output.downcast().map(|it| *it).map_err(|it| failure(Outcome::Output(it)))
        }
        other => Err(failure(other)),
    })
}

/// The same for a step of the library's own, for which any handler may be waiting. A simulation runs
/// it in place, so that a seed still fixes the run.
pub(super) async fn offload_own<T: Send + 'static>(
    scope: &task::Scope,
    step: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    match scope.anchor.world {
        Some(_) => Ok(step()),
        None => steps::bounded(scope, offload(&scope.anchor, step).urgent().start()).await?,
    }
}
