//! The handlers of an engine, by RPC.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex, TryLockError};

use petasos_na::{Error, ErrorKind, Result, catch};

use super::run::Run;
use super::stats::{RpcStats, Sampler, Tally};
use crate::dialect::Alias;
use crate::mutex::lock;
use crate::reactor::state::Request;
use crate::rpc::{Header, Rpc};

/// Whether it is one of the library's own RPCs.
fn is_built_in(name: &str) -> bool {
    ["petasos.engine.", "petasos.group.", "petasos.stream."].iter().any(|it| name.starts_with(it))
}

/// Starts the calls at the front of the requests, by [`Run::each`].
pub(super) type Handler = Box<dyn FnMut(&mut Run<'_>, &mut [Request]) + Send>;

/// One core's copy of a handler. It has its cache lines to itself.
#[repr(align(128))]
pub(super) struct Entry {
    pub name: &'static str,
    pub header: Header,
    /// How Mercury's peers call it. They cannot call the library's own.
    pub aliases: Vec<Alias>,
    /// An answer shares this alone: the handler may own that answer.
    pub tally: Arc<Tally>,
    /// Only the thread that dispatches waits for this lock. `None` once the RPC is retired.
    handler: Mutex<Option<(Handler, Sampler)>>,
    retired: AtomicBool,
}

impl Entry {
    pub fn new<A, R, E>(rpc: Rpc<A, R, E>, handler: Handler) -> Arc<Self> {
        let handler = Mutex::new(Some((handler, Sampler::default())));
        Arc::new(Self {
            name: rpc.name(),
            header: rpc.header(),
            aliases: if is_built_in(rpc.name()) { Vec::new() } else { rpc.aliases() },
            tally: Arc::new(Tally::new()),
            handler,
            retired: false.into(),
        })
    }

    #[inline]
    pub fn with_handler(&self, run: impl FnOnce(&mut Handler, &mut Sampler)) {
        if let Some((handler, sampler)) = &mut *lock(&self.handler) {
            run(handler, sampler);
        }
        if self.is_retired() {
            let _ = catch(|| self.retire());
        }
    }

    #[inline]
    pub fn is_retired(&self) -> bool {
        self.retired.load(SeqCst)
    }

    /// Drops the handler: now, or if it is running, as soon as it returns.
    pub fn retire(&self) {
        self.retired.store(true, SeqCst);
        let _dropped_after_the_lock = match self.handler.try_lock() {
            Ok(mut handler) => handler.take(),
            Err(TryLockError::Poisoned(handler)) => handler.into_inner().take(),
            Err(TryLockError::WouldBlock) => None,
        };
    }
}

impl Drop for Entry {
    /// Entries go together, and a second panic during the first would abort.
    fn drop(&mut self) {
        let _ = catch(|| self.retire());
    }
}

pub(super) type Tallies = Vec<(&'static str, Header, Arc<Tally>)>;

#[derive(Default)]
pub(super) struct Registry(BTreeMap<Header, Arc<Entry>>);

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
        let header = if self.with_id(header).next().is_some() { header } else { header.flipped() };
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

    /// Those of the program's own handlers.
    pub fn tallies(&self) -> Tallies {
        let own = self.0.values().filter(|it| !is_built_in(it.name));
        own.map(|it| (it.name, it.header, it.tally.clone())).collect()
    }

    /// The statistics of all cores together, from the tallies of each.
    pub fn stats(cores: &[Tallies]) -> Vec<RpcStats> {
        let sum = |(index, &(name, header, _)): (usize, &(_, _, _))| {
            Tally::sum(cores.iter().map(|core| &*core[index].2)).snapshot(name, header)
        };
        let mut all: Vec<_> = cores.first().into_iter().flatten().enumerate().map(sum).collect();
        all.sort_by_key(|stats| (stats.name, stats.service, stats.version));
        all
    }
}
