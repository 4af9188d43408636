//! Borrowed memory, exposed for the length of a closure.

use std::time::Duration;

use petasos_na::Result;
use petasos_na::engine::{Finish, Memory, Permission};
use petasos_na::provider::Span;

use crate::Bulk;
use crate::expose::Exposed;
use crate::handle::{Handle, RemoteRead, RemoteWrite};
use crate::plan::MemoryKind;

/// Reclaims when it is dropped, by return or by unwinding. The closure never gets to forget it.
struct Scope(Option<Exposed>);

impl Drop for Scope {
    fn drop(&mut self) {
        // Borrowed memory is only lent where the engine can force the loan to end, so this wait
        // ends. It fails only in a forked child, where no engine runs that could touch the memory.
        let reclaim = self.0.take().map(|it| it.reclaim(Finish::Plain(|_| Ok(()))));
        let _ = reclaim.map(|reclaim| reclaim.timeout(Duration::MAX).wait());
    }
}

impl Bulk {
    /// Exposes `bytes` for reading while `body` runs.
    pub fn with_exposed<R>(&self, bytes: &[u8], body: impl FnOnce(RemoteRead) -> R) -> Result<R> {
        // SAFETY: the shared borrow outlasts the call.
        unsafe { self.scope(Span::of(bytes), Permission::Read, |handle| body(RemoteRead(handle))) }
    }

    /// Exposes `bytes` for writing while `body` runs.
    pub fn with_exposed_mut<R>(
        &self,
        bytes: &mut [u8],
        body: impl FnOnce(RemoteWrite) -> R,
    ) -> Result<R> {
        // SAFETY: the exclusive borrow outlasts the call.
        unsafe {
            self.scope(Span::of_mut(bytes), Permission::Write, |handle| body(RemoteWrite(handle)))
        }
    }

    /// # Safety
    ///
    /// Until this returns, `span` is borrowed as `permission` needs.
    unsafe fn scope<R>(
        &self,
        span: Span,
        permission: Permission,
        body: impl FnOnce(Handle) -> R,
    ) -> Result<R> {
        self.node.check_may_block()?;
        // SAFETY: the caller's promise; and the scope does not end until the memory is dropped.
        let memory = unsafe { Memory::host([span], permission == Permission::Write, None) };
        let exposed = Exposed::new(self, memory, MemoryKind::Host, permission)?;
        let (handle, _scope) = (exposed.handle.clone(), Scope(Some(exposed)));
        Ok(body(handle))
    }
}
