//! Whether an engine has some memory, and waiting until it lets go.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::{Context, Poll, Waker};

use petasos::PoolBuf;

/// What a `Memory` shares with the engine, which may keep it for longer.
#[derive(Default)]
pub(crate) struct Loan(Mutex<State>);

#[derive(Default)]
struct State {
    /// Whether an engine, a peer or a device may touch the bytes.
    is_out: bool,
    /// Whether a transfer has them whose result has not been taken.
    is_claimed: bool,
    waiter: Option<Waker>,
    /// The bytes, if they are a pool's. They go back to it when both sides have let go.
    buffer: Option<PoolBuf>,
}

/// Marks the memory of a transfer, until its result has been taken or it is cancelled.
pub(crate) struct Claim(Arc<Loan>);

impl Loan {
    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Keeps a pool's buffer, and says where its bytes are.
    pub fn keep(&self, buffer: PoolBuf) -> *mut [u8] {
        &mut **self.state().buffer.insert(buffer)
    }

    pub fn is_pooled(&self) -> bool {
        self.state().buffer.is_some()
    }

    pub fn is_out(&self) -> bool {
        self.state().is_out
    }

    pub fn is_claimed(&self) -> bool {
        self.state().is_claimed
    }

    /// Begins it, and returns what ends it.
    pub fn begin(self: &Arc<Self>) -> impl FnOnce() + Send + use<> {
        self.state().is_out = true;
        let loan = self.clone();
        move || {
            let mut state = loan.state();
            state.is_out = false;
            let waiter = state.waiter.take();
            drop(state);
            waiter.into_iter().for_each(Waker::wake);
        }
    }

    pub fn claim(self: &Arc<Self>) -> Claim {
        self.state().is_claimed = true;
        Claim(self.clone())
    }

    pub fn poll_end(&self, context: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state();
        if !state.is_out {
            return Poll::Ready(());
        }
        state.waiter = Some(context.waker().clone());
        Poll::Pending
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.0.state().is_claimed = false;
    }
}
