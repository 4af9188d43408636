//! Domains, registered memory, and the checks of descriptors and keys.

use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::ops::Range;
use std::ptr::{self, null};

use super::abi::*;
use super::objects::header;
use super::profile::{self, Fabric};
use super::{Id, World, endpoints, info, queues, refuse, require, world};

pub struct Domain {
    mr_mode: c_int,
    /// Endpoints hear only those with the same. It is cxi's VNI.
    pub network: u16,
    /// Whether a key outlives its region, and serves the next one over the same memory.
    caches_keys: bool,
    /// cxi's other two switches.
    optimizes: bool,
    counts_matches: bool,
    /// What peers can reach.
    keys: HashMap<u64, Region>,
}

#[derive(Clone)]
pub struct Region {
    memory: Range<usize>,
    access: u64,
    key: u64,
    endpoint: Option<Id>,
}

const REMOTE: u64 = FI_REMOTE_READ | FI_REMOTE_WRITE;

pub unsafe extern "C" fn open_domain(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_domain,
    _: *mut c_void,
) -> c_int {
    let ops = &fi_ops_domain {
        size: 0,
        av_open: endpoints::open_vector,
        cq_open: queues::open_completions,
        endpoint: endpoints::open_endpoint,
        scalable_ep: null(),
        cntr_open: null(),
        poll_open: null(),
        stx_ctx: null(),
        srx_ctx: endpoints::open_shared_receives,
    };
    let object = fid_domain { fid: header(), ops, mr: &fi_ops_mr { size: 0, reg: register } };
    let mut world = world();
    // SAFETY: the arguments are as `fi_domain` takes them.
    let (id, attributes, key, card) = unsafe {
        let attributes = &*(*info).domain_attr;
        let id = world.open(fabric.addr(), object, out);
        (id, attributes, info::auth_key(attributes), CStr::from_ptr(attributes.name))
    };
    require(key.is_none_or(|key| key.0 == profile::service_of(card)), "that is another's service");
    let first_network = || std::env::var("SLINGSHOT_VNIS").ok()?.split(',').next()?.parse().ok();
    let fabric = world.profile(id).fabric;
    let domain = Domain {
        mr_mode: attributes.mr_mode,
        network: key.map(|key| key.1).or_else(first_network).unwrap_or(1),
        caches_keys: fabric == Fabric::Cxi || fabric == Fabric::Verbs && *info::HAS_CACHE,
        optimizes: true,
        counts_matches: false,
        keys: HashMap::new(),
    };
    world.domains.0.insert(id, domain);
    0
}

unsafe extern "C" fn register(
    domain: *mut fid,
    start: *mut c_void,
    len: usize,
    mut access: u64,
    offset: u64,
    requested_key: u64,
    flags: u64,
    out: *mut *mut fid_mr,
    _: *mut c_void,
) -> c_int {
    let hook = world().hook.clone().filter(|hook| hook.0 == len);
    hook.into_iter().for_each(|(_, hook)| hook());
    let (mut world, parent) = (world(), domain.addr());
    require(len > 0 && offset == 0 && flags == 0, "a region has a length, and no offset or flag");
    let (fabric, serial) = (world.profile(parent).fabric, world.next_serial());
    let memory = start.expose_provenance()..start.addr() + len;
    let domain = &mut world.domains[parent];
    if fabric == Fabric::Cxi && access & FI_REMOTE_WRITE != 0 {
        let is_fence = !domain.caches_keys && !domain.optimizes && domain.counts_matches;
        require(is_fence, "peers may write only where closing the region stops them");
    }
    if fabric == Fabric::Verbs && domain.caches_keys {
        access |= REMOTE | FI_READ | FI_RECV;
    }
    let cached = || domain.keys.values().find(|it| it.memory == memory && it.access == access);
    let key = match domain.mr_mode & FI_MR_PROV_KEY {
        0 if domain.keys.contains_key(&requested_key) => return -FI_ENOKEY,
        0 => requested_key,
        _ => domain.caches_keys.then(cached).flatten().map_or(serial.into(), |it| it.key),
    };
    let region = Region { memory, access, key, endpoint: None };
    let is_ready = domain.mr_mode & FI_MR_ENDPOINT == 0;
    if is_ready {
        domain.keys.insert(key, region.clone());
    }
    let key = if is_ready { key } else { FI_KEY_NOTAVAIL };
    // SAFETY: `out` is room for the region, which is ours until we return.
    let id = unsafe {
        let id = world.open(parent, fid_mr { fid: header(), mem_desc: ptr::null_mut(), key }, out);
        (**out).mem_desc = (*out).cast();
        id
    };
    world.regions.0.insert(id, region);
    world.registrations += 1;
    0
}

impl World {
    /// One of cxi's own commands.
    pub fn switch(&mut self, id: Id, command: c_int, on: bool) {
        require(self.objects[id].children == 0, "a domain is set up before anything opens in it");
        let domain = &mut self.domains[id];
        require(domain.mr_mode & FI_MR_PROV_KEY != 0, "these switches need the provider's keys");
        match command + 0x0ccc_0000 {
            3 => domain.counts_matches = on,
            5 => domain.optimizes = on,
            7 => domain.caches_keys = on,
            _ => refuse("cxi has no such switch"),
        }
    }

    pub fn bind_region(&mut self, id: Id, endpoint: Id) {
        let domain = self.domain_of(id);
        require(self.domains[domain].mr_mode & FI_MR_ENDPOINT != 0, "regions need no endpoint");
        require(self.endpoints[endpoint].is_enabled, "a region is bound to an enabled endpoint");
        require(self.domain_of(endpoint) == domain, "a region and its endpoint share a domain");
        require(self.regions[id].endpoint.replace(endpoint).is_none(), "a region is bound once");
    }

    pub fn enable_region(&mut self, id: Id) {
        let (region, domain) = (self.regions[id].clone(), self.domain_of(id));
        require(region.endpoint.is_some(), "a region is bound before it is enabled");
        // SAFETY: an id is the address of its object, which is never freed.
        unsafe { (*ptr::with_exposed_provenance_mut::<fid_mr>(id)).key = region.key };
        self.domains[domain].keys.insert(region.key, region);
    }

    pub fn close_region(&mut self, id: Id) -> c_int {
        let is_used = self.operations.values().any(|operation| operation.region == Some(id));
        require(!is_used, "a region outlasts the operations that use it");
        let (region, domain) = (self.regions.0.remove(&id).unwrap(), self.domain_of(id));
        if self.stuck.contains(&region.memory.start) {
            return -libc::EBUSY;
        }
        if !self.domains[domain].caches_keys {
            self.domains[domain].keys.remove(&region.key);
        }
        0
    }

    /// Checks the descriptor of an operation's own memory, and returns its region.
    pub fn local(
        &self,
        endpoint: Id,
        memory: &Range<usize>,
        descriptor: *mut c_void,
        access: u64,
    ) -> Option<Id> {
        let (domain, id) = (self.domain_of(endpoint), descriptor.addr());
        if descriptor.is_null() {
            require(self.domains[domain].mr_mode & FI_MR_LOCAL == 0, "memory must be registered");
            return None;
        }
        let region = &self.regions[id];
        require(self.domain_of(id) == domain, "a descriptor is of the endpoint's domain");
        let is_inside = region.memory.start <= memory.start && memory.end <= region.memory.end;
        require(is_inside && region.access & access != 0, "a descriptor covers the operation");
        Some(id)
    }

    /// Where a peer's access to `target` lands, if its key allows it.
    pub fn remote(&self, target: Id, wanted: &fi_rma_iov, access: u64) -> Option<usize> {
        let domain = &self.domains[self.domain_of(target)];
        let region = domain.keys.get(&wanted.key).filter(|region| {
            region.access & access != 0 && region.endpoint.is_none_or(|bound| bound == target)
        })?;
        let base = if domain.mr_mode & FI_MR_VIRT_ADDR == 0 { region.memory.start } else { 0 };
        let start = base.checked_add(wanted.addr as usize)?;
        let end = start.checked_add(wanted.len)?;
        (region.memory.start <= start && end <= region.memory.end).then_some(start)
    }
}
