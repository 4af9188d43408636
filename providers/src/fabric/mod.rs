//! Transports over libfabric: verbs, and any other reliable provider.
//!
//! A [`port`] carries each connection's frames as a stream of messages, and moves its one-sided
//! transfers. [`connected`] and [`unconnected`] make connections for the two kinds of reliable
//! endpoint. [`mercury`] carries another protocol's messages. [`ofi`] is the only module that calls libfabric.

mod addresses;
mod alarm;
mod buffers;
mod connected;
mod contexts;
mod device;
mod explain;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
#[cfg(test)]
mod golden;
mod knock;
mod mercury;
mod names;
mod ofi;
mod order;
mod outbox;
mod port;
mod profile;
mod rdma;
mod registered;
mod route;
mod shm;
mod slingshot;
#[cfg(test)]
mod tests;
mod ud;
mod unconnected;
mod wire;

use std::fmt;

use petasos_na::provider::{Provider, Route};
use petasos_na::signal::without_signals;
use petasos_na::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

pub use self::mercury::MercuryConfig;
pub use self::mercury::spelling::read_name as read_mercury_name;
use self::ofi::{Kind, Library, Query};
use self::route::{Scheme, Site};
pub(crate) use self::route::{beside, handles, resolve};
pub(crate) use self::shm::bypass;
use crate::datagram::Reliable;
use crate::random::random;

/// Settings for the transports that go through libfabric.
#[derive(Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct FabricConfig {
    /// The domain to use, as `fi_info` names it: `mlx5_0`, `cxi0`. By default the address decides.
    pub domain: Option<String>,
    /// The domain's authorization key, in hexadecimal, for providers that have them.
    pub auth_key: Option<String>,
    /// On Slingshot, which of the networks in `SLINGSHOT_VNIS` to use, counting from 0. A service and
    /// clients that are different job steps need the one that the whole job shares.
    pub vni_index: Option<usize>,
}

impl FabricConfig {
    fn auth_key(&self) -> Result<Vec<u8>> {
        names::from_hex(self.auth_key.as_deref().unwrap_or_default()).ok_or_else(|| {
            let text = "the fabric's auth_key must be an even number of hexadecimal digits";
            Error::new(ErrorKind::InvalidInput, text)
        })
    }
}

impl fmt::Debug for FabricConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let auth_key = self.auth_key.as_ref().map(|_| "hidden");
        let mut fields = f.debug_struct("FabricConfig");
        fields.field("domain", &self.domain).field("auth_key", &auth_key);
        fields.field("vni_index", &self.vni_index).finish()
    }
}

/// What the system's libfabric offers.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FabricReport {
    /// Its version, such as `1.17`.
    pub version: String,
    /// One entry for each address scheme that it can serve here.
    pub providers: Vec<FabricProvider>,
}

/// A provider of libfabric's, and how to address it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FabricProvider {
    /// The address scheme, such as `verbs+rc`.
    pub scheme: String,
    /// libfabric's name for it, such as `tcp;ofi_rxm`.
    pub name: String,
    /// The values that [`FabricConfig::domain`] may take.
    pub domains: Vec<String>,
}

/// Loads libfabric and asks what it offers. The error says what to install.
pub fn fabric_report() -> Result<FabricReport> {
    let library = Library::get()?;
    let mut providers = Vec::<FabricProvider>::new();
    for kind in [Kind::Connected, Kind::Datagram, Kind::Unconnected] {
        for info in Query::new("", kind).run(library).unwrap_or_default() {
            let (name, domain) = (info.provider_name(), route::domain_of(&info));
            let Some(scheme) = Scheme::offered(&name, kind) else { continue };
            let scheme = scheme.to_string();
            match providers.iter_mut().find(|known| known.scheme == scheme) {
                Some(known) if known.domains.contains(&domain) => {}
                Some(known) => known.domains.push(domain),
                None => providers.push(FabricProvider { scheme, name, domains: vec![domain] }),
            }
        }
    }
    Ok(FabricReport { version: library.version.to_string(), providers })
}

/// Opens the provider for a route from [`resolve`].
pub(crate) fn open(
    route: &Route,
    (config, mercury): (&FabricConfig, &MercuryConfig),
    spinning: bool,
    window: u64,
) -> Result<Box<dyn Provider>> {
    let site = Site::of(route)?;
    let mut info = site.offer(config)?;
    info.polled = spinning;
    // The shm provider sizes a file, which `ulimit -f` may forbid.
    without_signals(|| {
        Ok(match (site.scheme.kind, site.local) {
            (Kind::Connected, _) => {
                Box::new(connected::open(site.scheme, info)?.with_window(window))
                    as Box<dyn Provider>
            }
            (Kind::Mercury, _) => {
                Box::new(mercury::Carrier::open(site.scheme, info, mercury, window)?)
            }
            (Kind::Datagram, Some(at)) => {
                Box::new(Reliable::new(ud::Ud::open(site.scheme, info, at)?))
            }
            _ => Box::new(unconnected::open(site.scheme, info)?.with_window(window)),
        })
    })
}
