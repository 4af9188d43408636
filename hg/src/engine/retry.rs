//! Calls that first find their server, or that try again until their deadline.

use std::future::pending;
use std::sync::atomic::Ordering;
use std::time::Duration;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Payload, Result, log};

use super::{EngineHandle, Peer};
use crate::reactor::Reactor;
use crate::reactor::state::{Outcome, Outgoing, closed};
use crate::steps::{self, bounded, sleep};
use crate::task::{Scope, race};

/// The pause after a failure doubles from the one to the other. Jitter takes off up to half.
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);

/// Whether the same call could fare better later.
fn may_pass(peer: &Peer, error: &Error) -> bool {
    use ErrorKind::{Disconnected, Exhausted, Fabric, Io, ShutDown, Unreachable};
    match error.kind() {
        Unreachable | Disconnected | ShutDown | Fabric | Io => peer.can_reconnect(),
        kind => kind == Exhausted,
    }
}

/// Makes `call` as `peer` says. Its target is ignored.
pub(super) async fn pursue(peer: Peer, call: Outgoing, idempotent: bool, scope: Scope) -> Outcome {
    let (mut pause, mut attempts, mut ran) = (FIRST_PAUSE, 0_u64, false);
    let error = loop {
        let error = match attempt(&peer, &call, &scope).await {
            Ok(outcome) => return outcome,
            Err(error) => error,
        };
        (attempts, ran) = (attempts + 1, ran || error.may_have_run());
        if !peer.retries || call.one_way || ran && !idempotent || !may_pass(&peer, &error) {
            break error;
        }
        if let Err(end) = sleep(&scope, peer.back_off(pause)).await {
            let why = match end.kind() {
                ErrorKind::TimedOut => "the deadline passed".into(),
                _ => end.to_string(),
            };
            break error
                .with_kind(end.kind())
                .context(format_args!("{why} after attempt {attempts}"));
        }
        pause = (2 * pause).min(LONGEST_PAUSE);
    };
    Outcome::Failed(if ran && !error.may_have_run() { error.mark_as_run() } else { error })
}

async fn attempt(peer: &Peer, call: &Outgoing, scope: &Scope) -> Result<Outcome> {
    let not_sent = |error: Error| {
        error.context(format_args!("call \"{}\" failed", call.name)).with_fate(false)
    };
    let mut payload = Payload::default();
    payload.append(&call.payload).map_err(not_sent)?;
    let copy = Outgoing { payload, offers: call.offers.clone(), ..*call };
    let (Some(locator), Some(engine)) = (&peer.locator, &peer.engine) else {
        return peer.once(copy, undecoded).within(scope).await;
    };
    let mut unsent = call.one_way.then(|| Unsent::new(engine, not_sent(closed())));
    let found = locator.find(engine, scope).await.map_err(not_sent);
    unsent.iter_mut().for_each(|it| it.loss = found.as_ref().err().cloned());
    let (found, turn) = found?;
    let reply = found.once(copy, undecoded).within(scope).start();
    drop((turn, unsent));
    let follow = async {
        // If the scope ends, the call says so.
        let _ = locator.follow(&found, engine, scope).await;
        pending().await
    };
    race(reply, follow).await
}

/// A one-way call that is finding its server. If it is dropped with a `loss`, it is counted as lost.
struct Unsent<'a> {
    engine: &'a EngineHandle,
    loss: Option<Error>,
}

impl<'a> Unsent<'a> {
    fn new(engine: &'a EngineHandle, loss: Error) -> Self {
        engine.0.unsent.update(|count| *count += 1);
        Self { engine, loss: Some(loss) }
    }
}

impl Drop for Unsent<'_> {
    fn drop(&mut self) {
        if let Some(error) = &self.loss
            && let lost = self.engine.0.never_sent.fetch_add(1, Ordering::Relaxed) + 1
            && lost.is_power_of_two()
        {
            log!(warn, lost, %error, "a one-way call was lost");
        }
        self.engine.0.unsent.update(|count| *count -= 1);
    }
}

/// Gives such calls until `limits.linger` to reach a link, where a shutdown would send them.
pub(super) fn wait_for_unsent(engine: &EngineHandle) {
    let (domain, anchor) = (engine.0.domain.clone(), &engine.0.anchor);
    if domain.unsent.peek(|count| *count > 0) {
        let sent = steps::operation::<_, Error, _>(anchor, async move |scope| {
            let sent = bounded(&scope, domain.unsent.when(|it| (*it == 0).then_some(()))).await;
            || sent
        });
        let _ = sent.detach().timeout(anchor.settings.config.limits.linger).wait();
    }
}

fn undecoded(outcome: Outcome, _: &Reactor) -> Result<Outcome> {
    if let Outcome::Failed(error) = outcome { Err(error) } else { Ok(outcome) }
}
