//! From an address to one of libfabric's offers.

use std::fmt::{self, Display};
use std::net::{IpAddr, SocketAddr};
use std::sync::atomic::{AtomicU64, Ordering};

use petasos_na::provider::{Endpoint, MERCURY, Reach, Role, Route};
use petasos_na::{Error, ErrorKind, Result};

use super::mercury::spelling;
use super::ofi::abi::{FI_PROTO_IB_UD, FI_PROTO_SHM};
use super::ofi::{Info, Kind, Library, Query, check_descriptors};
use super::{FabricConfig, profile, slingshot};
use crate::host;

/// What verbs adds to a device's name to make that of its datagram domain.
const DATAGRAM_SUFFIX: &str = "-dgram";

/// A provider of libfabric's and a kind of endpoint.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Scheme {
    provider: String,
    pub kind: Kind,
}

impl Scheme {
    fn parse(text: &str) -> Option<Self> {
        let (provider, kind) = match text {
            // rxm itself would give a closing connection's buffers to an endpoint that it has freed.
            "verbs+rc" | "ofi+verbs" | "ofi+verbs;ofi_rxm" => ("verbs", Kind::Connected),
            "verbs+ud" => ("verbs", Kind::Datagram),
            _ if let Some(rest) = text.strip_prefix(MERCURY) => {
                (rest.strip_prefix("ofi+")?, Kind::Mercury)
            }
            _ => match text.strip_prefix("ofi+")?.split_once('+') {
                Some((provider, "msg")) => (provider, Kind::Connected),
                Some(_) => return None,
                None => (&text["ofi+".len()..], Kind::Unconnected),
            },
        };
        (!provider.is_empty()).then(|| Self { provider: provider.to_owned(), kind })
    }

    /// The scheme that asks for the provider that libfabric calls `name`, if there is one.
    pub fn offered(name: &str, kind: Kind) -> Option<Self> {
        let scheme = Self { provider: name.split(';').next()?.to_owned(), kind };
        Self::parse(&scheme.to_string()).filter(|parsed| *parsed == scheme)
    }

    pub fn at(&self, location: impl Display) -> Endpoint {
        Endpoint::new(self.to_string(), location)
    }

    /// libfabric's offers, narrowed by the settings and by `narrow`. There is at least one.
    fn offers(
        &self,
        config: &FabricConfig,
        narrow: impl FnOnce(&mut Query<'_>),
    ) -> Result<Vec<Info>> {
        let library = Library::get().map_err(|error| error.context(format_args!("{self}://")))?;
        let auth_key = config.auth_key()?;
        let suffix = if self.kind == Kind::Datagram { DATAGRAM_SUFFIX } else { "" };
        let domain = config.domain.as_ref().map(|domain| format!("{domain}{suffix}"));
        let mut any = Query::new(&self.provider, self.kind);
        if self.kind == Kind::Mercury {
            any.protocol = spelling::protocol(&self.provider);
        }
        let mut query = Query { domain: domain.as_deref(), auth_key: &auth_key, ..any };
        narrow(&mut query);
        let mut found = query.run(library).unwrap_or_default();
        // Some providers overlook the domain in the hints.
        found.retain(|info| domain.as_ref().is_none_or(|domain| *domain == info.domain_name()));
        if !found.is_empty() {
            return Ok(found);
        }
        check_descriptors().map_err(|error| error.context(format_args!("{self}://")))?;
        let mut domains: Vec<_> = any.run(library).iter().flatten().map(domain_of).collect();
        domains.sort();
        domains.dedup();
        let Self { provider, .. } = self;
        if domains.is_empty() {
            let text = format!(
                "libfabric {} has no \"{provider}\" provider that serves {self}:// on this host; \
                 run \"petasos doctor\" to see its providers and the devices",
                library.version
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
        let (kind, wanted) = match (query.source, query.destination) {
            (Some(at), _) => (ErrorKind::InvalidInput, format!("has the address {}", at.ip())),
            (_, Some(to)) => (ErrorKind::Unreachable, format!("reaches {}", to.ip())),
            _ if auth_key.is_empty() => (ErrorKind::InvalidInput, "exists".to_owned()),
            _ => (ErrorKind::InvalidInput, "takes that auth_key".to_owned()),
        };
        let (named, domains) = (config.domain.as_ref(), domains.join(", "));
        let named = named.map(|name| format!(" named \"{name}\"")).unwrap_or_default();
        Err(Error::new(kind, format!("no {self} domain{named} {wanted}; this host has {domains}")))
    }
}

impl Display for Scheme {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.provider.as_str(), self.kind) {
            ("verbs", Kind::Connected) => f.write_str("verbs+rc"),
            ("verbs", Kind::Datagram) => f.write_str("verbs+ud"),
            (provider, Kind::Connected) => write!(f, "ofi+{provider}+msg"),
            (provider, Kind::Mercury) => write!(f, "{MERCURY}ofi+{provider}"),
            (provider, _) => write!(f, "ofi+{provider}"),
        }
    }
}

/// The name of an offer's domain, as [`FabricConfig::domain`] takes it.
pub(super) fn domain_of(info: &Info) -> String {
    let name = info.domain_name();
    let device = name.strip_suffix(DATAGRAM_SUFFIX);
    device.filter(|_| info.endpoint().protocol == FI_PROTO_IB_UD).unwrap_or(&name).to_owned()
}

/// Whether `scheme` is one of libfabric's.
pub(crate) fn handles(scheme: &str) -> bool {
    Scheme::parse(scheme).is_some()
}

fn scheme_of(endpoint: &Endpoint) -> Result<Scheme> {
    let mut scheme = Scheme::parse(endpoint.scheme()).ok_or_else(|| {
        let forms = "verbs+rc, verbs+ud, ofi+PROVIDER or ofi+PROVIDER+msg";
        Error::new(ErrorKind::Unsupported, format!("the scheme of {endpoint} is none of {forms}"))
    })?;
    if scheme.kind == Kind::Mercury {
        let library = Library::get().map_err(|error| error.context(format_args!("{scheme}://")))?;
        scheme.provider = spelling::provider(&scheme.provider, library.version)?.into();
    }
    Ok(scheme)
}

/// The routes for `endpoint`. Each one's instance says where on this host its provider binds.
pub(crate) fn resolve(
    endpoint: &Endpoint,
    role: Role,
    config: &FabricConfig,
) -> Result<Vec<Route>> {
    static LISTENERS: AtomicU64 = AtomicU64::new(0);
    let scheme = scheme_of(endpoint)?;
    let offers = scheme.offers(config, |_| {})?;
    let reach = match offers[0].endpoint().protocol {
        FI_PROTO_SHM => Reach::Host,
        _ if profile::is_stream(&offers[0]) => Reach::Stream,
        _ => Reach::Fabric,
    };
    let route = |location: &dyn Display, local: Option<SocketAddr>| {
        let local = local.map_or("-".to_owned(), |local| local.to_string());
        let mut instance = format!("{scheme} {local}");
        // An unconnected endpoint gets its name when it opens, so each listener needs its own.
        // Mercury's peers know an engine by that name, so there its calls share it where they can.
        if role == Role::Listen && !matches!(scheme.kind, Kind::Connected | Kind::Mercury) {
            instance += &format!(" {}", LISTENERS.fetch_add(1, Ordering::Relaxed));
        }
        Route { endpoint: scheme.at(location), instance, reach }
    };
    // Datagram endpoints have no IP address, but the connected ones of their device do.
    let (finder, offers) = match scheme.kind {
        Kind::Datagram => {
            let finder = Scheme { kind: Kind::Connected, ..scheme.clone() };
            let offers = finder.offers(config, |_| {})?;
            (finder, offers)
        }
        _ => (scheme.clone(), offers),
    };
    if !offers.iter().any(Info::is_ip) {
        let is_unnamed =
            reach == Reach::Host && role == Role::Listen && endpoint.location().is_empty();
        let name = is_unnamed.then(|| format!("{:016x}", super::random()));
        return Ok(vec![route(&name.as_deref().unwrap_or(endpoint.location()), None)]);
    }
    let (mut routes, mut failure) = (Vec::new(), None);
    let mut addresses = host::resolve(endpoint, role)?;
    // Mercury keeps to IPv4 unless it is told otherwise, and its link cannot try a second address.
    addresses.sort_by_key(|address| scheme.kind == Kind::Mercury && address.is_ipv6());
    for mut address in addresses {
        let local = if role == Role::Listen {
            let is_bare = endpoint.location().starts_with(':') || endpoint.location().is_empty();
            if is_bare || address.ip().is_unspecified() {
                address.set_ip(best_address(&offers, address, is_bare && reach == Reach::Stream)?);
            }
            let any_port = host::with_port(address, 0);
            let found = finder.offers(config, |query| query.source = Some(any_port));
            found.map(|_| if scheme.kind == Kind::Connected { any_port } else { address })
        } else {
            // verbs waits here for the neighbour to answer, and so need not under the engine's lock.
            finder.offers(config, |query| query.destination = Some(address)).and_then(|found| {
                match found.iter().find_map(Info::source_ip) {
                    Some(ip) if !host::needs_scope(ip) => Ok((ip, 0).into()),
                    _ => Ok(host::facing(address)?),
                }
            })
        };
        match local {
            Ok(local) => routes.push(route(&address, Some(local))),
            Err(error) => failure = failure.or(Some(error)),
        }
    }
    match failure {
        Some(error) if routes.is_empty() => Err(error),
        _ => Ok(routes),
    }
}

/// The route for another core's provider beside that of `route`: at the same address, and a free port.
pub(crate) fn beside(route: &Route) -> Result<Route> {
    let Site { scheme, local } = Site::of(route)?;
    let local = local.map_or("-".to_owned(), |local| host::with_port(local, 0).to_string());
    Ok(Route { instance: format!("{scheme} {local}"), ..route.clone() })
}

/// The address to listen at when the user named none: of the same family as `like` for choice.
fn best_address(offers: &[Info], like: SocketAddr, loopback: bool) -> Result<IpAddr> {
    let all = host::interfaces()?;
    let offered = offers.iter().filter_map(Info::source_ip).filter(|ip| !host::needs_scope(*ip));
    let best = offered.min_by_key(|ip| {
        let scope = all.iter().find(|it| it.ip == *ip).map(|it| it.scope());
        (ip.is_ipv4() != like.is_ipv4(), ip.is_loopback() != loopback, scope)
    });
    Ok(best.unwrap_or(like.ip()))
}

/// Where on this host a provider binds.
pub(super) struct Site {
    pub scheme: Scheme,
    pub local: Option<SocketAddr>,
}

impl Site {
    pub fn of(route: &Route) -> Result<Self> {
        let local = route.instance.split(' ').nth(1).and_then(|local| local.parse().ok());
        Ok(Self { scheme: scheme_of(&route.endpoint)?, local })
    }

    /// libfabric's best offer there.
    pub fn offer(&self, config: &FabricConfig) -> Result<Info> {
        if self.scheme.provider == slingshot::PROVIDER {
            let offers = self.scheme.offers(config, |_| {})?;
            let config = slingshot::complete(config, offers.iter().map(domain_of).collect())?;
            return Ok(self.scheme.offers(&config, |_| {})?.swap_remove(0));
        }
        if self.scheme.kind != Kind::Datagram {
            return Ok(self
                .scheme
                .offers(config, |query| query.source = self.local)?
                .swap_remove(0));
        }
        let scheme = Scheme { kind: Kind::Connected, ..self.scheme.clone() };
        let domain = Some(
            Self { scheme, local: self.local.map(|local| host::with_port(local, 0)) }
                .offer(config)?
                .domain_name(),
        );
        Ok(self.scheme.offers(&FabricConfig { domain, ..config.clone() }, |_| {})?.swap_remove(0))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_have_one_canonical_scheme() {
        for (text, canonical) in [
            ("ofi+verbs", Some("verbs+rc")),
            ("ofi+verbs+msg", Some("verbs+rc")),
            ("verbs+ud", Some("verbs+ud")),
            ("ofi+verbs;ofi_rxm", Some("verbs+rc")),
            ("ofi+tcp+msg", Some("ofi+tcp+msg")),
            ("ofi+cxi", Some("ofi+cxi")),
            ("ofi+tcp+rdm", None),
            ("ofi+", None),
            ("tcp", None),
        ] {
            assert_eq!(Scheme::parse(text).map(|scheme| scheme.to_string()).as_deref(), canonical);
        }
    }
}
