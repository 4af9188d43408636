//! What the two ends say over their Unix socket, which also tells each when the other has died.
//!
//! A notice is a kind and a number, 64 bits little-endian each, and perhaps a descriptor.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{BorrowedFd, OwnedFd};

use rustix::io::Errno;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use socket2::Socket;

/// The version of these notices and of the segment's layout.
pub(super) const VERSION: u64 = 1;

/// The dialer's first notice: its version, and the segment.
pub(super) const SEGMENT: u64 = 1;
/// The acceptor's last: it does not speak that version, and speaks this one.
pub(super) const WRONG_VERSION: u64 = 2;
/// The acceptor's last: it belongs to this user, and admits no other.
pub(super) const WRONG_USER: u64 = 3;
pub(super) const DOORBELL: u64 = 4;
/// A pool's id, and its file.
pub(super) const POOL: u64 = 5;
pub(super) const POOL_GONE: u64 = 6;
/// The acceptor's last: it could not map the segment, and met this `errno`.
pub(super) const UNMAPPED: u64 = 7;

pub(super) struct Notice {
    pub kind: u64,
    pub number: u64,
    pub file: Option<OwnedFd>,
    /// Whether it has a file that this process could not take.
    pub lacks_descriptor: bool,
}

pub(super) fn send(
    socket: &Socket,
    kind: u64,
    number: u64,
    file: Option<BorrowedFd<'_>>,
) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if file.is_some() {
        control.push(SendAncillaryMessage::ScmRights(file.as_slice()));
    }
    let bytes = [kind, number].map(u64::to_le_bytes);
    sendmsg(socket, &[IoSlice::new(bytes.as_flattened())], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// The next notice, if there is one. An error means that the peer has gone.
pub(super) fn receive(socket: &Socket, peek: bool) -> io::Result<Option<Notice>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let mut bytes = [[0; 8]; 2];
    let parts = &mut [IoSliceMut::new(bytes.as_flattened_mut())];
    let peek = if peek { RecvFlags::PEEK } else { RecvFlags::empty() };
    let message = match recvmsg(socket, parts, &mut control, RecvFlags::CMSG_CLOEXEC | peek) {
        Err(Errno::AGAIN | Errno::INTR) => return Ok(None),
        Ok(message) if message.bytes == 0 => return Err(io::ErrorKind::UnexpectedEof.into()),
        result => result?,
    };
    let file = control.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut files) => files.next(),
        _ => None,
    });
    let [kind, number] = bytes.map(u64::from_le_bytes);
    let lacks_descriptor = file.is_none() && message.flags.contains(ReturnFlags::CTRUNC);
    Ok(Some(Notice { kind, number, file, lacks_descriptor }))
}
