//! Completion queues and event queues, and sleeping on them.

use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;
use std::{mem, ptr};

use super::abi::*;
use super::library::text;
use super::object::Object;
use super::{Address, Context, Domain, Errno, Info, Library};

/// The most completions that one read returns.
const BATCH: usize = 64;
/// More than the connection data of any provider that we know.
const MAX_EVENT_DATA: usize = 256;

/// A queue, with the descriptor to sleep on if its provider has one.
pub(crate) struct Queue {
    pub(super) object: Arc<Object>,
    fabric: Arc<Object>,
    descriptor: Option<RawFd>,
}

impl Queue {
    /// `open` is given the kind of wait object to ask for.
    fn open(domain: &Domain, open: impl Fn(c_int) -> Result<Object, Errno>) -> Result<Self, Errno> {
        let waitable = open(FI_WAIT_FD).and_then(|object| {
            let mut descriptor: RawFd = -1;
            // SAFETY: for this kind of wait object the command stores a descriptor.
            unsafe { object.control(FI_GETWAIT, (&raw mut descriptor).cast()) }?;
            Ok((object, (descriptor >= 0).then_some(descriptor)))
        });
        let (object, descriptor) = match waitable {
            // Running out of descriptors must not turn into polling unnoticed.
            Err(errno @ Errno(libc::EMFILE | libc::ENFILE)) => return Err(errno),
            Err(_) => (open(FI_WAIT_NONE)?, None),
            Ok(opened) => opened,
        };
        Ok(Self { object: Arc::new(object), fabric: domain.fabric.clone(), descriptor })
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        // SAFETY: the queue keeps it open.
        self.descriptor.map(|descriptor| unsafe { BorrowedFd::borrow_raw(descriptor) })
    }

    /// Arms the descriptor. [`Errno::AGAIN`] means that there is work, and any other error that
    /// the queue has to be polled.
    pub fn arm(&self) -> Result<(), Errno> {
        self.descriptor.ok_or(Errno(libc::ENOSYS))?;
        let fabric = self.fabric.as_ptr::<fid_fabric>();
        // SAFETY: both are open, and the list has one entry.
        Errno::check(unsafe { ((*(*fabric).ops).trywait)(fabric, &mut self.object.as_ptr(), 1) })
            .map(drop)
    }
}

/// How an operation failed.
#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub errno: Errno,
    /// The provider's own number, and its words for it.
    pub vendor: Option<(i32, String)>,
    /// The device's number, where the provider passes one on.
    pub syndrome: u32,
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        Self { errno, vendor: None, syndrome: 0 }
    }
}

/// The end of an operation. The length means something only for a receive.
pub(crate) type Completion = (Context, Result<usize, Box<Failure>>);

/// Where a message came from, and what it carried beside its bytes.
#[derive(Clone, Copy)]
pub(crate) struct Origin {
    pub address: Address,
    pub data: u64,
    pub tag: u64,
}

pub(crate) struct CompletionQueue {
    pub queue: Queue,
    batch: Vec<fi_cq_msg_entry>,
    /// Those of the batch, if the queue was opened for them.
    origins: Option<Vec<Origin>>,
    next: usize,
    failed: Option<(Context, Box<Failure>)>,
}

// SAFETY: the pointers in completions are only ever compared.
unsafe impl Send for CompletionQueue {}

impl CompletionQueue {
    /// One that is only polled has no descriptor, which software signals with two system calls a message.
    pub fn open(domain: &Domain, size: usize, info: &Info) -> Result<Self, Errno> {
        // SAFETY: zeros are valid attributes, and ask for the defaults.
        let queue = Queue::open(domain, |wait_obj| unsafe {
            if info.polled && wait_obj != FI_WAIT_NONE {
                return Err(Errno(libc::ENOSYS));
            }
            let format = if info.for_mercury { FI_CQ_FORMAT_TAGGED } else { FI_CQ_FORMAT_MSG };
            let mut attributes = fi_cq_attr { size, format, wait_obj, ..mem::zeroed() };
            domain.child(|table| table.cq_open, &mut attributes)
        })?;
        let origins = info.for_mercury.then(Vec::new);
        Ok(Self { queue, batch: Vec::with_capacity(BATCH), origins, next: 0, failed: None })
    }

    /// Makes progress, and fetches a batch for [`pop`](Self::pop). False if the queue is empty.
    #[inline]
    pub fn read(&mut self) -> bool {
        let raw = self.queue.object.as_ptr::<fid_cq>();
        self.batch.clear();
        self.next = 0;
        let outcome = match self.origins {
            Some(_) => self.read_with_origins(),
            // SAFETY: the batch has room for that many entries of the queue's format, and the call
            // says how many it wrote.
            None => unsafe {
                Errno::check(((*(*raw).ops).read)(raw, self.batch.as_mut_ptr(), BATCH))
                    .map(|count| self.batch.set_len(count.min(BATCH)))
            },
        };
        match outcome {
            Ok(()) => {}
            Err(Errno::AGAIN) => {}
            Err(Errno(FI_EAVAIL)) => self.failed = self.read_failure(),
            Err(errno) => petasos_na::log!(warn, %errno, "cannot read a completion queue"),
        }
        !self.batch.is_empty() || self.failed.is_some()
    }

    #[inline(never)]
    fn read_with_origins(&mut self) -> Result<(), Errno> {
        let raw = self.queue.object.as_ptr::<fid_cq>();
        let mut entries = [const { MaybeUninit::<fi_cq_tagged_entry>::uninit() }; BATCH];
        let mut senders = [FI_ADDR_UNSPEC; BATCH];
        // SAFETY: both arrays have room for that many, and the entries are of the queue's format.
        let count = Errno::check(unsafe {
            ((*(*raw).ops).readfrom)(raw, entries.as_mut_ptr().cast(), BATCH, senders.as_mut_ptr())
        })?;
        let origins = self.origins.get_or_insert_default();
        origins.clear();
        for (entry, sender) in entries.iter().zip(senders).take(count) {
            // SAFETY: the call wrote that many.
            let fi_cq_tagged_entry { op_context, flags, len, data, tag, .. } =
                unsafe { entry.assume_init_read() };
            self.batch.push(fi_cq_msg_entry { op_context, flags, len });
            origins.push(Origin { address: Address(sender), data, tag });
        }
        Ok(())
    }

    /// That of the receive that [`pop`](Self::pop) has just returned, if the queue tells.
    pub fn origin(&self) -> Option<Origin> {
        self.origins.as_ref()?.get(self.next.checked_sub(1)?).copied()
    }

    /// Whether the last read may have left completions in the queue.
    #[inline]
    pub fn has_backlog(&self) -> bool {
        self.batch.len() == BATCH
    }

    #[inline]
    pub fn pop(&mut self) -> Option<Completion> {
        let Some(entry) = self.batch.get(self.next) else {
            return self.failed.take().map(|(context, failure)| (context, Err(failure)));
        };
        self.next += 1;
        Some((Context(entry.op_context), Ok(entry.len)))
    }

    #[cold]
    fn read_failure(&self) -> Option<(Context, Box<Failure>)> {
        let raw = self.queue.object.as_ptr::<fid_cq>();
        let (mut data, mut words) = ([0u32; 64], [0; 256]);
        // SAFETY: zeros are a valid entry. The second one is room for the fields that later
        // versions add, and the buffers are as long as the calls are told.
        unsafe {
            let mut entries: [fi_cq_err_entry; 2] = mem::zeroed();
            entries[0].err_data = data.as_mut_ptr().cast();
            entries[0].err_data_size = size_of_val(&data);
            Errno::check(((*(*raw).ops).readerr)(raw, entries.as_mut_ptr(), 0)).ok()?;
            let [entry, _] = entries;
            let (code, room) = (entry.prov_errno, words.len() - 1);
            let describe = (*(*raw).ops).strerror;
            let vendor = (code != 0).then(|| {
                (code, text(describe(raw, code, entry.err_data, words.as_mut_ptr(), room)))
            });
            let syndrome = if entry.err_data_size == size_of::<u32>() { data[0] } else { 0 };
            let failure = Failure { errno: Errno(entry.err.saturating_abs()), vendor, syndrome };
            Some((Context(entry.op_context), Box::new(failure)))
        }
    }
}

/// What happened to a connection. `object` is an `id` of a listener or an endpoint, or of neither.
pub(crate) enum Event {
    Request { object: usize, info: Info, data: Vec<u8> },
    Connected { object: usize, data: Vec<u8> },
    Ended { object: usize, errno: Option<Errno> },
    Other,
}

pub(crate) struct EventQueue {
    pub queue: Queue,
    library: &'static Library,
}

impl EventQueue {
    pub fn open(library: &'static Library, domain: &Domain) -> Result<Self, Errno> {
        let fabric = domain.fabric.as_ptr::<fid_fabric>();
        // SAFETY: the fabric is open, and zeros ask for the defaults.
        let queue = Queue::open(domain, |wait_obj| unsafe {
            let mut attributes = fi_eq_attr { wait_obj, ..mem::zeroed() };
            Object::open(&[&domain.fabric], |out| {
                ((*(*fabric).ops).eq_open)(fabric, &mut attributes, out, ptr::null_mut())
            })
        })?;
        Ok(Self { queue, library })
    }

    pub fn read(&mut self) -> Option<Event> {
        #[repr(C)]
        struct Entry(fi_eq_cm_entry, [u8; MAX_EVENT_DATA]);

        let raw = self.queue.object.as_ptr::<fid_eq>();
        // SAFETY: zeros are a valid entry, the calls are told its size, and the `fi_info` of a
        // request is ours to free.
        unsafe {
            let (mut kind, mut entry) = (0, mem::zeroed::<Entry>());
            let place = (&raw mut entry).cast();
            let read = ((*(*raw).ops).read)(raw, &mut kind, place, size_of::<Entry>(), 0);
            let len = match Errno::check(read) {
                Ok(len) => len.checked_sub(size_of::<fi_eq_cm_entry>())?,
                Err(Errno(FI_EAVAIL)) => {
                    let mut failed: fi_eq_err_entry = mem::zeroed();
                    Errno::check(((*(*raw).ops).readerr)(raw, &mut failed, 0)).ok()?;
                    let errno = Some(Errno(failed.err.saturating_abs()));
                    return Some(Event::Ended { object: failed.fid.addr(), errno });
                }
                Err(_) => return None,
            };
            let (object, data) = (entry.0.fid.addr(), entry.1[..len.min(MAX_EVENT_DATA)].to_vec());
            Some(match kind {
                FI_CONNREQ => Info::own(self.library, entry.0.info)
                    .map_or(Event::Other, |info| Event::Request { object, info, data }),
                FI_CONNECTED => Event::Connected { object, data },
                FI_SHUTDOWN => Event::Ended { object, errno: None },
                _ => Event::Other,
            })
        }
    }
}
