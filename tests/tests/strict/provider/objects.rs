//! What all objects share: opening, binding, control, and closing in the right order.

use std::ffi::{CStr, c_int, c_void};
use std::ptr::{null, null_mut};

use super::abi::*;
use super::profile::{self, Fabric, Profile};
use super::{Id, World, connections, endpoints, memory, queues, refuse, require, world};

pub struct Object {
    pub profile: &'static Profile,
    /// The interface version that its fabric was opened with.
    pub version: u32,
    /// What it was opened under, and then what it was bound to.
    pub parents: Vec<Id>,
    pub children: usize,
}

pub const fn header() -> fid {
    fid { fclass: 0, context: null_mut(), ops: &fi_ops { size: 0, close, bind, control } }
}

impl World {
    /// Opens `object` under `parent`, and stores it through `out`.
    ///
    /// # Safety
    ///
    /// `out` is writable.
    pub unsafe fn open<T>(&mut self, parent: Id, object: T, out: *mut *mut T) -> Id {
        let Object { profile, version, .. } = self.objects[parent];
        // SAFETY: the caller's promise.
        let id = unsafe { self.open_root(profile, version, object, out) };
        self.attach(id, parent);
        id
    }

    /// # Safety
    ///
    /// `out` is writable.
    unsafe fn open_root<T>(
        &mut self,
        profile: &'static Profile,
        version: u32,
        object: T,
        out: *mut *mut T,
    ) -> Id {
        let raw = Box::into_raw(Box::new(object));
        // SAFETY: the caller's promise.
        unsafe { out.write(raw) };
        let object = Object { profile, version, parents: Vec::new(), children: 0 };
        self.objects.0.insert(raw.expose_provenance(), object);
        raw.addr()
    }

    fn attach(&mut self, child: Id, parent: Id) {
        self.objects[parent].children += 1;
        self.objects[child].parents.push(parent);
    }

    pub fn profile(&self, id: Id) -> &'static Profile {
        self.objects[id].profile
    }

    /// The domain of a region or an endpoint.
    pub fn domain_of(&self, id: Id) -> Id {
        self.objects[id].parents[0]
    }
}

pub unsafe extern "C" fn open_fabric(
    attributes: *mut fi_fabric_attr,
    out: *mut *mut fid_fabric,
    _: *mut c_void,
) -> c_int {
    let ops = &fi_ops_fabric {
        size: 0,
        domain: memory::open_domain,
        passive_ep: connections::open_listener,
        eq_open: queues::open_events,
        wait_open: null(),
        trywait: queues::try_wait,
    };
    // SAFETY: the arguments are as `fi_fabric` takes them.
    unsafe {
        let fi_fabric_attr { prov_name, api_version, .. } = *attributes;
        let Some(profile) = profile::named(CStr::from_ptr(prov_name)) else {
            return -libc::ENODEV;
        };
        let fabric = fid_fabric { fid: header(), ops, api_version };
        world().open_root(profile, api_version, fabric, out);
    }
    0
}

unsafe extern "C" fn bind(object: *mut fid, other: *mut fid, flags: u64) -> c_int {
    let (mut world, id, other) = (world(), object.addr(), other.addr());
    if world.regions.has(id) {
        world.bind_region(id, other);
    } else if world.listeners.has(id) {
        require(world.queues[other].is_for_events, "a listener takes only an event queue");
    } else {
        require(!world.endpoints[id].is_enabled, "an endpoint is bound before it is enabled");
        if world.vectors.has(other) {
            world.endpoints[id].vector = other;
        } else if world.endpoints.has(other) {
            require(world.endpoints[id].shares_receives, "a shared queue needs FI_SHARED_CONTEXT");
            world.endpoints[id].receiver = other;
        } else if world.queues[other].is_for_events {
            require(world.profile(id).fabric != Fabric::Opx, "opx binds no event queue");
            world.endpoints[id].events = other;
        } else {
            require(flags == FI_SEND | FI_RECV, "both directions need a completion queue");
            world.endpoints[id].completions = other;
        }
    }
    world.attach(id, other);
    0
}

unsafe extern "C" fn control(object: *mut fid, command: c_int, argument: *mut c_void) -> c_int {
    let (mut world, id) = (world(), object.addr());
    match command {
        FI_ENABLE if world.regions.has(id) => world.enable_region(id),
        FI_ENABLE => world.enable_endpoint(id),
        // SAFETY: this command takes room for a descriptor.
        FI_GETWAIT => unsafe { argument.cast::<c_int>().write(world.queues[id].descriptor()) },
        // SAFETY: those of cxi's commands that are known here take a `bool`.
        _ if world.profile(id).fabric == Fabric::Cxi => unsafe {
            world.switch(id, command, argument.cast::<bool>().read());
        },
        _ => refuse("this provider has no such command"),
    }
    0
}

unsafe extern "C" fn close(object: *mut fid) -> c_int {
    let (mut world, id) = (world(), object.addr());
    require(world.objects[id].children == 0, "an object closes after those that depend on it");
    let result = if world.regions.has(id) { world.close_region(id) } else { 0 };
    if world.endpoints.has(id) {
        endpoints::close_endpoint(&mut world, id);
    }
    world.domains.0.remove(&id);
    world.vectors.0.remove(&id);
    if let Some(queue) = world.queues.0.remove(&id) {
        world.reject_unread(queue);
    }
    world.listeners.0.remove(&id);
    for parent in world.objects.0.remove(&id).unwrap().parents {
        world.objects[parent].children -= 1;
    }
    result
}
