//! One-sided reads and writes. The bytes move as late as they can, to give a revocation its chance.

use std::ptr::{self, null};

use super::abi::*;
use super::endpoints::{Operation, range};
use super::profile::Fabric;
use super::{Id, World, require, world};

pub const OPERATIONS: fi_ops_rma = fi_ops_rma {
    size: 0,
    read: null(),
    readv: null(),
    readmsg: read,
    write: null(),
    writev: null(),
    writemsg: write,
};

pub struct Transfer {
    from: Id,
    to: Id,
    context: usize,
    remote: fi_rma_iov,
    is_read: bool,
}

unsafe extern "C" fn read(endpoint: *mut fid_ep, message: *const fi_msg_rma, _: u64) -> isize {
    // SAFETY: the arguments are as `fi_readmsg` takes them.
    unsafe { start(endpoint.addr(), &*message, true) }
}

unsafe extern "C" fn write(endpoint: *mut fid_ep, message: *const fi_msg_rma, flags: u64) -> isize {
    require(flags & FI_DELIVERY_COMPLETE != 0, "only then has a write arrived when it completes");
    // SAFETY: the arguments are as `fi_writemsg` takes them.
    unsafe { start(endpoint.addr(), &*message, false) }
}

/// # Safety
///
/// `message` is as `fi_readmsg` takes it.
unsafe fn start(from: Id, message: &fi_msg_rma, is_read: bool) -> isize {
    let mut world = world();
    require([message.iov_count, message.rma_iov_count] == [1; 2], "only one buffer is emulated");
    // SAFETY: the caller's promise.
    let (memory, descriptor, remote) =
        unsafe { (range(&*message.msg_iov), *message.desc, message.rma_iov.read()) };
    require(memory.len() == remote.len, "both sides of a transfer are equally long");
    let region = world.local(from, &memory, descriptor, if is_read { FI_READ } else { FI_WRITE });
    let (target, address) = (world.target(from, message.addr), Some(message.addr));
    let operation = Operation { endpoint: from, memory, region, address, sent: None };
    match (world.post(message.context, operation), target) {
        (Err(again), _) => return again,
        (Ok(context), None) => world.lose(from, context),
        (Ok(context), Some(to)) => {
            let object = &world.objects[from];
            let by_device = object.profile.device_rdma.is_some_and(|it| object.version >= it);
            let queue = world.endpoints[if by_device { from } else { to }].completions;
            world.queues[queue].start(Transfer { from, to, context, remote, is_read });
        }
    }
    0
}

impl World {
    pub fn carry_out(&mut self, Transfer { from, to, context, remote, is_read }: Transfer) {
        let is_up = |id| self.endpoints.0.get(&id).map(|endpoint| !endpoint.is_broken);
        match (is_up(from), is_up(to)) {
            (None, _) => return,
            (Some(true), Some(true)) => {}
            _ => return self.lose(from, context),
        }
        let access = if is_read { FI_REMOTE_READ } else { FI_REMOTE_WRITE };
        let Some(theirs) = self.remote(to, &remote, access) else {
            return self.deny(from, to, context);
        };
        let ours = self.operations[&context].memory.start;
        let (source, sink) = if is_read { (theirs, ours) } else { (ours, theirs) };
        let (source, sink): (*const u8, _) =
            (ptr::with_exposed_provenance(source), ptr::with_exposed_provenance_mut(sink));
        // SAFETY: one side is an operation's memory, and the other is registered.
        unsafe { ptr::copy(source, sink, remote.len) };
        self.complete(from, context, Ok(0));
    }

    /// Ends a transfer that its key does not allow.
    fn deny(&mut self, from: Id, to: Id, context: usize) {
        let fabric = self.profile(from).fabric;
        require(fabric != Fabric::Opx, "opx reports no bad key, so every key must be good");
        self.complete(from, context, Err((libc::EIO, 10)));
        if fabric == Fabric::Verbs {
            // No event tells either side.
            self.break_down(from);
            self.break_down(to);
        }
    }
}
