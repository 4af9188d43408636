//! Taking a step that may block off the progress loop.

use std::sync::atomic::{AtomicU16, Ordering};
use std::sync::{Arc, Mutex};

use petasos_na::{Error, ErrorKind, Result};

use super::{EngineHandle, lock};
use crate::rpc::Rpc;
use crate::steps::bounded;
use crate::task::Scope;

/// Each step is a blocking handler of its own, for one call from the engine itself.
const STEP: Rpc<(), ()> = Rpc::new("petasos.step");

struct Registered<'a>(&'a EngineHandle, Rpc<(), ()>);

impl Drop for Registered<'_> {
    fn drop(&mut self) {
        let _ = self.0.unregister(self.1);
    }
}

/// Runs `step` on a worker. A simulation runs it in place, so that a seed still fixes the run.
pub(crate) async fn offload<T: Send + 'static>(
    engine: &EngineHandle,
    scope: &Scope,
    step: impl FnOnce() -> T + Send + 'static,
) -> Result<T> {
    static COUNT: AtomicU16 = AtomicU16::new(0);
    if scope.anchor.world.is_some() {
        return Ok(step());
    }
    let rpc = STEP.service(COUNT.fetch_add(1, Ordering::Relaxed));
    let (step, output) = (Mutex::new(Some(step)), Arc::new(Mutex::new(None)));
    let slot = output.clone();
    engine.register_blocking(rpc, move |call, ()| {
        if call.caller().transport() != "self" {
            return Err(Error::new(ErrorKind::PermissionDenied, "it is the engine's own"));
        }
        let step = lock(&step).take();
        let output = step.map(|step| step());
        Ok(*lock(&slot) = output)
    })?;
    let _registered = Registered(engine, rpc);
    let call = engine.local_peer()?.call(rpc, &()).urgent();
    bounded(scope, call.start()).await??;
    let output = lock(&output).take();
    output.ok_or_else(|| Error::other("a worker's step left no result"))
}
