//! Futures that the progress loop runs: the handlers that had to wait.

use std::future::Future;
use std::sync::{Arc, Weak};

use async_task::{Runnable, Task};
use slab::Slab;

use crate::engine::Node;
use crate::state::Life;

/// Every unfinished task, so that closing the engine can drop them all.
#[derive(Default)]
pub(crate) struct Tasks(Slab<Task<()>>);

impl Tasks {
    pub fn take_all(&mut self) -> Slab<Task<()>> {
        std::mem::take(&mut self.0)
    }
}

impl Node {
    /// Runs `future` in the progress loop, until it ends or the engine closes.
    pub fn spawn(self: &Arc<Self>, future: impl Future<Output = ()> + Send + 'static) {
        let Ok(mut state) = self.lock() else { return };
        if state.life == Life::Closed {
            return state.garbage.push(Box::new(future));
        }
        let (node, key) = (Arc::downgrade(self), state.tasks.0.vacant_key());
        let entry = Entry { node: node.clone(), key };
        let future = async move {
            let _entry = entry;
            future.await;
        };
        let (runnable, task) = async_task::spawn(future, move |runnable| schedule(&node, runnable));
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

/// Takes a task out of the table, however it ends.
struct Entry {
    node: Weak<Node>,
    key: usize,
}

impl Drop for Entry {
    fn drop(&mut self) {
        let remove = |node: Arc<Node>| node.lock().ok()?.tasks.0.try_remove(self.key);
        self.node.upgrade().and_then(remove).into_iter().for_each(Task::detach);
    }
}
