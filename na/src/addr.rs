//! Addresses as text: `scheme://location`, and comma-separated lists of those.

use std::fmt::{self, Display};
use std::net::IpAddr;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::error::{Error, ErrorKind, Result, printable};

/// The longest address, in bytes. One fits into the first frame of any link.
pub(crate) const MAX_ADDR_LEN: usize = 2048;
const MAX_ENDPOINTS: usize = 32;

/// One way to reach an engine. Only a transport knows what its location means.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Endpoint {
    scheme: String,
    location: String,
}

impl Endpoint {
    /// The endpoint `scheme://location`. A location is printable ASCII without spaces or commas.
    pub fn new(scheme: impl Into<String>, location: impl Display) -> Self {
        Self { scheme: scheme.into(), location: location.to_string() }
    }

    /// The part before `://`, in lower case.
    pub fn scheme(&self) -> &str {
        &self.scheme
    }

    /// The part after `://`, which is empty for a bare scheme.
    pub fn location(&self) -> &str {
        &self.location
    }

    /// The scheme and port, and the IP address without its scope, if it has those.
    fn socket(&self) -> Option<((&str, &str), IpAddr)> {
        let (host, port) = self.location.rsplit_once(':')?;
        let ip = host.trim_start_matches('[').split(['%', ']']).next()?.parse().ok()?;
        Some(((&self.scheme, port), ip))
    }

    fn is_in(&self, addr: &Addr) -> bool {
        addr.0
            .iter()
            .any(|it| it == self || it.socket().is_some_and(|it| Some(it) == self.socket()))
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let (scheme, location) = text.split_once("://").unwrap_or((text, ""));
        let (scheme, location) = (scheme.trim(), location.trim().trim_end_matches('/'));
        let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+;_-".contains(c);
        if !scheme.starts_with(|c: char| c.is_ascii_alphabetic()) || !scheme.chars().all(in_scheme)
        {
            return Err("it must begin with a scheme, as in tcp://HOST:PORT or shm://NAME");
        }
        if !location.chars().all(|c| c.is_ascii_graphic()) {
            return Err("it has a space or a character that is not ASCII after the scheme");
        }
        Ok(Self::new(scheme.to_ascii_lowercase(), location))
    }
}

impl Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}://{}", self.scheme, self.location)
    }
}

/// Where an engine can be reached: one endpoint such as `tcp://10.0.0.7:4100`, or a
/// comma-separated list of which a client takes the fastest that works.
///
/// It converts to and from text, and is serialized as that text. The address of an engine that
/// does not listen is empty.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub struct Addr(Arc<[Endpoint]>);

impl Addr {
    /// Whether this is the address of an engine that does not listen.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each endpoint of the list, as an address of its own.
    pub fn split(&self) -> impl Iterator<Item = Addr> {
        self.0.iter().map(|endpoint| Self([endpoint.clone()].into()))
    }
}

/// The endpoints of `addr`.
pub fn endpoints(addr: &Addr) -> &[Endpoint] {
    &addr.0
}

/// The address made of `endpoints`, which is an error if a peer could not parse it.
pub fn addr_of(endpoints: impl IntoIterator<Item = Endpoint>) -> Result<Addr> {
    Addr(endpoints.into_iter().collect()).to_string().parse()
}

/// The address of an engine, from what each of its listeners advertises. If that is too much for
/// one address, each keeps its best.
pub fn addr_of_listeners(listeners: Vec<Vec<Endpoint>>) -> Result<Addr> {
    let count = |each: usize| listeners.iter().map(|it| it.len().min(each)).sum::<usize>();
    let each = (1..=MAX_ENDPOINTS).rfind(|each| count(*each) <= MAX_ENDPOINTS).unwrap_or(1);
    addr_of(listeners.into_iter().flat_map(|it| it.into_iter().take(each)))
}

/// Checks that the engine which answered at `used`, and says that it is `claimed`, is the one that
/// `dialed` means.
///
/// Every host may have its own `shm://store`. So if `used` is such a name, `global` has the resolved
/// endpoints of `dialed` that reach beyond this host, and the engine must have one of those too.
///
/// Two hosts may also have the same private IP address. They differ in their other addresses at
/// that port: each list has one that the other lacks. An engine that has only gained or lost
/// addresses passes, as does one behind NAT, which does not know the address that was used.
pub fn confirm(dialed: &Addr, used: &Endpoint, global: &[&Endpoint], claimed: &Addr) -> Result<()> {
    let is_disputed = |shared: &Endpoint| {
        let Some((port, _)) = shared.socket() else { return false };
        let at_port = |it: &&Endpoint| it.socket().is_some_and(|(other, _)| other == port);
        let has_more = |one: &Addr, other| one.0.iter().filter(at_port).any(|it| !it.is_in(other));
        has_more(dialed, claimed) && has_more(claimed, dialed)
    };
    let text = match global {
        [] if used.is_in(claimed) && is_disputed(used) => format!(
            "another engine, {claimed}, has that IP address too; if it is the one meant, use its address"
        ),
        [_, ..] if !global.iter().any(|it| it.is_in(claimed) && !is_disputed(it)) => {
            "another engine has that name here".into()
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::Unreachable, text))
}

impl FromStr for Addr {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let invalid = |reason: &str| {
            let shown = printable(&text.as_bytes()[..text.len().min(200)]);
            Error::new(ErrorKind::InvalidInput, format!("\"{shown}\" is not an address: {reason}"))
        };
        let too_long = || invalid(&format!("it is longer than {MAX_ADDR_LEN} bytes"));
        if text.len() > MAX_ADDR_LEN {
            return Err(too_long());
        }
        let parts = text.trim_start_matches('\u{feff}').split(',').map(str::trim);
        let list = parts.filter(|part| !part.is_empty()).map(Endpoint::parse);
        let list = list.collect::<Result<Arc<[_]>, _>>().map_err(invalid)?;
        if list.len() > MAX_ENDPOINTS {
            return Err(invalid(&format!("it lists more than {MAX_ENDPOINTS} endpoints")));
        }
        // A bare scheme grows as it is written out, and a peer must be able to read that.
        let addr = Self(list);
        if addr.to_string().len() > MAX_ADDR_LEN { Err(too_long()) } else { Ok(addr) }
    }
}

impl Display for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.0.iter().map(Endpoint::to_string).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Debug for Addr {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Addr({self})")
    }
}

impl Serialize for Addr {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&self.to_string())
    }
}

impl<'de> Deserialize<'de> for Addr {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

/// An [`Addr`], or text that holds one.
pub trait ToAddr {
    /// The address, or an error that says what is wrong with the text.
    fn to_addr(&self) -> Result<Addr>;
}

impl ToAddr for Addr {
    fn to_addr(&self) -> Result<Addr> {
        Ok(self.clone())
    }
}

impl ToAddr for str {
    fn to_addr(&self) -> Result<Addr> {
        self.parse()
    }
}

impl ToAddr for String {
    fn to_addr(&self) -> Result<Addr> {
        self.parse()
    }
}

impl<T: ToAddr + ?Sized> ToAddr for &T {
    fn to_addr(&self) -> Result<Addr> {
        (**self).to_addr()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn clean(text: &str) -> String {
        text.parse::<Addr>().unwrap().to_string()
    }

    /// Whether a client of `dialed` accepts `claimed` at the endpoint with the index `used`.
    fn accepts(dialed: &str, used: usize, claimed: &str) -> bool {
        let dialed: Addr = dialed.parse().unwrap();
        let (used, is_local) = (&dialed.0[used], |it: &Endpoint| it.scheme == "shm");
        let global: Vec<_> = dialed.0.iter().filter(|it| is_local(used) && !is_local(it)).collect();
        confirm(&dialed, used, &global, &claimed.parse().unwrap()).is_ok()
    }

    #[test]
    fn engine_that_shares_only_names_and_private_addresses_is_refused() {
        let meant = "shm://a,tcp://10.0.0.1:7,tcp://172.17.0.1:7,tcp://[fe80::1%4]:7";
        let other = "shm://a,tcp://10.0.0.2:7,tcp://172.17.0.1:7,tcp://[fe80::1]:7";
        assert_eq!([0, 2, 3].map(|used| accepts(meant, used, other)), [false; 3]);
        assert_eq!([0, 1, 2, 3].map(|used| accepts(meant, used, meant)), [true; 4]);
        assert!(accepts("shm://a,tcp://[fe80::1%4]:7", 0, "shm://a,tcp://[fe80::1]:7"));
    }

    #[test]
    fn restarted_or_translated_engine_is_accepted() {
        let two = "tcp://10.0.0.1:7,tcp://10.1.0.1:7";
        for (dialed, claimed) in [
            ("tcp://10.0.0.1:7", two),
            (two, "tcp://10.0.0.1:7"),
            (two, "tcp://172.17.0.2:7"),
            ("tcp://10.0.0.1:7,tcp://node7:7", two),
            ("tcp://192.0.2.1:7,tcp://10.0.0.1:7", two),
            (
                "tcp://10.0.0.1:7,tcp://10.1.0.1:8,shm://a",
                "tcp://10.0.0.1:7,tcp://10.1.0.1:9,shm://b",
            ),
        ] {
            assert!(accepts(dialed, 0, claimed), "{dialed} refused {claimed}");
        }
    }

    #[test]
    fn listeners_that_advertise_too_much_each_keep_their_best() {
        let listener =
            |port| (0..8).map(|rank| Endpoint::new("tcp", format!("h{rank}:{port}"))).collect();
        let addr = addr_of_listeners((0..10).map(listener).collect()).unwrap();
        assert_eq!((addr.0.len(), addr.0[29].location()), (30, "h2:9"));
    }

    #[test]
    fn ipv6_survives_text_and_back() {
        assert_eq!(clean("tcp://[::1]:4100"), "tcp://[::1]:4100");
    }

    #[test]
    fn capitals_spaces_and_bare_schemes_are_tidied() {
        assert_eq!(clean("\u{feff} TCP://host:1/ , shm,\r\n"), "tcp://host:1,shm://");
    }

    #[test]
    fn bad_text_is_refused_with_the_reason() {
        for (text, reason) in [
            ("127.0.0.1:80", "begin with a scheme"),
            ("localhost:80", "begin with a scheme"),
            ("tcp://a b:1", "has a space"),
            (&"tcp,".repeat(33), "more than 32"),
            (&"x".repeat(3000), "longer than 2048"),
            (&"x".repeat(2047), "longer than 2048"),
        ] {
            let error = text.parse::<Addr>().unwrap_err();
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(reason), "{error}");
        }
    }
}
