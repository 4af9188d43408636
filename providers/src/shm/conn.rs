//! One shared-memory connection: its socket, its rings, and what each side has lent.

use std::io;
use std::os::fd::{AsFd, AsRawFd};

use petasos_na::fork::ParentOnly;
use petasos_na::frame::violation;
use petasos_na::provider::{ConnId, Credentials, PLACED_HEAD, Sink, Time};
use petasos_na::{Error, ErrorKind, Result};
use socket2::Socket;

use super::notice::{self, Notice};
use super::pools::PeerPool;
use super::ring::{INLINE, Memory, Reader, Writer};
use super::segment::{self, Half};

/// The most pools that one side of a connection maps.
pub(super) const MAX_POOLS: usize = 64;
/// The most notices read at a time.
const NOTICE_TURN: usize = 512;

/// The shortest frame that may go straight into its place.
const PLACED_FROM: usize = 1024;

pub(super) struct Conn {
    pub socket: ParentOnly<Socket>,
    pub serial: u64,
    pub peer: Credentials,
    /// `None` until the dialer's segment has arrived.
    pub rings: Option<Rings>,
    /// While the rings are polled each round: the time and poll of their last traffic. Otherwise
    /// the peer rings.
    pub hot: Option<(Time, u64)>,
    pub unflushed: bool,
    /// Whether the engine waits to hear that there is room.
    pub full: bool,
    /// One bit for each grant word in use.
    pub grants: u128,
    /// The ids of our pools that the peer has been given, and its pools that we have mapped.
    pub shared_pools: Vec<u64>,
    pub pools: Vec<(u64, PeerPool)>,
}

pub(super) enum Notices {
    Read,
    /// The dialer's segment waits in the socket, for want of a descriptor.
    Starved,
}

pub(crate) struct Rings {
    pub(super) writer: Writer<Half>,
    pub(super) reader: Reader<Half>,
}

impl Rings {
    pub fn new([ours, theirs]: [Half; 2]) -> Self {
        Self { writer: Writer::new(ours), reader: Reader::new(theirs) }
    }

    /// Delivers up to `limit` frames, each from a private copy or straight into its place. Returns
    /// how many, and calls `ring` when the peer is waiting for the room that this makes.
    #[inline]
    pub fn receive(
        &mut self,
        conn: ConnId,
        limit: usize,
        scratch: &mut [u8],
        sink: &mut dyn Sink,
        mut ring: impl FnMut(),
    ) -> Result<usize> {
        for count in 0..limit {
            let Some(len) = self.reader.peek() else { return Ok(count) };
            let waited_for = if len <= INLINE {
                sink.frame(conn, &self.reader.inline()[..len]);
                self.reader.consume(len)
            } else {
                self.receive_long(conn, len, scratch, sink)?
            };
            if waited_for {
                ring();
            }
        }
        Ok(limit)
    }

    #[inline(never)]
    fn receive_long(
        &mut self,
        conn: ConnId,
        len: usize,
        scratch: &mut [u8],
        sink: &mut dyn Sink,
    ) -> Result<bool> {
        let Some(copy) = scratch.get_mut(..len).filter(|_| len <= Half::MAX_FRAME) else {
            return Err(violation(format_args!("a frame of {len} bytes in the shared ring")));
        };
        let mut head = [0; PLACED_HEAD];
        // A short frame is copied twice for less than it costs to ask for its place.
        if len >= PLACED_FROM
            && let () = self.reader.copy_out(0, &mut head)
            && let Some(place) = sink.place(conn, &head, len - PLACED_HEAD)
        {
            self.reader.copy_out(PLACED_HEAD, place);
            sink.placed(conn, &head, len - PLACED_HEAD);
        } else {
            self.reader.copy_out(0, copy);
            sink.frame(conn, copy);
        }
        Ok(self.reader.consume(len))
    }
}

impl Conn {
    pub fn new(socket: ParentOnly<Socket>) -> io::Result<Self> {
        let mut peer = libc::ucred { pid: 0, uid: 0, gid: 0 };
        let (fd, mut len) = (socket.as_raw_fd(), size_of_val(&peer) as libc::socklen_t);
        // SAFETY: the option is a `ucred`, and `len` is the size of the one given.
        if unsafe {
            libc::getsockopt(
                fd,
                libc::SOL_SOCKET,
                libc::SO_PEERCRED,
                (&raw mut peer).cast(),
                &mut len,
            )
        } != 0
        {
            return Err(io::Error::last_os_error());
        }
        Ok(Self {
            socket,
            peer: Credentials { uid: peer.uid, pid: peer.pid as u32 },
            serial: 0,
            rings: None,
            hot: None,
            unflushed: false,
            full: false,
            grants: 0,
            shared_pools: Vec::new(),
            pools: Vec::new(),
        })
    }

    /// Notes traffic at this time and poll. Returns whether its rings were not being polled.
    #[inline]
    pub fn warm(&mut self, when: (Time, u64)) -> bool {
        let Some(rings) = &self.rings else { return false };
        let was_cold = self.hot.replace(when).is_none();
        if was_cold {
            rings.reader.wake();
        }
        was_cold
    }

    /// Returns whether anything happened on its rings.
    #[inline]
    pub fn receive(
        &mut self,
        id: ConnId,
        limit: usize,
        scratch: &mut [u8],
        sink: &mut dyn Sink,
    ) -> bool {
        let Some(rings) = &mut self.rings else { return false };
        let room = self.full && rings.writer.has_room();
        if room {
            self.full = false;
            sink.writable(id);
        }
        let received = rings.receive(id, limit, scratch, sink, || ring(&self.socket));
        received.map_err(|error| sink.down(id, error)) != Ok(0) || room
    }

    /// Acts on the notices that have arrived. An error ends the connection.
    pub fn read_notices(&mut self, only_user: Option<u32>) -> Result<Notices> {
        for _ in 0..NOTICE_TURN {
            let gone =
                |_| Error::new(ErrorKind::Disconnected, "the peer's process or engine ended");
            // The kernel drops a file for which we have no descriptor, unless we only peek.
            let is_first = self.rings.is_none();
            let Some(notice) = notice::receive(&self.socket, is_first).map_err(gone)? else {
                break;
            };
            if is_first && notice.lacks_descriptor {
                return Ok(Notices::Starved);
            }
            let Notice { kind, number, .. } = notice;
            match kind {
                _ if is_first => {
                    notice::receive(&self.socket, false).map_err(gone)?;
                    self.admit(notice, only_user)?;
                }
                notice::WRONG_VERSION => return Err(wrong_version(number)),
                notice::WRONG_USER => return Err(wrong_user(number)),
                notice::UNMAPPED => {
                    let cause = Error::from(io::Error::from_raw_os_error(number as i32));
                    return Err(cause.context("the peer cannot map the link's memory"));
                }
                notice::POOL if self.pools.len() < MAX_POOLS => {
                    let pool = notice.file.and_then(|file| PeerPool::map(file.as_fd()));
                    self.pools.extend(pool.map(|pool| (number, pool)));
                }
                notice::POOL_GONE => self.pools.retain(|(id, _)| *id != number),
                _ => {}
            }
        }
        Ok(Notices::Read)
    }

    fn admit(&mut self, first: Notice, only_user: Option<u32>) -> Result<()> {
        // If the refusal cannot be sent, the dialer still sees the socket close.
        if let Some(user) = only_user.filter(|user| *user != self.peer.uid) {
            let _ = notice::send(&self.socket, notice::WRONG_USER, user.into(), None);
            return Err(wrong_user(self.peer.uid.into()));
        }
        if (first.kind, first.number) != (notice::SEGMENT, notice::VERSION) {
            let _ = notice::send(&self.socket, notice::WRONG_VERSION, notice::VERSION, None);
            return Err(wrong_version(first.number));
        }
        let file = first.file.ok_or_else(|| io::Error::from_raw_os_error(libc::EBADF));
        let [theirs, ours] =
            file.and_then(|file| segment::open(file.as_fd())).inspect_err(|error| {
                let errno = error.raw_os_error().unwrap_or(libc::EINVAL) as u64;
                let _ = notice::send(&self.socket, notice::UNMAPPED, errno, None);
            })?;
        self.rings = Some(Rings::new([ours, theirs]));
        Ok(())
    }
}

/// A full socket already holds a doorbell, and a closed one is noticed by reading.
#[cold]
pub(super) fn ring(socket: &Socket) {
    let _ = notice::send(socket, notice::DOORBELL, 0, None);
}

fn wrong_version(theirs: u64) -> Error {
    let text = format!(
        "the peer speaks shared-memory version {theirs} and this side version {}; upgrade the \
         older Petasos",
        notice::VERSION
    );
    Error::new(ErrorKind::VersionMismatch, text)
}

pub(super) fn wrong_user(theirs: u64) -> Error {
    let text = format!(
        "the peer belongs to user {theirs}, and shm admits only the same user; set \
         transports.shm.allow_other_users"
    );
    Error::new(ErrorKind::PermissionDenied, text)
}
