//! Registering memory outside the lock. The thread that next releases the lock does it, and then
//! takes the lock again to send what was waiting.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::mpsc;

use petasos_bulk::protocol::RegistrationJob;
use petasos_na::catch;

use super::cores::Core;

type Work = Box<dyn FnOnce() + Send>;

thread_local! {
    /// While this thread registers, what is to follow. Each job can bring on the next, and a long
    /// queue of calls must not make a deep stack.
    static BACKLOG: RefCell<Option<VecDeque<Work>>> = const { RefCell::new(None) };
}

/// Does its work when it is dropped.
struct Deferred(Option<Work>);

impl Drop for Deferred {
    fn drop(&mut self) {
        // A thread that is ending has no backlog, and does the work at once.
        let _ = BACKLOG.try_with(|backlog| match &mut *backlog.borrow_mut() {
            Some(backlog) => backlog.extend(self.0.take()),
            idle => *idle = Some(VecDeque::new()),
        });
        while let Some(work) = self.0.take() {
            let _ = catch(work);
            let _ = BACKLOG.try_with(|backlog| {
                self.0 = backlog.borrow_mut().as_mut().and_then(VecDeque::pop_front);
                backlog.borrow_mut().take_if(|_| self.0.is_none());
            });
        }
    }
}

/// What runs `job` when it is dropped, as garbage is.
pub(super) fn defer(mut job: RegistrationJob, core: &mut Core) -> Box<dyn Send> {
    let (done, result) = mpsc::sync_channel(1);
    core.send(core.index, move |state| {
        let Ok(job) = result.try_recv() else { return };
        for link in state.parts.cx.bulk.registered(job, &mut state.endpoints) {
            state.parts.links.transfers(link, &mut state.parts.cx.bulk, |_, _| ());
        }
        if !state.in_round {
            state.flush_now();
        }
    });
    let errand = core.errands.pop();
    Box::new(Deferred(Some(Box::new(move || {
        job.run();
        let _ = done.send(job);
        drop(errand);
    }))))
}
