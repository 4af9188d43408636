//! Sends and receives, tagged and not.

use std::ffi::c_void;
use std::ptr::null;

use super::abi::*;
use super::endpoints::{Message, Operation, bytes, range};
use super::profile::Fabric;
use super::{Id, refuse, require, world};

pub const PLAIN: fi_ops_msg = fi_ops_msg {
    size: 0,
    recv: receive_plain,
    recvv: null(),
    recvmsg: null(),
    send: null(),
    sendv: null(),
    sendmsg: send_plain,
    inject: inject_plain,
    senddata: null(),
    injectdata: inject_with_word,
};

pub const TAGGED: fi_ops_tagged = fi_ops_tagged {
    size: 0,
    recv: receive_tagged,
    recvv: null(),
    recvmsg: null(),
    send: null(),
    sendv: null(),
    sendmsg: send_tagged,
    inject: inject_with_word,
};

const ONE_KIND: &str = "an endpoint's messages are all tagged, or none is";
const NO_SILENCE: &str = "on a device, a send needs a completion to report its errors";

/// # Safety
///
/// `message` is as `fi_sendmsg` takes it.
unsafe fn send(id: Id, message: &fi_msg, flags: u64, is_tagged: bool) -> isize {
    let mut world = world();
    require(world.endpoints[id].is_tagged == is_tagged, ONE_KIND);
    require(message.iov_count == 1, "only one buffer at a time is emulated");
    // SAFETY: the caller's promise.
    let (memory, descriptor) = unsafe { (range(&*message.msg_iov), *message.desc) };
    // SAFETY: as above.
    let mut bytes = unsafe { bytes(&memory) }.to_vec();
    let (profile, is_injected) = (world.profile(id), flags & FI_INJECT != 0);
    require(!is_injected || bytes.len() <= profile.inject, "inject_size is the limit");
    let region = if is_injected { None } else { world.local(id, &memory, descriptor, FI_SEND) };
    let (target, sent) = (world.target(id, message.addr), (!is_injected).then(|| bytes.clone()));
    let operation = Operation { endpoint: id, memory, region, address: Some(message.addr), sent };
    let context = match world.post(message.context, operation) {
        Ok(context) => context,
        Err(again) => return again,
    };
    let target = target.filter(|&to| !world.endpoints[to].is_broken);
    let sender = (profile.fabric == Fabric::Verbs).then_some((id, context));
    if target.is_none() && profile.fabric != Fabric::Opx {
        world.lose(id, context);
    } else if sender.is_none() {
        world.complete(id, context, Ok(0));
    }
    if let Some(to) = target
        && (profile.fabric != Fabric::Efa || world.is_in_sequence(id, to))
    {
        world.damage.iter_mut().for_each(|damage| damage(&mut bytes));
        let receiver = world.endpoints[to].receiver;
        world.endpoints[receiver].arrived.push_back(Message { to, bytes, sender });
        world.pair_up(receiver);
    }
    0
}

fn receive(
    id: Id,
    buffer: libc::iovec,
    descriptor: *mut c_void,
    context: *mut c_void,
    is_tagged: bool,
) -> isize {
    let (mut world, memory) = (world(), range(&buffer));
    require(world.endpoints[id].is_tagged == is_tagged, ONE_KIND);
    require(world.endpoints[id].receiver == id, "receives go to the shared queue");
    let region = world.local(id, &memory, descriptor, FI_RECV);
    let operation = Operation { endpoint: id, memory, region, address: None, sent: None };
    match world.post(context, operation) {
        Ok(context) => world.endpoints[id].receives.push_back(context),
        Err(again) => return again,
    }
    world.pair_up(id);
    0
}

unsafe extern "C" fn send_plain(
    endpoint: *mut fid_ep,
    message: *const fi_msg,
    flags: u64,
) -> isize {
    // SAFETY: the arguments are as `fi_sendmsg` takes them.
    unsafe { send(endpoint.addr(), &*message, flags, false) }
}

unsafe extern "C" fn send_tagged(
    endpoint: *mut fid_ep,
    message: *const fi_msg_tagged,
    flags: u64,
) -> isize {
    // SAFETY: the arguments are as `fi_tsendmsg` takes them.
    unsafe {
        let fi_msg_tagged { msg_iov, desc, iov_count, addr, tag, context, data, .. } = *message;
        require(tag == 0, "only one tag is emulated");
        let message = fi_msg { msg_iov, desc, iov_count, addr, context, data };
        send(endpoint.addr(), &message, flags, true)
    }
}

unsafe extern "C" fn receive_plain(
    endpoint: *mut fid_ep,
    start: *mut u8,
    iov_len: usize,
    descriptor: *mut c_void,
    _: u64,
    context: *mut c_void,
) -> isize {
    let buffer = libc::iovec { iov_base: start.cast(), iov_len };
    receive(endpoint.addr(), buffer, descriptor, context, false)
}

unsafe extern "C" fn receive_tagged(
    endpoint: *mut fid_ep,
    start: *mut u8,
    iov_len: usize,
    descriptor: *mut c_void,
    _: u64,
    tag: u64,
    _: u64,
    context: *mut c_void,
) -> isize {
    require(tag == 0, "only one tag is emulated");
    let buffer = libc::iovec { iov_base: start.cast(), iov_len };
    receive(endpoint.addr(), buffer, descriptor, context, true)
}

unsafe extern "C" fn inject_plain(_: *mut fid_ep, _: *const u8, _: usize, _: u64) -> isize {
    refuse(NO_SILENCE)
}

/// The word is a tag, or data for the completion.
unsafe extern "C" fn inject_with_word(
    _: *mut fid_ep,
    _: *const u8,
    _: usize,
    _: u64,
    _: u64,
) -> isize {
    refuse(NO_SILENCE)
}
