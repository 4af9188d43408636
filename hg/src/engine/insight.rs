//! Putting an engine's status together, and who may see how much of it.

use std::cmp::Reverse;
use std::net::SocketAddr;

use petasos_bulk::WeakStock;
use petasos_na::Result;

use super::{EngineHandle, RpcStats};
use crate::config::Config;
use crate::session::PeerInfo;
use crate::status::{
    Audience, CallStatus, MAX_LISTED, PING, PeerStatus, PoolStatus, Queues, RpcStatus, STATUS,
    Status,
};

/// Registers the handlers that every engine has.
pub(super) fn serve(engine: &EngineHandle) -> Result<()> {
    engine.register(PING, async |_, ()| Ok(()))?;
    engine.register(STATUS, async |call, ()| {
        let config = &call.engine().0.anchor.settings.config;
        Ok(status(call.engine(), may_see_clients(call.caller(), config)))
    })
}

fn may_see_clients(asker: &PeerInfo, config: &Config) -> bool {
    let is_owner =
        asker.transport() == "self" || asker.uid() == Some(rustix::process::geteuid().as_raw());
    // On other transports, the peer itself says where it is.
    let from_loopback = matches!(asker.transport(), "tcp" | "udp")
        && (asker.remote.location().parse::<SocketAddr>())
            .is_ok_and(|from| from.ip().to_canonical().is_loopback());
    config.secret_file.is_some()
        || match config.status_audience.unwrap_or(Audience::Owner) {
            Audience::Owner => is_owner,
            Audience::Loopback => is_owner || asker.uid().is_some() || from_loopback,
            Audience::Everyone => true,
        }
}

pub(super) fn status(engine: &EngineHandle, with_clients: bool) -> Status {
    let (domain, stats) = (&engine.0, engine.stats());
    let config = &domain.anchor.settings.config;
    let (places, workers) = (config.limits.max_calls as u64, config.workers as u64);
    let mut queues = Queues { places, workers, ..Queues::default() };
    for guard in domain.anchors.iter().filter_map(|anchor| anchor.peek().ok()) {
        guard.state.add_queues(&mut queues);
    }
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        uptime_seconds: (domain.anchor.now() - domain.built).as_secs_f64(),
        cores: domain.anchors.len() as u64,
        counters: stats.counters,
        queues,
        rpcs: stats.rpcs.into_iter().map(rpc).collect(),
        pools: pools(engine),
        peers: with_clients.then(|| peers(engine)),
        calls: with_clients.then(|| calls(engine)),
    }
}

fn rpc(
    RpcStats { name, service, version, calls, errors, mean, p50, p99, .. }: RpcStats,
) -> RpcStatus {
    let [mean_seconds, p50_seconds, p99_seconds] = [mean, p50, p99].map(|it| it.as_secs_f64());
    RpcStatus {
        name: name.into(),
        service,
        version,
        calls,
        errors,
        mean_seconds,
        p50_seconds,
        p99_seconds,
    }
}

fn pools(engine: &EngineHandle) -> Vec<PoolStatus> {
    let pools = engine.0.attached(|attached| Ok(attached.pools.clone())).unwrap_or_default();
    let listed = pools.iter().filter_map(WeakStock::upgrade).map(|stock| {
        let (count, size) = stock.shape();
        let [buffer_size, count, available, waiting] =
            [size, count, stock.available(), stock.waiters()].map(|it| it as u64);
        PoolStatus { buffer_size, count, available, waiting }
    });
    listed.collect()
}

fn peers(engine: &EngineHandle) -> Vec<PeerStatus> {
    let cores =
        engine.0.anchors.iter().filter_map(|anchor| Some(anchor.peek().ok()?.state.peers()));
    let mut peers: Vec<_> = cores.flatten().collect();
    peers.sort_unstable_by_key(|(peer, serving)| (Reverse(*serving), peer.id()));
    let listed = peers.into_iter().take(MAX_LISTED).map(|(peer, serving)| PeerStatus {
        id: peer.id().number(),
        remote: peer.to_string(),
        uid: peer.uid(),
        serving: serving as u64,
    });
    listed.collect()
}

fn calls(engine: &EngineHandle) -> Vec<CallStatus> {
    let (now, domain) = (engine.0.anchor.now(), &engine.0.domain);
    let cores = domain.underway.iter().filter(|_| engine.0.anchor.check_process().is_ok());
    let mut calls: Vec<_> = cores.flat_map(|underway| underway.oldest(now)).collect();
    calls.sort_by(|first, second| second.age_seconds.total_cmp(&first.age_seconds));
    calls.truncate(MAX_LISTED);
    calls
}

#[cfg(test)]
mod tests {
    use petasos_bulk::LinkId;
    use petasos_na::provider::{Credentials, Endpoint};
    use petasos_na::table::Table;

    use super::*;

    #[test]
    fn each_audience_takes_in_the_last_and_a_secret_takes_in_all() {
        let own = rustix::process::geteuid().as_raw();
        let askers = [
            ("self", "", None),
            ("shm", "pid-7", Some(own)),
            ("shm", "pid-7", Some(own + 1)),
            ("tcp", "127.0.0.1:4100", None),
            ("udp", "[::1]:4100", None),
            ("tcp", "[::ffff:127.0.0.2]:4100", None),
            ("tcp", "192.0.2.1:4100", None),
            ("ofi+tcp", "127.0.0.1:4100", None),
        ];
        let askers = askers.map(|(scheme, location, uid)| PeerInfo {
            link: Table::<LinkId, ()>::default().insert(()),
            incarnation: 0,
            sees_every_transfer: false,
            addr: Default::default(),
            remote: Endpoint::new(scheme, location),
            credentials: uid.map(|uid| Credentials { uid, pid: 7 }),
        });
        for (status_audience, secret, admitted) in [
            (None, None, 2),
            (Some(Audience::Owner), None, 2),
            (Some(Audience::Loopback), None, 6),
            (Some(Audience::Everyone), None, 8),
            (None, Some("secret".into()), 8),
        ] {
            let config = Config { status_audience, secret_file: secret, ..Config::default() };
            let seen = askers.each_ref().map(|asker| may_see_clients(asker, &config));
            assert_eq!(seen, std::array::from_fn(|index| index < admitted), "{status_audience:?}");
        }
    }
}
