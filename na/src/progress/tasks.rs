//! Futures that the progress loop runs: the handlers that had to wait.

use std::future::Future;
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll};

use async_task::Builder;
use slab::Slab;

use crate::engine::Node;
use crate::state::Life;
use crate::unwind::catch;

/// A task that is due to be polled, with its key in [`Tasks`].
pub(crate) type Runnable = async_task::Runnable<usize>;
type Task = async_task::Task<(), usize>;

/// Every unfinished task, so that closing the engine can drop them all.
#[derive(Default)]
pub(crate) struct Tasks(Slab<Task>);

impl Tasks {
    pub fn take_all(&mut self) -> Slab<Task> {
        std::mem::take(&mut self.0)
    }

    /// Forgets a task that has been polled, if that was its end. Its future is gone by then.
    pub fn reap(&mut self, key: usize) {
        if self.0.get(key).is_some_and(Task::is_finished) {
            self.0.remove(key).detach();
        }
    }
}

/// Polls a task, outside the lock, and returns its key.
pub(super) fn run(task: Runnable) -> usize {
    let key = *task.metadata();
    let _ = catch(|| task.run());
    key
}

/// A future that keeps a panic in its drop from `async_task`, which would abort the process.
struct Contained<F>(Option<F>);

impl<F: Future<Output = ()> + Unpin> Future for Contained<F> {
    type Output = ();

    #[inline]
    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<()> {
        self.0.as_mut().map_or(Poll::Ready(()), |future| Pin::new(future).poll(context))
    }
}

impl<F> Drop for Contained<F> {
    fn drop(&mut self) {
        let _ = catch(|| drop(self.0.take()));
    }
}

impl Node {
    /// Runs `future` in the progress loop, until it ends or the engine closes.
    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Unpin + Send + 'static) {
        let Ok(mut state) = self.lock() else { return };
        if state.life == Life::Closed {
            return state.garbage.push(Box::new(future));
        }
        let (node, builder) =
            (Arc::downgrade(self), Builder::new().metadata(state.tasks.0.vacant_key()));
        let (runnable, task) =
            builder.spawn(|_| Contained(Some(future)), move |runnable| schedule(&node, runnable));
        state.tasks.0.insert(task);
        state.batch.tasks.push(runnable);
    }
}

/// Once the engine has closed the task is dropped instead, after the lock is released.
fn schedule(node: &Weak<Node>, runnable: Runnable) {
    if let Some(node) = node.upgrade()
        && let Ok(mut state) = node.lock()
        && state.life != Life::Closed
    {
        state.batch.tasks.push(runnable);
    }
}
