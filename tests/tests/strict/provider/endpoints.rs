//! Endpoints, their address vectors, and the operations that they hold.

use std::collections::{HashMap, VecDeque};
use std::ffi::{c_int, c_void};
use std::ops::Range;
use std::ptr::{self, null};
use std::slice;

use super::abi::*;
use super::objects::header;
use super::profile::Fabric;
use super::queues::{Entry, Fault, News};
use super::{Id, World, connections, failure, messages, refuse, require, transfers, world};

/// The most receives that a verbs device takes in a shared queue.
const MAX_SHARED: usize = 32_767;
pub const CANCELLED: Fault = (libc::ECANCELED, 5);

/// An endpoint or a shared receive queue. An id of 0 is one that has not been bound.
#[derive(Default)]
pub struct Endpoint {
    pub is_enabled: bool,
    pub number: u32,
    pub completions: Id,
    pub events: Id,
    pub vector: Id,
    /// Where its messages arrive: itself, or a shared queue.
    pub receiver: Id,
    pub shares_receives: bool,
    /// The other end of a connection.
    pub peer: Option<Id>,
    /// Whether its queue pair is in the error state.
    pub is_broken: bool,
    pub is_tagged: bool,
    /// How many more operations each of its queues takes.
    send_room: usize,
    receive_room: usize,
    /// The contexts of the receives that wait for a message.
    pub receives: VecDeque<usize>,
    pub arrived: VecDeque<Message>,
    /// On efa, by the peer's number: how many messages were sent to it, and taken from it.
    counts: HashMap<u32, (u64, u64)>,
}

pub struct Message {
    pub to: Id,
    pub bytes: Vec<u8>,
    /// On verbs a send ends only when it has found a receive. This is its endpoint and context.
    pub sender: Option<(Id, usize)>,
}

pub struct Operation {
    pub endpoint: Id,
    pub memory: Range<usize>,
    pub region: Option<Id>,
    /// The peer's place in the address vector, or `None` for a receive.
    pub address: Option<u64>,
    /// What a send's memory held when it was posted, and must hold until it ends.
    pub sent: Option<Vec<u8>>,
}

/// # Safety
///
/// The memory is readable.
pub unsafe fn bytes<'a>(memory: &Range<usize>) -> &'a [u8] {
    // SAFETY: the caller's promise.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(memory.start), memory.len()) }
}

pub fn range(vector: &libc::iovec) -> Range<usize> {
    vector.iov_base.expose_provenance()..vector.iov_base.addr() + vector.iov_len
}

impl World {
    pub fn enable_endpoint(&mut self, id: Id) {
        let Endpoint { completions, events, vector, receiver, shares_receives, .. } =
            self.endpoints[id];
        require(completions != 0, "an endpoint needs a completion queue");
        require(shares_receives == (receiver != id), "FI_SHARED_CONTEXT needs a shared queue");
        match self.profile(id).endpoint {
            FI_EP_MSG => require(events != 0, "a connected endpoint needs an event queue"),
            _ => require(vector != 0, "an unconnected endpoint needs an address vector"),
        }
        let number = self.next_serial();
        (self.endpoints[id].is_enabled, self.endpoints[id].number) = (true, number);
        self.names.insert(number, id);
    }

    /// Takes an operation, if its queue has room.
    pub fn post(&mut self, context: *mut c_void, operation: Operation) -> Result<usize, isize> {
        let (profile, endpoint) =
            (self.profile(operation.endpoint), &mut self.endpoints[operation.endpoint]);
        require(endpoint.is_enabled, "an endpoint is enabled before it is used");
        require(operation.memory.len() <= profile.max_message, "max_msg_size is the limit");
        let is_send = operation.address.is_some();
        let room = if is_send { &mut endpoint.send_room } else { &mut endpoint.receive_room };
        *room = room.checked_sub(1).ok_or(failure(libc::EAGAIN))?;
        require(!context.is_null(), "an operation needs a context");
        if profile.mode & FI_CONTEXT2 != 0 {
            // SAFETY: in this mode the context is the provider's until the operation ends.
            unsafe { context.cast::<fi_context2>().write_bytes(0xa5, 1) };
        }
        let earlier = self.operations.insert(context.expose_provenance(), operation);
        require(earlier.is_none(), "a context serves one operation at a time");
        Ok(context.addr())
    }

    pub fn complete(&mut self, endpoint: Id, context: usize, outcome: Result<usize, Fault>) {
        let (queue, news) =
            (self.endpoints[endpoint].completions, outcome.map(|len| News::Completed { len }));
        self.queues[queue].push(Entry { subject: context, news });
    }

    /// Forgets an operation whose completion has been read.
    pub fn retire(&mut self, context: usize) {
        let operation = self.operations.remove(&context).unwrap();
        // SAFETY: the memory is the provider's until now.
        let is_intact = operation.sent.is_none_or(|it| it == unsafe { bytes(&operation.memory) });
        require(is_intact, "a send's memory is left alone until it completes");
        let endpoint = &mut self.endpoints[operation.endpoint];
        match operation.address {
            Some(_) => endpoint.send_room += 1,
            None => endpoint.receive_room += 1,
        }
    }

    /// The endpoint that `address` means to `id`, if that is there to hear it.
    pub fn target(&self, id: Id, address: u64) -> Option<Id> {
        let endpoint = &self.endpoints[id];
        let target = if self.profile(id).endpoint == FI_EP_MSG {
            require(endpoint.peer.is_some() || endpoint.is_broken, "it must be connected first");
            endpoint.peer.filter(|_| !endpoint.is_broken)
        } else {
            let Some(Some(number)) = self.vectors[endpoint.vector].get(address as usize) else {
                refuse("an address must be in the vector")
            };
            self.names.get(number).copied()
        };
        let network = |id| self.domains[self.domain_of(id)].network;
        target.filter(|&it| self.endpoints.has(it) && network(it) == network(id))
    }

    /// Ends an operation that nobody heard. On opx nothing ever tells of that.
    pub fn lose(&mut self, id: Id, context: usize) {
        match self.profile(id).fabric {
            Fabric::Verbs => self.complete(id, context, Err(CANCELLED)),
            Fabric::Cxi | Fabric::Efa => self.complete(id, context, Err((libc::EHOSTUNREACH, 0))),
            Fabric::Opx => {}
        }
    }

    /// What efa does with an error that belongs to no operation.
    pub fn report_stray_error(&mut self, id: Id, errno: c_int) {
        let events = self.endpoints[id].events;
        require(events != 0, "efa aborts on an error when it has no event queue");
        self.queues[events].push(Entry { subject: 0, news: Err((errno, 0)) });
    }

    /// Whether efa's numbering lets the next message from `from` through.
    pub fn is_in_sequence(&mut self, from: Id, to: Id) -> bool {
        let numbers = [from, to].map(|id| self.endpoints[id].number);
        let sent = &mut self.endpoints[from].counts.entry(numbers[1]).or_default().0;
        let number = std::mem::replace(sent, *sent + 1);
        let expected = &mut self.endpoints[to].counts.entry(numbers[0]).or_default().1;
        let order = number.cmp(expected);
        *expected += u64::from(order.is_eq());
        if order.is_lt() {
            self.report_stray_error(to, libc::EALREADY);
        }
        order.is_eq()
    }

    /// Gives the messages that have arrived to the receives that wait.
    pub fn pair_up(&mut self, receiver: Id) {
        while let queue = &mut self.endpoints[receiver]
            && !queue.receives.is_empty()
            && let Some(Message { to, bytes, sender }) = queue.arrived.pop_front()
        {
            let context = queue.receives.pop_front().unwrap();
            let memory = &self.operations[&context].memory;
            require(bytes.len() <= memory.len(), "a message fits the peer's receive");
            let into = ptr::with_exposed_provenance_mut(memory.start);
            // SAFETY: a receive's memory is the provider's, and is long enough.
            unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), into, bytes.len()) };
            self.complete(to, context, Ok(bytes.len()));
            if let Some((from, context)) = sender.filter(|(from, _)| self.endpoints.has(*from)) {
                self.complete(from, context, Ok(0));
            }
        }
    }

    /// Puts a queue pair into the error state, which ends what waits on it.
    pub fn break_down(&mut self, id: Id) {
        let endpoint = &mut self.endpoints[id];
        endpoint.is_broken = true;
        let receiver = endpoint.receiver;
        for context in std::mem::take(&mut endpoint.receives) {
            self.complete(id, context, Err(CANCELLED));
        }
        let arrived = std::mem::take(&mut self.endpoints[receiver].arrived);
        let (lost, kept) = arrived.into_iter().partition(|message| message.to == id);
        self.endpoints[receiver].arrived = kept;
        for (from, context) in VecDeque::into_iter(lost).filter_map(|message| message.sender) {
            if self.endpoints.has(from) {
                self.lose(from, context);
            }
        }
    }
}

/// An endpoint's operations end with it, and are not reported.
pub fn close_endpoint(world: &mut World, id: Id) {
    if world.endpoints[id].completions != 0 {
        world.disconnect(id);
    }
    let Endpoint { number, .. } = world.endpoints.0.remove(&id).unwrap();
    world.names.remove(&number);
    let ended: HashMap<_, _> = world.operations.extract_if(|_, it| it.endpoint == id).collect();
    for queue in world.queues.0.values_mut().filter(|queue| !queue.is_for_events) {
        queue.entries.retain(|entry| !ended.contains_key(&entry.subject));
    }
}

fn object() -> fid_ep {
    fid_ep {
        fid: header(),
        ops: null(),
        cm: &connections::OPERATIONS,
        msg: &messages::PLAIN,
        rma: &transfers::OPERATIONS,
        tagged: &messages::TAGGED,
        atomic: null(),
        collective: null(),
    }
}

pub unsafe extern "C" fn open_endpoint(
    domain: *mut fid_domain,
    info: *mut fi_info,
    out: *mut *mut fid_ep,
    _: *mut c_void,
) -> c_int {
    let mut world = world();
    // SAFETY: the arguments are as `fi_endpoint` takes them.
    let (id, endpoint) = unsafe {
        let (id, info) = (world.open(domain.addr(), object(), out), &*info);
        let endpoint = Endpoint {
            receiver: id,
            shares_receives: (*info.ep_attr).rx_ctx_cnt == FI_SHARED_CONTEXT,
            peer: (!info.handle.is_null()).then_some(info.handle.addr()),
            is_tagged: info.caps & FI_TAGGED != 0,
            send_room: (*info.tx_attr).size,
            receive_room: (*info.rx_attr).size,
            ..Endpoint::default()
        };
        (id, endpoint)
    };
    let profile = world.profile(id);
    let fits = endpoint.send_room <= profile.sends && endpoint.receive_room <= profile.receives;
    require(fits, "an endpoint's queues are no longer than was offered");
    world.endpoints.0.insert(id, endpoint);
    0
}

pub unsafe extern "C" fn open_shared_receives(
    domain: *mut fid_domain,
    attributes: *mut fi_rx_attr,
    out: *mut *mut fid_ep,
    _: *mut c_void,
) -> c_int {
    let mut world = world();
    // SAFETY: the arguments are as `fi_srx_context` takes them.
    let (id, size) = unsafe { (world.open(domain.addr(), object(), out), (*attributes).size) };
    require(world.profile(id).fabric == Fabric::Verbs && size <= MAX_SHARED, "no such queue");
    let queue =
        Endpoint { is_enabled: true, receiver: id, receive_room: size, ..Endpoint::default() };
    world.endpoints.0.insert(id, queue);
    0
}

pub unsafe extern "C" fn open_vector(
    domain: *mut fid_domain,
    _: *mut fi_av_attr,
    out: *mut *mut fid_av,
    _: *mut c_void,
) -> c_int {
    let ops = &fi_ops_av { size: 0, insert, insertsvc: null(), insertsym: null(), remove };
    let mut world = world();
    // SAFETY: `out` is room for the vector.
    let id = unsafe { world.open(domain.addr(), fid_av { fid: header(), ops }, out) };
    world.vectors.0.insert(id, Vec::new());
    0
}

unsafe extern "C" fn insert(
    vector: *mut fid_av,
    name: *const u8,
    count: usize,
    address: *mut u64,
    _: u64,
    _: *mut c_void,
) -> c_int {
    require(count == 1, "only one address at a time is emulated");
    let places = &mut world().vectors[vector.addr()];
    // SAFETY: a name begins with its endpoint's number, and there is room for one address.
    unsafe {
        address.write(places.len() as u64);
        places.push(Some(name.cast::<u32>().read_unaligned()));
    }
    1
}

unsafe extern "C" fn remove(vector: *mut fid_av, address: *mut u64, count: usize, _: u64) -> c_int {
    require(count == 1, "only one address at a time is emulated");
    // SAFETY: there is that one.
    let (world, id, address) = (&mut *world(), vector.addr(), unsafe { *address });
    let uses =
        |it: &Operation| it.address == Some(address) && world.endpoints[it.endpoint].vector == id;
    require(!world.operations.values().any(uses), "an address outlasts its operations");
    let Some(number) = world.vectors[id].get_mut(address as usize).and_then(Option::take) else {
        refuse("an address must be in the vector")
    };
    for endpoint in world.endpoints.0.values_mut().filter(|endpoint| endpoint.vector == id) {
        endpoint.counts.remove(&number);
    }
    0
}
