//! Futures that the progress loop runs: the handlers that had to wait.

use std::future::Future;
use std::pin::Pin;
use std::task::{Context, Poll};

use async_task::{Builder, Task};
use petasos_na::catch;
use petasos_na::table::{Table, id};

id!(pub(crate) TaskId);

/// A task that is due to be polled.
pub(crate) type Runnable = async_task::Runnable<TaskId>;

#[derive(Default)]
pub(crate) struct Tasks {
    /// Every unfinished task, so that closing the engine can drop them all.
    all: Table<TaskId, Task<(), TaskId>>,
    pub(super) due: Vec<Runnable>,
}

impl Tasks {
    /// Adds a task that is due. Its waker calls `schedule`, which must pass it to [`wake`](Self::wake).
    pub fn spawn(
        &mut self,
        future: impl Future<Output = ()> + Unpin + Send + 'static,
        schedule: impl Fn(Runnable) + Send + Sync + 'static,
    ) {
        self.all.insert_with(|id| {
            let (runnable, task) =
                Builder::new().metadata(id).spawn(|_| Contained(Some(future)), schedule);
            self.due.push(runnable);
            task
        });
    }

    pub fn wake(&mut self, task: Runnable) {
        self.due.push(task);
    }

    /// Forgets a task that has been polled, if that was its end. Its future is gone by then.
    pub(super) fn reap(&mut self, id: TaskId) {
        if self.all.get(id).is_some_and(Task::is_finished) {
            self.all.remove(id).into_iter().for_each(Task::detach);
        }
    }
}

/// Polls a task, outside the lock.
pub(super) fn run(task: Runnable) -> TaskId {
    let id = *task.metadata();
    let _ = catch(|| task.run());
    id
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
