//! Making an operation out of several others.

use std::future::Future;
use std::sync::Arc;
use std::time::Duration;

use petasos_na::{Error, Result};

use crate::operation::{Operation, Work, failure, nothing};
use crate::reactor::Anchor;
use crate::task::{self, Ending, Finish, Scope, race};

/// The operation that runs `steps`, and ends as they say.
pub(crate) fn operation<T, E: From<Error>, F>(
    anchor: &Arc<Anchor>,
    steps: impl FnOnce(Scope) -> F + Send + Sync + 'static,
) -> Operation<T, E>
where
    F: Future<Output: Ending<T, E>> + Send + 'static,
{
    operation_with(anchor, |outcome, _| Err(failure(outcome).into()), false, steps)
}

/// The same for steps that leave an outcome to `finish`. A `persistent` one cannot be cancelled.
pub(crate) fn operation_with<T, E, F>(
    anchor: &Arc<Anchor>,
    finish: Finish<T, E>,
    persistent: bool,
    steps: impl FnOnce(Scope) -> F + Send + Sync + 'static,
) -> Operation<T, E>
where
    F: Future<Output: Ending<T, E>> + Send + 'static,
{
    let start = move |scope: Scope| task::start(&scope.anchor.clone(), persistent, steps(scope));
    Operation::new(anchor, Work::Task(Box::new(start)), finish)
}

/// Lets `duration` pass, and fails if `scope` ends first.
pub(crate) fn sleep(scope: &Scope, duration: Duration) -> Operation<()> {
    Operation::new(&scope.anchor, Work::Sleep(duration), nothing).within(scope)
}

/// Waits for `future`, and fails if `scope` ends first.
///
/// A handler that waits so may hold the place that is needed to end its wait, as by a stream's next
/// items. So the wait opens the engine's reserves, as a nested call does.
pub(crate) async fn bounded<T>(scope: &Scope, future: impl Future<Output = T>) -> Result<T> {
    let end = Operation::new(&scope.anchor, Work::NestedWait, |end, _| Err(failure(end)));
    race(async { Ok(future.await) }, async { end.within(scope).await }).await
}
