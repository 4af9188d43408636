//! Exposing borrowed memory for the length of a closure.

use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use petasos_bulk::memory::{self, Array, Elements, ElementsMut, Loans, Memory};
use petasos_bulk::protocol::Permission;
use petasos_bulk::{RemoteRead, RemoteReadWrite, RemoteWrite, Typed};
use petasos_na::Result;

use super::expose::Exposed;
use crate::operation::nothing;
use crate::reactor::{Anchor, wait};

/// Exposes borrowed memory until [`EngineHandle::scope`](crate::EngineHandle::scope) returns.
///
/// Each method takes a reference to a slice, an array or a vector, or an [`Array`] of one.
///
/// ```
/// let engine = petasos::Engine::new()?;
/// let (peer, mut halo) = (engine.local_peer()?, [0.0; 2]);
/// engine.scope(|scope| {
///     peer.push(petasos::Array::new([1.5, 2.5]), &scope.expose_write(&mut halo)?).wait()
/// })?;
/// assert_eq!(halo, [1.5, 2.5]);
/// # Ok::<(), petasos::Error>(())
/// ```
///
/// What it lends must outlive it:
///
/// ```compile_fail,E0597
/// petasos::Engine::new()?.scope(|scope| {
///     let inner = vec![0.0; 2];
///     scope.expose_read(&inner)
/// })?;
/// # Ok::<(), petasos::Error>(())
/// ```
///
/// It stays borrowed to the end, whatever becomes of its handle:
///
/// ```compile_fail,E0506
/// let mut halo = [0.0; 2];
/// petasos::Engine::new()?.scope(|scope| {
///     std::mem::forget(scope.expose_read(&halo)?);
///     Ok(halo[0] = 1.0)
/// })?;
/// # Ok::<(), petasos::Error>(())
/// ```
///
/// What peers may write cannot be read:
///
/// ```compile_fail,E0503
/// let mut halo = [0.0; 2];
/// petasos::Engine::new()?.scope(|scope| {
///     std::mem::forget(scope.expose_read_write(&mut halo)?);
///     Ok(halo[0])
/// })?;
/// # Ok::<(), petasos::Error>(())
/// ```
///
/// And the scope itself cannot be kept:
///
/// ```compile_fail
/// let engine = petasos::Engine::new()?;
/// let kept = engine.scope(|scope| Ok(scope))?;
/// # Ok::<(), petasos::Error>(())
/// ```
pub struct Scope<'env> {
    anchor: Arc<Anchor>,
    loans: Loans<'env>,
    exposed: Mutex<Vec<Exposed>>,
}

impl<'env> Scope<'env> {
    /// Runs `body`, and then reclaims all that it exposed, however it ends.
    pub(crate) fn run<R>(anchor: &Arc<Anchor>, body: impl FnOnce(&Self) -> Result<R>) -> Result<R> {
        wait::check_may_block()?;
        memory::scope(|loans| {
            let mut scope = Self { anchor: anchor.clone(), loans, exposed: Mutex::default() };
            let result = body(&scope);
            let ended = scope.end();
            result.and_then(|value| ended.map(|()| value))
        })
    }

    /// Lets whoever gets the handle pull from `array`, which this side may go on reading.
    pub fn expose_read<E: Elements + ?Sized + 'env>(
        &self,
        array: impl Into<Array<&'env E>>,
    ) -> Result<RemoteRead> {
        self.expose(self.loans.for_reading(array.into()), Permission::Read)
    }

    /// Lets whoever gets the handle push into `array`.
    pub fn expose_write<E: ElementsMut + ?Sized + 'env>(
        &self,
        array: impl Into<Array<&'env mut E>>,
    ) -> Result<RemoteWrite> {
        self.expose(self.loans.for_writing(array.into()), Permission::Write)
    }

    /// Lets whoever gets the handle pull from `array` and push into it.
    pub fn expose_read_write<E: ElementsMut + ?Sized + 'env>(
        &self,
        array: impl Into<Array<&'env mut E>>,
    ) -> Result<RemoteReadWrite> {
        self.expose(self.loans.for_writing(array.into()), Permission::ReadWrite)
    }

    fn expose<H: Typed>(&self, memory: Box<Memory>, permission: Permission) -> Result<H> {
        let exposed = Exposed::new(&self.anchor, memory, permission)?;
        let handle = H::from_handle(exposed.handle.clone());
        self.exposed.lock().unwrap_or_else(PoisonError::into_inner).push(exposed);
        Ok(handle)
    }

    /// Borrowed memory is only lent where the engine can force the grant to end, so this ends.
    fn end(&mut self) -> Result<()> {
        let all = self.exposed.get_mut().unwrap_or_else(PoisonError::into_inner).drain(..);
        let reclaims: Vec<_> =
            all.map(|it| it.reclaim(nothing).timeout(Duration::MAX).start()).collect();
        reclaims.into_iter().map(|it| it.wait()).fold(Ok(()), Result::and)
    }
}

// Only unwinding leaves anything for this to do.
impl Drop for Scope<'_> {
    fn drop(&mut self) {
        let _ = self.end();
    }
}

impl fmt::Debug for Scope<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Scope").finish_non_exhaustive()
    }
}
