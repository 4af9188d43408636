//! A socket for each core, all at one port.
//!
//! `SO_REUSEPORT` would let any process of the same user bind there too. But the kernel judges a new
//! socket by the latest one at its address, so a *guard* without that option is bound last. It is
//! connected to itself, and gets no packets.

use std::io;
use std::mem::MaybeUninit;
use std::net::SocketAddr;
use std::os::fd::{AsFd, AsRawFd};

use petasos_na::fork::ParentOnly;
use petasos_na::log;
use socket2::{Domain, SockRef, Type};

use super::Socket;
use crate::host;

/// It keeps others from the port for as long as it lasts.
pub(crate) type Guard = ParentOnly<socket2::Socket>;

/// Binds sockets beside `first` until there are `count`. The kernel runs `program` to pick one for each
/// datagram, by their order. Without that, each sender always reaches the same one.
pub(crate) fn share(
    first: &Socket,
    count: usize,
    program: Option<&[libc::sock_filter]>,
) -> io::Result<(Vec<Socket>, Vec<Guard>)> {
    let at = first.bound()?;
    // Only now: it has been bound without, so the port was free.
    SockRef::from(first).set_reuse_port(true)?;
    let others = (1..count).map(|_| Socket::open(at, true)).collect::<io::Result<Vec<_>>>()?;
    if let Some(Err(error)) = program.map(|program| steer(first, program)) {
        log!(warn, %error, "the kernel will not steer packets, so cores pass them on, which is slower");
    }
    let admit_guards = |admit| {
        others.iter().chain([first]).try_for_each(|it| SockRef::from(it).set_reuse_address(admit))
    };
    admit_guards(true)?;
    let guards = if at.ip().is_unspecified() {
        let all = host::interfaces()?.into_iter().filter(|it| at.is_ipv6() || it.ip.is_ipv4());
        // Where an address cannot be bound, nobody else can bind it either.
        all.filter_map(|it| guard(it.scoped(it.ip, at.port())).ok()).collect()
    } else {
        vec![guard(at)?]
    };
    admit_guards(false)?;
    Ok((others, guards))
}

fn guard(at: SocketAddr) -> io::Result<Guard> {
    let guard =
        ParentOnly::open(|| socket2::Socket::new(Domain::for_address(at), Type::DGRAM, None))?;
    guard.set_reuse_address(true)?;
    guard.bind(&at.into())?;
    guard.set_reuse_address(false)?;
    guard.connect(&at.into())?;
    Ok(guard)
}

fn steer(socket: &Socket, program: &[libc::sock_filter]) -> io::Result<()> {
    // The kernel is given the padding too. That is zeroed in place, as a move would not keep it.
    let mut header = MaybeUninit::<libc::sock_fprog>::uninit();
    // SAFETY: it is ours to write, and zeros are an empty program.
    let fields = unsafe {
        header.as_mut_ptr().write_bytes(0, 1);
        header.assume_init_mut()
    };
    (fields.len, fields.filter) = (program.len() as _, program.as_ptr().cast_mut());
    let (fd, option) = (socket.as_fd().as_raw_fd(), libc::SO_ATTACH_REUSEPORT_CBPF);
    let (value, len) = (header.as_ptr().cast(), size_of_val(&header) as _);
    // SAFETY: the kernel only reads the program, which has the stated length.
    let result = unsafe { libc::setsockopt(fd, libc::SOL_SOCKET, option, value, len) };
    if result == 0 { Ok(()) } else { Err(io::Error::last_os_error()) }
}
