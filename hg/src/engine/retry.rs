//! Calls that first find their server, or that try again until their deadline.

use std::future::pending;
use std::time::Duration;

use petasos_na::provider::ErrorExt;
use petasos_na::{Error, ErrorKind, Payload, Result, log};

use super::Peer;
use crate::reactor::Reactor;
use crate::reactor::state::{Outcome, Outgoing};
use crate::steps::sleep;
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
        let error = error.context(format_args!("call \"{}\" failed", call.name)).with_fate(false);
        if call.one_way {
            log!(warn, %error, "a one-way call was lost");
        }
        error
    };
    let mut payload = Payload::default();
    payload.append(&call.payload).map_err(not_sent)?;
    let copy = Outgoing { payload, offers: call.offers.clone(), ..*call };
    let (Some(locator), Some(engine)) = (&peer.locator, &peer.engine) else {
        return peer.once(copy, undecoded).within(scope).await;
    };
    let (found, turn) = locator.find(engine, scope).await.map_err(not_sent)?;
    let reply = found.once(copy, undecoded).within(scope).start();
    drop(turn);
    let follow = async {
        // If the scope ends, the call says so.
        let _ = locator.follow(&found, engine, scope).await;
        pending().await
    };
    race(reply, follow).await
}

fn undecoded(outcome: Outcome, _: &Reactor) -> Result<Outcome> {
    if let Outcome::Failed(error) = outcome { Err(error) } else { Ok(outcome) }
}
