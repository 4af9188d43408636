//! The handlers of an engine, by RPC.

use std::collections::BTreeMap;
use std::sync::Arc;

use petasos_na::engine::Request;

use crate::answer::Serving;
use crate::rpc::Header;
use crate::stats::Tally;
use crate::{Error, ErrorKind, Result, RpcStats};

/// Starts a call. It must see that the call is answered, whatever happens.
pub(crate) type Handler = Box<dyn Fn(&mut Serving<'_>, Request) + Send + Sync>;

pub(crate) struct Entry {
    pub name: &'static str,
    pub header: Header,
    pub tally: Tally,
    pub handler: Handler,
}

#[derive(Default)]
pub(crate) struct Registry(BTreeMap<Header, Arc<Entry>>);

impl Registry {
    pub fn insert(&mut self, entry: &Arc<Entry>) -> Result<()> {
        let Entry { name, header, .. } = **entry;
        let taken = |text| Err(Error::new(ErrorKind::AlreadyExists, text));
        if let Some(other) = self.with_id(header).find(|other| other.name != name) {
            return taken(format!(
                "\"{name}\" and \"{}\" have the same hash; rename one",
                other.name
            ));
        }
        if self.0.contains_key(&header) {
            return taken(format!(
                "\"{name}\" is already registered; unregister it, or use another service id"
            ));
        }
        self.0.insert(header, entry.clone());
        Ok(())
    }

    pub fn remove(&mut self, name: &str, header: Header) -> Result<Arc<Entry>> {
        let removed = self.0.extract_if(header..=header, |_, entry| entry.name == name).next();
        let missing = || Error::new(ErrorKind::UnknownRpc, format!("\"{name}\" is not registered"));
        removed.map(|(_, entry)| entry).ok_or_else(missing)
    }

    /// The handler for a request, or the error for its caller.
    pub fn find(&self, header: Header) -> Result<Arc<Entry>> {
        self.0.get(&header).cloned().ok_or_else(|| {
            let Header { service, version, .. } = header;
            let versions = self.with_id(header).filter(|entry| entry.header.service == service);
            let versions: Vec<_> = versions.map(|entry| entry.header.version.to_string()).collect();
            if !versions.is_empty() {
                let text = format!(
                    "the caller has version {version} of it, and the peer version {}",
                    versions.join(" or ")
                );
                Error::new(ErrorKind::VersionMismatch, text)
            } else if service != 0 || self.with_id(header).next().is_some() {
                Error::new(
                    ErrorKind::UnknownRpc,
                    format!("the peer has no handler for it in service {service}"),
                )
            } else {
                Error::new(ErrorKind::UnknownRpc, "the peer has no handler for it")
            }
        })
    }

    fn with_id(&self, header: Header) -> impl Iterator<Item = &Arc<Entry>> {
        let first = Header { service: 0.into(), version: 0.into(), ..header };
        self.0
            .range(first..)
            .map(|(_, entry)| entry)
            .take_while(move |entry| entry.header.id == header.id)
    }

    pub fn stats(&self) -> Vec<RpcStats> {
        let mut all: Vec<_> =
            self.0.values().map(|it| it.tally.snapshot(it.name, it.header)).collect();
        all.sort_by_key(|stats| (stats.name, stats.service, stats.version));
        all
    }
}
