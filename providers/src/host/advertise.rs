//! What a listener tells its peers.

use std::fs;
use std::net::{IpAddr, SocketAddr};

use petasos_na::Result;
use petasos_na::provider::Endpoint;

use super::interfaces::{Interface, Scope, interfaces};
use super::location::{self, Host};

/// The most addresses for one wildcard. A client may wait for each that it cannot reach.
const MAX_ADDRESSES: usize = 8;

/// The endpoints to hand out, best first, for a listener that was `asked` for and is now `bound`.
pub(crate) fn advertise(asked: &Endpoint, bound: Endpoint) -> Result<Vec<Endpoint>> {
    let (Ok(at), Ok((host, _))) = (super::numeric(&bound), location::parse(asked.location()))
    else {
        return Ok(vec![bound]);
    };
    if at.ip().is_loopback() && host.means_loopback() {
        return Ok(vec![bound]);
    }
    let (all, mut ips) = match at.ip() {
        any if any.is_unspecified() => {
            let only = fs::read("/proc/sys/net/ipv6/bindv6only").is_ok_and(|it| it == b"1\n");
            let all = interfaces()?;
            let ips = behind_wildcard(&all, any, only);
            (all, ips)
        }
        ip => (interfaces().unwrap_or_default(), vec![ip]),
    };
    ips.extend(ips.is_empty().then_some(at.ip()));
    if let Some(flaw) = flaw(&all, ips[0]) {
        let cure = "to serve them, listen at an interface or a network, as in tcp://eth0";
        let ip = ips[0];
        petasos_na::log!(warn, "other hosts cannot reach {asked}: {ip} is {flaw}; {cure}");
    }
    Ok(match host {
        // An interface's number means nothing on another host, so only one that was typed is told.
        Host::Ip(_, Some(scope)) if scope.parse::<u32>().is_ok() => vec![bound],
        _ => {
            let endpoint = |ip| Endpoint::new(bound.scheme(), SocketAddr::new(ip, at.port()));
            ips.into_iter().map(endpoint).collect()
        }
    })
}

/// The addresses with the widest scope among those at which a socket bound to `any` listens.
pub(super) fn behind_wildcard(all: &[Interface], any: IpAddr, ipv6_only: bool) -> Vec<IpAddr> {
    let is_foreign = |it: &Interface| it.ip.is_ipv4() != any.is_ipv4();
    let takes_both = any.is_ipv6() && !ipv6_only;
    let mut found: Vec<_> = all.iter().filter(|it| takes_both || !is_foreign(it)).collect();
    found.sort_by_key(|it| (it.rank(), is_foreign(it)));
    let widest = found.iter().take_while(|it| it.scope() == found[0].scope());
    widest.take(MAX_ADDRESSES).map(|it| it.ip).collect()
}

/// Why no other host can use `ip`, if none can.
pub(super) fn flaw(all: &[Interface], ip: IpAddr) -> Option<String> {
    if ip.is_loopback() {
        return Some("a loopback address".into());
    }
    let own = all.iter().find(|it| it.ip == ip)?;
    match own.scope() {
        Scope::NoCarrier => Some(format!("on {}, whose link is down", own.name)),
        Scope::Guests => Some(format!("on {}, a bridge for this host's guests", own.name)),
        _ => None,
    }
}
