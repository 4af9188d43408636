//! A UDP socket that moves many datagrams with each system call.
//!
//! Runs of equal datagrams cross the kernel as one (`UDP_SEGMENT`, `UDP_GRO`), and several runs
//! share a call (`sendmmsg`, `recvmmsg`).

use std::io::{self, IoSlice};
use std::mem::{MaybeUninit, zeroed};
use std::net::{IpAddr, SocketAddr};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::ptr;

use libc::{c_int, mmsghdr};
use petasos_na::fork::ParentOnly;
use socket2::{Domain, SockAddr, Type};

use super::control::{self, Control};
use crate::datagram::carrier::{Arrival, Datagram};

/// The size asked for each of the kernel's buffers. It grants no more than `net.core.rmem_max` and
/// `net.core.wmem_max`.
const BUFFER_BYTES: usize = 4 << 20;

/// The most datagrams in one call to send, and so in a run, which suits every kernel.
const SEND_BATCH: usize = 64;

/// The most bytes in a run: what one IP packet could hold.
const MAX_RUN_BYTES: usize = 65_000;

/// The most runs in one call to receive, and the room for each.
const RECEIVE_BATCH: usize = 16;
const SLOT_BYTES: usize = 64 << 10;

/// The two ends of a datagram's way.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct Path {
    pub remote: SocketAddr,
    /// On a wildcard socket, the address that the peer wrote to and expects answers from.
    pub local: Option<IpAddr>,
}

pub(crate) struct Socket {
    inner: ParentOnly<socket2::Socket>,
    /// Whether the kernel can cut runs into datagrams.
    segments: bool,
    /// Whether a call failed, as one does whenever the kernel queues an ICMP error.
    has_errors: bool,
}

impl Socket {
    pub fn bind(at: SocketAddr) -> io::Result<Self> {
        Self::open(at, false)
    }

    pub(super) fn open(at: SocketAddr, shares_port: bool) -> io::Result<Self> {
        let kind = Type::DGRAM.nonblocking();
        let inner = ParentOnly::open(|| socket2::Socket::new(Domain::for_address(at), kind, None))?;
        inner.set_recv_buffer_size(BUFFER_BYTES)?;
        inner.set_send_buffer_size(BUFFER_BYTES)?;
        let set = |level, option, value| set_option(&inner, level, option, value);
        let is_wildcard = c_int::from(at.ip().is_unspecified());
        if at.is_ipv4() {
            set(libc::SOL_IP, libc::IP_PKTINFO, is_wildcard)?;
        } else {
            set(libc::SOL_IPV6, libc::IPV6_RECVPKTINFO, is_wildcard)?;
            let _ = set(libc::SOL_IPV6, libc::IPV6_RECVERR, 1);
        }
        // These only make things quicker, so a kernel may lack them.
        let _ = set(libc::SOL_IP, libc::IP_RECVERR, 1);
        let _ = set(libc::SOL_UDP, libc::UDP_GRO, 1);
        let segments = set(libc::SOL_UDP, libc::UDP_SEGMENT, 0).is_ok();
        if shares_port {
            inner.set_reuse_port(true)?;
        }
        inner.bind(&at.into())?;
        Ok(Self { inner, segments, has_errors: false })
    }

    pub fn bound(&self) -> io::Result<SocketAddr> {
        self.inner.local_addr()?.as_socket().ok_or_else(|| io::ErrorKind::InvalidData.into())
    }

    /// Sends the leading `datagrams`, and returns how many are gone: sent, or beyond sending.
    pub fn send(&mut self, path: &Path, datagrams: &[Datagram<'_>]) -> usize {
        let (mut gone, mut failures) = (0, 0);
        while gone < datagrams.len() {
            // A first failure may only report an ICMP error about some other datagram. After a
            // second, the route may be too narrow for the run, or its device unable to cut it; single
            // datagrams get through, in IP fragments if need be.
            match self.send_batch(path, &datagrams[gone..], self.segments && failures < 2) {
                Ok(sent) => gone += sent,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) if error.raw_os_error() == Some(libc::ENOBUFS) => break,
                Err(error) => {
                    self.has_errors = true;
                    failures += 1;
                    if failures > 2 {
                        petasos_na::log!(trace, %error, to = %path.remote, "a datagram was not sent");
                        gone += 1;
                    }
                }
            }
        }
        gone
    }

    /// One system call. It returns how many datagrams left, which is at least one.
    fn send_batch(
        &self,
        path: &Path,
        datagrams: &[Datagram<'_>],
        segment: bool,
    ) -> io::Result<usize> {
        let datagrams = &datagrams[..datagrams.len().min(SEND_BATCH)];
        let name = SockAddr::from(path.remote);
        let mut slices = [const { MaybeUninit::<[IoSlice<'_>; 2]>::uninit() }; SEND_BATCH];
        let mut controls = [const { MaybeUninit::<Control>::uninit() }; SEND_BATCH];
        let mut messages = [const { MaybeUninit::<mmsghdr>::uninit() }; SEND_BATCH];
        for (pair, datagram) in slices.iter_mut().zip(datagrams) {
            pair.write([IoSlice::new(datagram.head), IoSlice::new(datagram.body)]);
        }
        // Run `n` is `datagrams[bounds[n]..bounds[n + 1]]`.
        let (mut bounds, mut runs) = ([0; SEND_BATCH + 1], 0);
        for (message, control) in messages.iter_mut().zip(&mut controls) {
            let start = usize::from(bounds[runs]);
            let Some(first) = datagrams.get(start) else { break };
            let len = if segment { run_len(&datagrams[start..]) } else { 1 };
            let control = control.write(Control::EMPTY);
            let control_len = control.encode(path.local, (len > 1).then_some(first.len() as u16));
            let header = &mut message.write(empty_message()).msg_hdr;
            (header.msg_name, header.msg_namelen) = (name.as_ptr().cast_mut().cast(), name.len());
            header.msg_iov = slices[start..].as_ptr().cast_mut().cast();
            header.msg_iovlen = (2 * len) as _;
            header.msg_control = ptr::from_mut(control).cast();
            header.msg_controllen = control_len as _;
            runs += 1;
            bounds[runs] = (start + len) as u8;
        }
        // SAFETY: the first `runs` messages are initialized, and so is all that they point to, which
        // outlives the call. `IoSlice` has the layout of `iovec`.
        let sent = unsafe {
            libc::sendmmsg(self.inner.as_raw_fd(), messages.as_mut_ptr().cast(), runs as _, 0)
        };
        match usize::try_from(sent) {
            Ok(sent @ 1..) => Ok(bounds[sent].into()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Reports one batch of arrivals, and returns whether there were any.
    pub fn receive(
        &mut self,
        inbox: &mut Inbox,
        mut report: impl FnMut(Path, Arrival<'_>),
    ) -> bool {
        let received = inbox.fill(self.as_fd(), 0).unwrap_or_else(|_| {
            self.has_errors = true;
            // The failure has taken the error's notice, so the datagrams behind it can be read now.
            inbox.fill(self.as_fd(), 0).unwrap_or(0)
        });
        for (path, notes, run) in inbox.messages(received) {
            let datagrams = run.chunks(notes.segment.unwrap_or(run.len()).max(1));
            datagrams.for_each(|datagram| report(path, Arrival::Datagram(datagram)));
        }
        // A peer's last datagrams come before the news of its end.
        if !self.has_errors || received == RECEIVE_BATCH {
            return received > 0;
        }
        let errors = inbox.fill(self.as_fd(), libc::MSG_ERRQUEUE).unwrap_or(0);
        self.has_errors = errors == RECEIVE_BATCH;
        for (path, _, quoted) in inbox.messages(errors).filter(|(_, notes, _)| notes.refused) {
            report(path, Arrival::Refused(quoted));
        }
        received + errors > 0
    }
}

impl AsFd for Socket {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.inner.as_fd()
    }
}

/// How many of the leading `datagrams` make a run: of one length, except that the last may be shorter.
fn run_len(datagrams: &[Datagram<'_>]) -> usize {
    let size = datagrams[0].len();
    let fitting = &datagrams[..datagrams.len().min((MAX_RUN_BYTES / size.max(1)).max(1))];
    let odd = fitting.iter().position(|datagram| datagram.len() != size);
    odd.map_or(fitting.len(), |odd| odd + usize::from(fitting[odd].len() < size))
}

/// Room for one call to receive. Pages that no datagram reaches are never touched.
pub(crate) struct Inbox {
    bytes: Vec<u8>,
    envelopes: Box<[Envelope; RECEIVE_BATCH]>,
}

#[derive(Clone, Copy)]
struct Envelope {
    /// Large enough for either family.
    name: libc::sockaddr_in6,
    control: Control,
    control_len: usize,
    len: usize,
}

impl Inbox {
    pub fn new() -> Self {
        // SAFETY: an envelope is plain numbers.
        let envelopes = Box::new(unsafe { zeroed::<[Envelope; RECEIVE_BATCH]>() });
        Self { bytes: vec![0; RECEIVE_BATCH * SLOT_BYTES], envelopes }
    }

    /// Receives, and returns how many messages came.
    fn fill(&mut self, socket: BorrowedFd<'_>, flags: c_int) -> io::Result<usize> {
        let mut slices =
            [libc::iovec { iov_base: ptr::null_mut(), iov_len: SLOT_BYTES }; RECEIVE_BATCH];
        let mut messages = [empty_message(); RECEIVE_BATCH];
        let room = self.envelopes.iter_mut().zip(self.bytes.chunks_exact_mut(SLOT_BYTES));
        for ((message, slice), (envelope, slot)) in messages.iter_mut().zip(&mut slices).zip(room) {
            slice.iov_base = slot.as_mut_ptr().cast();
            let header = &mut message.msg_hdr;
            header.msg_name = (&raw mut envelope.name).cast();
            header.msg_namelen = size_of_val(&envelope.name) as _;
            (header.msg_iov, header.msg_iovlen) = (slice, 1);
            header.msg_control = (&raw mut envelope.control).cast();
            header.msg_controllen = size_of::<Control>() as _;
        }
        // SAFETY: each message points to memory of the stated size that is its alone.
        let received = unsafe {
            let (fd, count) = (socket.as_raw_fd(), RECEIVE_BATCH as _);
            libc::recvmmsg(fd, messages.as_mut_ptr(), count, flags as _, ptr::null_mut())
        };
        let Ok(received) = usize::try_from(received) else {
            let error = io::Error::last_os_error();
            return if error.kind() == io::ErrorKind::WouldBlock { Ok(0) } else { Err(error) };
        };
        for (envelope, message) in self.envelopes.iter_mut().zip(&messages[..received]) {
            envelope.len = (message.msg_len as usize).min(SLOT_BYTES);
            envelope.control_len = message.msg_hdr.msg_controllen as _;
        }
        Ok(received)
    }

    fn messages(&self, count: usize) -> impl Iterator<Item = (Path, control::Notes, &[u8])> {
        let filled = self.envelopes[..count].iter().zip(self.bytes.chunks_exact(SLOT_BYTES));
        filled.map(|(envelope, slot)| {
            let notes = envelope.control.decode(envelope.control_len);
            let path = Path { remote: sender(&envelope.name), local: notes.local };
            (path, notes, &slot[..envelope.len])
        })
    }
}

fn sender(name: &libc::sockaddr_in6) -> SocketAddr {
    let port = u16::from_be(name.sin6_port);
    if c_int::from(name.sin6_family) == libc::AF_INET {
        // An IPv4 address lies where IPv6 has its flow label.
        return (name.sin6_flowinfo.to_ne_bytes(), port).into();
    }
    std::net::SocketAddrV6::new(name.sin6_addr.s6_addr.into(), port, 0, name.sin6_scope_id).into()
}

fn empty_message() -> mmsghdr {
    // SAFETY: it is numbers and raw pointers.
    unsafe { zeroed() }
}

fn set_option(socket: impl AsFd, level: c_int, option: c_int, value: c_int) -> io::Result<()> {
    let (fd, len) = (socket.as_fd().as_raw_fd(), size_of::<c_int>() as _);
    // SAFETY: `value` is `len` bytes long.
    let result = unsafe { libc::setsockopt(fd, level, option, (&raw const value).cast(), len) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}

/// The longest datagram that reaches `remote` in one piece, as far as the kernel knows.
pub(super) fn route_mtu(remote: SocketAddr) -> io::Result<usize> {
    let probe = socket2::Socket::new(Domain::for_address(remote), Type::DGRAM, None)?;
    probe.connect(&remote.into())?;
    let (mtu, headers) = match remote {
        SocketAddr::V4(_) => (rustix::net::sockopt::ip_mtu(&probe)?, 20 + 8),
        SocketAddr::V6(_) => (rustix::net::sockopt::ipv6_mtu(&probe)?, 40 + 8),
    };
    Ok((mtu as usize).saturating_sub(headers))
}
