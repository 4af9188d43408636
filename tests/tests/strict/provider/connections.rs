//! Names, and the connection manager of verbs. Every port is on an imagined 127.0.0.1.

use std::ffi::{c_int, c_void};
use std::ptr::{self, null};
use std::slice;

use super::abi::*;
use super::objects::header;
use super::queues::{Entry, News, Queue};
use super::{Id, World, info, require, world};

pub const OPERATIONS: fi_ops_cm = fi_ops_cm {
    size: 0,
    setname: null(),
    getname: name,
    getpeer: null(),
    connect,
    listen,
    accept,
    reject,
    shutdown,
};

/// What is left of a request's private data after the connection manager's own.
const MAX_DATA: usize = 55;

fn socket_name(port: u16) -> Vec<u8> {
    let family = (libc::AF_INET as u16).to_ne_bytes();
    [&family[..], &port.to_be_bytes(), &[127, 0, 0, 1], &[0; 8]].concat()
}

/// An address for an entry to own, with its length.
pub fn socket_address(port: u16) -> (*mut c_void, usize) {
    let name = socket_name(port);
    // SAFETY: that is its length.
    (unsafe { info::copy(name.as_ptr().cast(), name.len()) }, name.len())
}

/// # Safety
///
/// `address` is a `sockaddr_in`.
unsafe fn port_of(address: *const u8) -> u16 {
    // SAFETY: the caller's promise.
    u16::from_be_bytes(unsafe { address.add(2).cast::<[u8; 2]>().read() })
}

/// # Safety
///
/// `len` bytes are readable.
unsafe fn private_data(data: *const u8, len: usize) -> Vec<u8> {
    require(len <= MAX_DATA, "connection data must fit the request");
    // SAFETY: the caller's promise.
    let mut padded = unsafe { slice::from_raw_parts(data, len) }.to_vec();
    padded.resize(MAX_DATA, 0);
    padded
}

impl World {
    /// Gives an endpoint an event, if it is still open.
    fn tell(&mut self, id: Id, news: Result<(u32, Vec<u8>), c_int>) {
        let Some(endpoint) = self.endpoints.0.get(&id) else { return };
        let news = news.map(|(kind, data)| News::Event { kind, info: 0, data });
        let entry = Entry { subject: id, news: news.map_err(|errno| (errno, 0)) };
        self.queues[endpoint.events].push(entry);
    }

    /// Turns down the requests in a queue that has closed.
    pub fn reject_unread(&mut self, queue: Queue) {
        for entry in queue.entries {
            if let Ok(News::Event { kind: FI_CONNREQ, info, .. }) = entry.news {
                let info = ptr::with_exposed_provenance_mut::<fi_info>(info);
                // SAFETY: a request's entry is ours until the event is read.
                unsafe {
                    self.tell((*info).handle.addr(), Err(libc::ECONNREFUSED));
                    info::free(info);
                }
            }
        }
    }

    pub fn disconnect(&mut self, id: Id) {
        self.break_down(id);
        if let Some(peer) = self.endpoints[id].peer.take() {
            self.tell(peer, Ok((FI_SHUTDOWN, Vec::new())));
        }
    }
}

pub unsafe extern "C" fn open_listener(
    fabric: *mut fid_fabric,
    info: *mut fi_info,
    out: *mut *mut fid_pep,
    _: *mut c_void,
) -> c_int {
    let mut world = world();
    require(world.profile(fabric.addr()).endpoint == FI_EP_MSG, "this provider has no listeners");
    let turn = world.next_serial() as usize;
    let is_free = |port: &u16| world.listeners.0.values().all(|taken| taken != port);
    // SAFETY: a verbs entry has a source address.
    let port = match unsafe { port_of((*info).src_addr.cast()) } {
        // A port that has just been given up may be wanted again, so they are taken in turn.
        0 => (1024 + (turn % 60_000) as u16..=u16::MAX).find(is_free),
        port => Some(port).filter(is_free),
    };
    let Some(port) = port else { return -libc::EADDRINUSE };
    let object = fid_pep { fid: header(), ops: null(), cm: &OPERATIONS };
    // SAFETY: `out` is room for the listener.
    let id = unsafe { world.open(fabric.addr(), object, out) };
    world.listeners.0.insert(id, port);
    0
}

unsafe extern "C" fn name(object: *mut fid, into: *mut u8, len: *mut usize) -> c_int {
    let (world, id) = (world(), object.addr());
    let mut name = world.listeners.0.get(&id).map_or_else(
        || {
            require(world.endpoints[id].is_enabled, "an endpoint has a name once it is enabled");
            world.endpoints[id].number.to_ne_bytes().to_vec()
        },
        |&port| socket_name(port),
    );
    name.resize(world.profile(id).name_len, 0);
    // SAFETY: `len` says how much room there is.
    unsafe {
        require(len.replace(name.len()) >= name.len(), "a name needs room");
        ptr::copy_nonoverlapping(name.as_ptr(), into, name.len());
    }
    0
}

unsafe extern "C" fn listen(listener: *mut fid_pep) -> c_int {
    require(world().objects[listener.addr()].parents.len() == 2, "it needs an event queue");
    0
}

unsafe extern "C" fn connect(
    endpoint: *mut fid_ep,
    to: *const u8,
    data: *const u8,
    len: usize,
) -> c_int {
    let (mut world, id) = (world(), endpoint.addr());
    require(world.endpoints[id].is_enabled, "an endpoint is enabled before it connects");
    // SAFETY: the arguments are as `fi_connect` takes them.
    let (port, data) = unsafe { (port_of(to), private_data(data, len)) };
    let Some((&listener, _)) = world.listeners.0.iter().find(|(_, bound)| **bound == port) else {
        world.tell(id, Err(libc::ECONNREFUSED));
        return 0;
    };
    let info = info::request(world.profile(id), world.objects[listener].version, endpoint.cast());
    let news = Ok(News::Event { kind: FI_CONNREQ, info: info.expose_provenance(), data });
    // A listener that another thread is still opening has no queue.
    match world.objects[listener].parents.get(1) {
        Some(&events) => world.queues[events].push(Entry { subject: listener, news }),
        None => world.tell(id, Err(libc::ECONNREFUSED)),
    }
    0
}

unsafe extern "C" fn accept(endpoint: *mut fid_ep, data: *const u8, len: usize) -> c_int {
    let (mut world, id) = (world(), endpoint.addr());
    let peer = world.endpoints[id].peer.unwrap_or_default();
    require(peer != 0, "only an endpoint that was opened for a request accepts");
    match world.endpoints.0.get_mut(&peer).filter(|client| !client.is_broken) {
        Some(client) => {
            client.peer = Some(id);
            // SAFETY: the arguments are as `fi_accept` takes them.
            world.tell(peer, Ok((FI_CONNECTED, unsafe { private_data(data, len) })));
            world.tell(id, Ok((FI_CONNECTED, Vec::new())));
        }
        None => world.tell(id, Err(libc::ECONNREFUSED)),
    }
    0
}

unsafe extern "C" fn reject(_: *mut fid_pep, request: *mut fid, _: *const u8, _: usize) -> c_int {
    world().tell(request.addr(), Err(libc::ECONNREFUSED));
    0
}

unsafe extern "C" fn shutdown(endpoint: *mut fid_ep, _: u64) -> c_int {
    world().disconnect(endpoint.addr());
    0
}
