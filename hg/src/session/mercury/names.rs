//! The engine's RPCs, by their ids on Mercury's wire.

use std::collections::BTreeMap;

use petasos_na::{Error, ErrorKind, Result, log};

use crate::dialect::Alias;
use crate::rpc::Header;

#[derive(Default)]
pub(crate) struct Names(BTreeMap<u64, Vec<(Header, Alias)>>);

impl Names {
    pub fn add(&mut self, header: Header, aliases: &[Alias]) {
        aliases.iter().for_each(|it| self.0.entry(it.id).or_default().push((header, *it)));
    }

    pub fn remove(&mut self, header: Header, aliases: &[Alias]) {
        for Alias { id, .. } in aliases {
            let is_unused = |_: &_, known: &mut Vec<(Header, _)>| {
                known.retain(|it| it.0 != header);
                known.is_empty()
            };
            self.0.extract_if(id..=id, is_unused).for_each(drop);
        }
    }

    /// The RPC that answers to `id`: of several versions the highest, and of several services the
    /// one that has the provider's number.
    pub(super) fn find(&self, id: u64) -> Result<(Header, Alias)> {
        let known = self.0.get(&id).map_or(&[][..], Vec::as_slice);
        let rank = |(header, _): &&(Header, _)| (header.service.get(), header.version.get());
        match known.iter().max_by_key(rank) {
            Some(best) if known.iter().all(|it| it.0.id == best.0.id) => return Ok(*best),
            Some(_) => log!(warn, id, "two RPCs have the same id on Mercury's wire; rename one"),
            None => {}
        }
        Err(Error::new(ErrorKind::UnknownRpc, format!("no handler has the id {id:#x}")))
    }
}
