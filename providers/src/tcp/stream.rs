//! One TCP connection: gathering frames into few writes, and reading data into its destination.

use std::io::{self, IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::os::fd::AsRawFd;
use std::time::Duration;

use petasos_na::fork::ParentOnly;
use petasos_na::provider::{ConnId, Full, Sink};
use petasos_na::{Error, ErrorKind, Result, copy};
use rustix::io::Errno;
use rustix::net::{RecvAncillaryBuffer, RecvFlags};
use socket2::{Socket, TcpKeepalive};

use super::framing::{Framing, PREFIX};
use crate::room::reserve;

/// Gathered frames are written once they reach this size; a frame this long is not gathered.
const GATHER: usize = 32 << 10;
/// The bytes that one connection may read in one poll.
const READ_TURN: usize = 1 << 20;
/// How much is read past placed data: enough for the next head, and little to copy if it is data.
const LOOKAHEAD: usize = 512;
/// A peer that vanishes while its link is idle is noticed after about two minutes.
const KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10))
    .with_retries(6);

pub(super) struct Stream {
    pub socket: ParentOnly<Socket>,
    framing: Framing,
    /// Bytes that the kernel has not taken, from `written` on.
    out: Vec<u8>,
    written: usize,
    /// Whether the kernel's buffer was full at the last write.
    pub blocked: bool,
    /// Whether a write failed. What the peer sent before is still read; that reports the end.
    broken: bool,
    /// Why, if the fault was ours.
    cause: Option<Error>,
}

impl Stream {
    pub fn new(socket: ParentOnly<Socket>) -> io::Result<Self> {
        socket.set_tcp_nodelay(true)?;
        socket.set_tcp_keepalive(&KEEPALIVE)?;
        let framing = Framing::default();
        Ok(Self {
            socket,
            framing,
            out: Vec::new(),
            written: 0,
            blocked: false,
            broken: false,
            cause: None,
        })
    }

    pub fn has_output(&self) -> bool {
        !self.out.is_empty()
    }

    /// Takes a frame. `spare` is a buffer that the connections of a provider pass around.
    #[inline]
    pub fn send(&mut self, head: &[u8], body: &[u8], spare: &mut Vec<u8>) -> Result<(), Full> {
        if self.blocked {
            return Err(Full);
        }
        if self.out.capacity() == 0 {
            std::mem::swap(&mut self.out, spare);
        }
        let is_gathered = self.out.len() + PREFIX + head.len() + body.len() < GATHER;
        if !self.make_room(PREFIX + head.len() + if is_gathered { body.len() } else { 0 }) {
            return Ok(());
        }
        self.out.extend_from_slice(&((head.len() + body.len()) as u32).to_le_bytes());
        self.out.extend_from_slice(head);
        if is_gathered {
            copy::append(&mut self.out, body);
        } else {
            self.write(body, spare);
        }
        Ok(())
    }

    /// Whether `len` more bytes can be gathered. If not, the connection ends.
    #[inline]
    fn make_room(&mut self, len: usize) -> bool {
        reserve(&mut self.out, len).map_err(|error| self.give_up(Some(error))).is_ok()
    }

    /// The stream now has a hole: makes sure that reading ends.
    #[cold]
    fn give_up(&mut self, cause: Option<Error>) {
        (self.broken, self.cause) = (true, self.cause.take().or(cause));
        let _ = self.socket.shutdown(Shutdown::Both);
    }

    /// Writes what is gathered and then `body`. What the kernel does not take is copied, so that
    /// no pointer to the engine's memory outlives the call.
    pub fn write(&mut self, body: &[u8], spare: &mut Vec<u8>) {
        let gathered = &self.out[self.written..];
        let total = gathered.len() + body.len();
        let result = match body {
            _ if self.broken || total == 0 => Ok(total),
            [] => self.socket.send_with_flags(gathered, libc::MSG_NOSIGNAL),
            _ => self
                .socket
                .send_vectored_with_flags(&[gathered, body].map(IoSlice::new), libc::MSG_NOSIGNAL),
        };
        let taken = match result {
            Ok(taken) => taken,
            Err(error)
                if matches!(
                    error.kind(),
                    io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted
                ) =>
            {
                0
            }
            Err(_) => {
                self.give_up(None);
                total
            }
        };
        let of_gathered = taken.min(total - body.len());
        let rest = &body[taken - of_gathered..];
        self.blocked = taken < total && self.make_room(rest.len());
        if self.blocked {
            self.written += of_gathered;
            copy::append(&mut self.out, rest);
        } else {
            self.out.clear();
            self.written = 0;
            let emptied = std::mem::take(&mut self.out);
            if emptied.capacity() > spare.capacity() {
                *spare = emptied;
            }
        }
    }

    /// Reads what has arrived, up to its share. Returns whether there was anything.
    #[inline]
    pub fn read(&mut self, conn: ConnId, buffer: &mut [u8], sink: &mut dyn Sink) -> Result<bool> {
        let mut total = 0;
        while total < READ_TURN {
            let (result, placed, room) = match self.framing.destination(conn, sink) {
                Some(destination) => {
                    let placed = destination.len();
                    let mut parts = [destination, &mut buffer[..LOOKAHEAD]].map(IoSliceMut::new);
                    let mut control = RecvAncillaryBuffer::default();
                    let result = rustix::net::recvmsg(
                        &self.socket,
                        &mut parts,
                        &mut control,
                        RecvFlags::empty(),
                    );
                    (result.map(|message| message.bytes), placed, placed + LOOKAHEAD)
                }
                None => {
                    let result = rustix::net::recv(&self.socket, &mut *buffer, RecvFlags::empty());
                    (result.map(|(count, _)| count), 0, buffer.len())
                }
            };
            let count = match result {
                Err(Errno::AGAIN | Errno::INTR) => break,
                Ok(0) | Err(_) if let Some(cause) = self.cause.take() => return Err(cause),
                Ok(0) => return Err(ended("the peer closed the connection")),
                Err(error) => return Err(ended(&io::Error::from(error).to_string())),
                Ok(count) => count,
            };
            if placed > 0 {
                self.framing.advance(conn, count.min(placed), sink);
            }
            self.framing.feed(conn, &buffer[..count.saturating_sub(placed)], sink)?;
            total += count;
            if count < room {
                break;
            }
        }
        Ok(total > 0)
    }

    /// What the kernel has measured, which at first is the time of its handshake.
    pub fn round_trip(&self) -> Duration {
        // SAFETY: any bytes are such a value, and the call is told its size. If it fails, it stays zero.
        let info = unsafe {
            let mut info: libc::tcp_info = std::mem::zeroed();
            let (place, mut len) = ((&raw mut info).cast(), size_of_val(&info) as libc::socklen_t);
            libc::getsockopt(
                self.socket.as_raw_fd(),
                libc::IPPROTO_TCP,
                libc::TCP_INFO,
                place,
                &mut len,
            );
            info
        };
        Duration::from_micros(info.tcpi_rtt.into())
    }

    /// Whether the peer's kernel has everything. Until then, closing could lose some.
    pub fn is_drained(&self) -> bool {
        let mut unacknowledged: libc::c_int = 0;
        // SAFETY: this request writes one `int`, to the place given.
        let failed =
            unsafe { libc::ioctl(self.socket.as_raw_fd(), libc::TIOCOUTQ, &mut unacknowledged) };
        self.broken || self.out.is_empty() && (failed != 0 || unacknowledged == 0)
    }
}

fn ended(cause: &str) -> Error {
    Error::new(ErrorKind::Disconnected, format!("{cause}; its process may have ended"))
}
