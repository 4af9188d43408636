//! The table from address scheme to provider.

use std::net::SocketAddr;

use petasos_na::provider::{Endpoint, Provider, Reach, Role, Route, Transports, is_mercury};
use petasos_na::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::fabric::{self, FabricConfig, MercuryConfig};
use crate::gni::{self, GniConfig};
use crate::loopback::{self, Loopback};
use crate::shm::{self, Shm, ShmConfig};
use crate::{host, sim, tcp::Tcp, udp};

/// The schemes that an error suggests.
const SCHEMES: &[&str] = &[
    "shm",
    "tcp",
    "udp",
    "verbs+rc",
    "verbs+ud",
    "ofi+tcp",
    "ofi+shm",
    "gni+shm",
    "gni+tcp",
    "sim",
    "mercury+ofi+tcp",
    "mercury+ofi+verbs",
];

/// The settings of each transport that has any.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct TransportConfig {
    /// `shm://`.
    pub shm: ShmConfig,
    /// `verbs+rc://`, `verbs+ud://` and `ofi+PROVIDER://`.
    pub fabric: FabricConfig,
    /// `gni+shm://` and `gni+tcp://`.
    pub gni: GniConfig,
    /// `mercury+ofi+PROVIDER://`.
    pub mercury: MercuryConfig,
}

/// Every transport that Petasos has.
#[derive(Debug)]
pub struct Table {
    config: TransportConfig,
    spinning: bool,
    bulk_window: u64,
    has_secret: bool,
}

impl Table {
    /// The table, with these settings. Some transports can make use of an engine that is always
    /// `spinning`, and some size their buffers by its `bulk_window`.
    pub fn new(config: TransportConfig, spinning: bool, bulk_window: u64) -> Self {
        Self { config, spinning, bulk_window, has_secret: false }
    }

    /// The same, for an engine that may have a secret.
    pub fn with_secret(self, has_secret: bool) -> Self {
        Self { has_secret, ..self }
    }

    /// The routes on the endpoint's own transport.
    fn routes(&self, endpoint: &Endpoint, role: Role) -> Result<Vec<Route>> {
        let over_ip = |scheme, reach| {
            let addresses = host::resolve(endpoint, role)?.into_iter();
            Ok(addresses.map(|address: SocketAddr| route(scheme, address, reach)).collect())
        };
        match endpoint.scheme() {
            "tcp" => over_ip("tcp", Reach::Stream),
            "udp" => over_ip("udp", Reach::Datagram),
            "shm" | "sm" | "na+sm" => {
                Ok(vec![route("shm", shm::name(endpoint, role)?, Reach::Host)])
            }
            scheme if fabric::handles(scheme) => {
                if is_mercury(endpoint) {
                    self.config.mercury.check(self.has_secret)?;
                }
                fabric::resolve(endpoint, role, &self.config.fabric)
            }
            "gni+tcp" => over_ip("gni+tcp", Reach::Stream),
            "gni+shm" => Ok(vec![route("gni+shm", shm::name(endpoint, role)?, Reach::Host)]),
            sim::SCHEME => sim::resolve(endpoint, role),
            _ if is_mercury(endpoint) => {
                let text =
                    "Mercury's protocol is spoken only over libfabric, as in mercury+ofi+tcp://";
                Err(Error::new(ErrorKind::Unsupported, text))
            }
            _ => Err(unknown_scheme(endpoint)),
        }
    }
}

impl Transports for Table {
    fn resolve(&self, endpoint: &Endpoint, role: Role) -> Result<Vec<Route>> {
        let mut routes = self.routes(endpoint, role)?;
        if role == Role::Listen {
            routes.truncate(1);
        }
        if let Some(name) = routes.first().and_then(|route| fabric::bypass(&route.endpoint)) {
            routes.insert(0, route("shm", name, Reach::Host));
        }
        Ok(routes)
    }

    fn advertise(&self, asked: &Endpoint, bound: Endpoint) -> Result<Vec<Endpoint>> {
        // Clients work a bypass out for themselves.
        let is_bypass = bound.scheme() == "shm" && fabric::handles(asked.scheme());
        if is_bypass { Ok(Vec::new()) } else { host::advertise(asked, bound) }
    }

    fn open(&self, route: &Route) -> Result<Box<dyn Provider>> {
        Ok(match route.endpoint.scheme() {
            loopback::SCHEME => Box::new(Loopback::default()),
            "tcp" => Box::new(Tcp::new()?),
            "udp" => udp::open()?,
            "shm" => Box::new(Shm::new(&self.config.shm)?.spinning(self.spinning)),
            scheme if fabric::handles(scheme) => fabric::open(
                route,
                (&self.config.fabric, &self.config.mercury),
                self.spinning,
                self.bulk_window,
            )?,
            "gni+tcp" => gni::over_frames(Box::new(Tcp::new()?), self.config.gni.bounce_buffers)?,
            "gni+shm" => {
                gni::over_shm(Shm::new(&self.config.shm)?, self.config.gni.bounce_buffers)?
            }
            sim::SCHEME => sim::open()?,
            _ => return Err(unknown_scheme(&route.endpoint)),
        })
    }

    fn open_beside(&self, route: &Route) -> Result<Box<dyn Provider>> {
        let is_fabric = fabric::handles(route.endpoint.scheme());
        self.open(&if is_fabric { fabric::beside(route)? } else { route.clone() })
    }

    fn loopback(&self) -> Route {
        loopback::route()
    }
}

pub(crate) fn route(scheme: &str, location: impl std::fmt::Display, reach: Reach) -> Route {
    Route { endpoint: Endpoint::new(scheme, location), instance: scheme.into(), reach }
}

/// Where to listen to be reached by whoever can reach `target`: the same transport, on the address
/// of this host that faces it, with a free port or name.
pub fn return_endpoint(table: &Table, target: &Endpoint) -> Result<Endpoint> {
    let routes = table.routes(target, Role::Connect)?;
    let target = routes.first().map_or(target, |route| &route.endpoint);
    Ok(match host::numeric(target) {
        Ok(address) => {
            Endpoint::new(target.scheme(), SocketAddr::new(host::facing(address)?.ip(), 0))
        }
        Err(_) => Endpoint::new(target.scheme(), ""),
    })
}

fn unknown_scheme(endpoint: &Endpoint) -> Error {
    let scheme = endpoint.scheme();
    let hint = match closest(scheme, SCHEMES.iter().copied()) {
        Some(closest) => format!("did you mean {closest}://?"),
        None => format!("use one of {}", SCHEMES.join(", ")),
    };
    Error::new(ErrorKind::InvalidInput, format!("\"{scheme}\" is not a transport; {hint}"))
}

/// The one of `known` that `typed` is probably a slip for.
fn closest<'a>(typed: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.into_iter().map(|name| (strsim::damerau_levenshtein(typed, name), name));
    scored.min().filter(|(distance, name)| *distance <= 1 + name.len() / 4).map(|(_, name)| name)
}
