//! How to drive an endpoint, decided from what libfabric says about it.

use petasos_na::provider::{Direct, Fence, PLACED_HEAD};

use super::ofi::abi::*;
use super::ofi::{Info, Version};

/// The longest frame that is sent: 256 KiB of data with its head.
pub(super) const MAX_FRAME: usize = (256 << 10) + PLACED_HEAD;
/// The longest message over a kernel stream, where long ones save system calls and lock no memory.
/// It holds the longest frame.
pub(super) const STREAM_MESSAGE: usize = 260 << 10;
/// The longest message elsewhere. A device pins its buffers, and longer data goes one-sidedly.
const DEVICE_MESSAGE: usize = 8 << 10;
/// The most shared receives in software, and the most that a few busy peers get anywhere.
pub(super) const MAX_RECEIVES: usize = 256;
/// The most on a device, where each connection adds its own.
pub(super) const DEVICE_RECEIVES: usize = 2048;
/// The longest message to inject. Beyond it some providers emulate injection with a shared pool.
pub(super) const MAX_INJECT: usize = 512;
/// The longest one-sided operation, so that one does not hold up a connection's messages for long.
pub(super) const MAX_TRANSFER: usize = 16 << 20;
/// The same over a kernel stream, where the default window holds two.
pub(super) const MAX_STREAM_TRANSFER: usize = 1 << 20;

#[derive(Clone, Copy, Debug)]
pub(super) struct Profile {
    /// The size of a buffer, and so of the longest message.
    pub message: usize,
    /// How many receives to keep posted for all peers together: at first, and at most. Each
    /// connection adds one, which a peer may hold by stalling in the middle of a message.
    pub receives: (usize, usize),
    /// How many send buffers one connection may hold.
    pub quota: usize,
    /// A shorter message is injected: its buffer is free again once it is posted.
    pub inject: usize,
    /// Whether such a message may go without a completion, which costs software two system calls.
    /// A device would report its errors through that completion, so there it never does.
    pub silent: bool,
    pub direct: Option<Direct>,
}

/// Whether the provider is software over kernel streams.
pub(super) fn is_stream(info: &Info) -> bool {
    match info.endpoint().protocol {
        FI_PROTO_SOCK_TCP | FI_PROTO_XNET | FI_PROTO_RXM_TCP => true,
        FI_PROTO_RXM => !info.needs(FI_MR_LOCAL),
        _ => false,
    }
}

impl Profile {
    /// `revokes` says that the domain has been set up so that closing a region shuts peers out.
    pub fn of(info: &Info, revokes: bool) -> Self {
        let (endpoint, inject) = (info.endpoint(), info.transmit().inject_size);
        let (message, receives, quota) = match endpoint.protocol {
            // Receives are used in turn, so few of them stay in the cache. The kernel holds the rest.
            _ if is_stream(info) => (STREAM_MESSAGE, 3, 8),
            // Longer messages complete in order across all peers: one that died would stop the rest.
            FI_PROTO_SHM if inject >= 1024 => (inject.min(DEVICE_MESSAGE), 128, 32),
            _ => (DEVICE_MESSAGE, 128, 16),
        };
        let (threshold, max_len) = if is_stream(info) {
            (128 << 10, MAX_STREAM_TRANSFER)
        } else {
            (16 << 10, MAX_TRANSFER)
        };
        Self {
            message: message.min(endpoint.max_msg_size),
            receives: (receives, MAX_RECEIVES.min(info.receive().size)),
            quota,
            // rxd completes an injected message without its context.
            inject: if endpoint.protocol == FI_PROTO_RXD { 0 } else { inject.min(MAX_INJECT) },
            silent: is_stream(info),
            direct: fence(info, revokes).map(|fence| Direct {
                fence,
                put: fence == Fence::Revoke,
                threshold,
                max_len: endpoint.max_msg_size.min(max_len),
                max_advance: endpoint.max_msg_size.min(max_len),
                get_alignment: 1,
            }),
        }
    }
}

/// What ends a loan, or `None` where one-sided access is not to be used.
fn fence(info: &Info, revokes: bool) -> Option<Fence> {
    if info.general().caps & FI_RMA == 0 || info.domain().mr_key_size > size_of::<u64>() {
        return None;
    }
    let is_connected = info.endpoint().r#type == FI_EP_MSG;
    match info.endpoint().protocol {
        _ if revokes => Some(Fence::Revoke),
        FI_PROTO_RDMA_CM_IB_RC | FI_PROTO_IWARP => Some(Fence::Revoke),
        // Closing an endpoint in the middle of a read frees that read twice.
        FI_PROTO_SOCK_TCP if is_connected && info.provider_version() < Version(1, 18) => None,
        // In 1.17 a read holds a spin lock of the peer's, and fails without naming its context. In
        // 2.6 it makes the peer follow a pointer that need not be mapped there.
        FI_PROTO_SHM => None,
        _ if is_connected => Some(Fence::Close),
        _ => Some(Fence::None),
    }
}
