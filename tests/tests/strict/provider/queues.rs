//! Completion queues and event queues. Reading one is what makes progress.

use std::collections::VecDeque;
use std::ffi::{c_char, c_int, c_void};
use std::os::fd::{AsRawFd, OwnedFd};
use std::ptr::{self, null};

use rustix::event::{EventfdFlags, eventfd};

use super::abi::*;
use super::objects::header;
use super::transfers::Transfer;
use super::{Id, World, failure, refuse, require, world};

/// libfabric's error number, and the provider's own.
pub type Fault = (c_int, c_int);

pub struct Entry {
    /// An operation's context, or the object that an event is about.
    pub subject: usize,
    pub news: Result<News, Fault>,
}

pub enum News {
    Completed {
        len: usize,
    },
    /// `info` is the address of a request's entry.
    Event {
        kind: u32,
        info: usize,
        data: Vec<u8>,
    },
}

#[derive(Default)]
pub struct Queue {
    pub is_for_events: bool,
    pub entries: VecDeque<Entry>,
    /// What moves when this queue is next read.
    transfers: Vec<Transfer>,
    size: usize,
    descriptor: Option<OwnedFd>,
    /// Whether `fi_trywait` has succeeded since the last entry. Only then does one wake a sleeper.
    is_armed: bool,
}

impl Queue {
    pub fn descriptor(&self) -> c_int {
        let Some(descriptor) = &self.descriptor else { refuse("this queue has no wait object") };
        descriptor.as_raw_fd()
    }

    pub fn push(&mut self, entry: Entry) {
        require(self.entries.len() < self.size, "a queue has room for every operation");
        self.entries.push_back(entry);
        self.wake();
    }

    pub fn start(&mut self, transfer: Transfer) {
        self.transfers.push(transfer);
        self.wake();
    }

    fn wake(&mut self) {
        if let (true, Some(descriptor)) = (std::mem::take(&mut self.is_armed), &self.descriptor) {
            rustix::io::write(descriptor, &1u64.to_ne_bytes()).unwrap();
        }
    }

    /// The next entry, if it is no error.
    fn pop(&mut self) -> Result<(usize, News), c_int> {
        match self.entries.pop_front_if(|entry| entry.news.is_ok()) {
            Some(Entry { subject, news: Ok(news) }) => Ok((subject, news)),
            _ if self.entries.is_empty() => Err(libc::EAGAIN),
            _ => Err(FI_EAVAIL),
        }
    }

    fn pop_error(&mut self) -> (usize, Fault) {
        match self.entries.pop_front() {
            Some(Entry { subject, news: Err(fault) }) => (subject, fault),
            _ => refuse("an error is read only after FI_EAVAIL"),
        }
    }
}

impl World {
    /// # Safety
    ///
    /// `out` is writable.
    unsafe fn open_queue<T>(
        &mut self,
        parent: Id,
        (object, out): (T, *mut *mut T),
        wait: c_int,
        mut queue: Queue,
    ) -> c_int {
        if wait == FI_WAIT_FD {
            if !self.profile(parent).has_descriptor {
                return -libc::ENOSYS;
            }
            queue.descriptor = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok();
        }
        // SAFETY: the caller's promise.
        let id = unsafe { self.open(parent, object, out) };
        self.queues.0.insert(id, queue);
        0
    }
}

pub unsafe extern "C" fn open_completions(
    domain: *mut fid_domain,
    attributes: *mut fi_cq_attr,
    out: *mut *mut fid_cq,
    _: *mut c_void,
) -> c_int {
    let ops = &fi_ops_cq {
        size: 0,
        read: read_completions,
        readfrom: read_with_senders,
        readerr: read_failure,
        sread: null(),
        sreadfrom: null(),
        signal: null(),
        strerror: describe,
    };
    // SAFETY: the arguments are as `fi_cq_open` takes them.
    unsafe {
        let fi_cq_attr { size, format, wait_obj, .. } = *attributes;
        require(format == FI_CQ_FORMAT_MSG, "only one format of completions is emulated");
        let (object, queue) = (fid_cq { fid: header(), ops }, Queue { size, ..Queue::default() });
        world().open_queue(domain.addr(), (object, out), wait_obj, queue)
    }
}

pub unsafe extern "C" fn open_events(
    fabric: *mut fid_fabric,
    attributes: *mut fi_eq_attr,
    out: *mut *mut fid_eq,
    _: *mut c_void,
) -> c_int {
    let ops = &fi_ops_eq { size: 0, read: read_event, readerr: read_event_error };
    let queue = Queue { is_for_events: true, size: usize::MAX, ..Queue::default() };
    let object = fid_eq { fid: header(), ops };
    // SAFETY: the arguments are as `fi_eq_open` takes them.
    unsafe { world().open_queue(fabric.addr(), (object, out), (*attributes).wait_obj, queue) }
}

pub unsafe extern "C" fn try_wait(_: *mut fid_fabric, list: *mut *mut fid, count: c_int) -> c_int {
    require(count == 1, "only one queue at a time is emulated");
    let mut world = world();
    // SAFETY: the list has that one entry.
    let queue = &mut world.queues[unsafe { *list }.addr()];
    let Some(descriptor) = &queue.descriptor else { refuse("this queue has no wait object") };
    let _ = rustix::io::read(descriptor, &mut [0; 8]);
    queue.is_armed = queue.entries.is_empty() && queue.transfers.is_empty();
    if queue.is_armed { 0 } else { -libc::EAGAIN }
}

unsafe extern "C" fn read_completions(
    queue: *mut fid_cq,
    into: *mut fi_cq_msg_entry,
    room: usize,
) -> isize {
    let (mut world, id) = (world(), queue.addr());
    for transfer in std::mem::take(&mut world.queues[id].transfers) {
        world.carry_out(transfer);
    }
    for count in 0..room {
        match world.queues[id].pop() {
            Ok((context, News::Completed { len })) => {
                world.retire(context);
                let op_context = ptr::with_exposed_provenance_mut(context);
                // SAFETY: there is room for that many.
                unsafe { into.add(count).write(fi_cq_msg_entry { op_context, flags: 0, len }) };
            }
            Err(errno) if count == 0 => return failure(errno),
            _ => return count as isize,
        }
    }
    room as isize
}

unsafe extern "C" fn read_failure(queue: *mut fid_cq, into: *mut fi_cq_err_entry, _: u64) -> isize {
    let mut world = world();
    let (context, fault) = world.queues[queue.addr()].pop_error();
    world.retire(context);
    // SAFETY: `into` is an entry.
    unsafe {
        let entry = &mut *into;
        entry.op_context = ptr::with_exposed_provenance_mut(context);
        ((entry.err, entry.prov_errno), entry.err_data_size) = (fault, 0);
    }
    1
}

unsafe extern "C" fn describe(
    _: *mut fid_cq,
    _: c_int,
    _: *mut c_void,
    _: *mut c_char,
    _: usize,
) -> *const c_char {
    c"emulated error".as_ptr()
}

unsafe extern "C" fn read_event(
    queue: *mut fid_eq,
    kind_out: *mut u32,
    into: *mut c_void,
    room: usize,
    _: u64,
) -> isize {
    let (object, kind, info, data) = match world().queues[queue.addr()].pop() {
        Ok((object, News::Event { kind, info, data })) => (object, kind, info, data),
        Ok(_) => refuse("that is no event queue"),
        Err(errno) => return failure(errno),
    };
    let (entry, len) = (into.cast::<fi_eq_cm_entry>(), size_of::<fi_eq_cm_entry>() + data.len());
    require(len <= room, "an event needs room for its connection data");
    let (fid, info) =
        (ptr::with_exposed_provenance_mut(object), ptr::with_exposed_provenance_mut(info));
    // SAFETY: there is room for the kind, and for the entry with its data.
    unsafe {
        kind_out.write(kind);
        entry.write(fi_eq_cm_entry { fid, info });
        ptr::copy_nonoverlapping(data.as_ptr(), entry.add(1).cast(), data.len());
    }
    len as isize
}

unsafe extern "C" fn read_event_error(
    queue: *mut fid_eq,
    into: *mut fi_eq_err_entry,
    _: u64,
) -> isize {
    let (object, fault) = world().queues[queue.addr()].pop_error();
    // SAFETY: `into` is an entry.
    let entry = unsafe { &mut *into };
    entry.fid = ptr::with_exposed_provenance_mut(object);
    (entry.err, entry.prov_errno) = fault;
    size_of::<fi_eq_err_entry>() as isize
}

unsafe extern "C" fn read_with_senders(
    _: *mut fid_cq,
    _: *mut fi_cq_tagged_entry,
    _: usize,
    _: *mut u64,
) -> isize {
    refuse("the senders of completions are not emulated")
}
