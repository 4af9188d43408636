//! The control messages that accompany datagrams into and out of the kernel.

use std::net::IpAddr;

use libc::c_int;
use zerocopy::{FromBytes, Immutable, IntoBytes};

/// The kernel's `cmsghdr`. Each one, and its data, begins at a multiple of [`ALIGN`].
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Header {
    /// The length of the header and the data.
    len: usize,
    level: c_int,
    kind: c_int,
}

const ALIGN: usize = size_of::<usize>();

/// Room for the longest series: a local IPv6 address, and an error with its sender.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub(super) struct Control([u8; 128]);

/// What the kernel says about a message.
#[derive(Clone, Copy, Default)]
pub(super) struct Notes {
    /// The address of this host that it was sent to.
    pub local: Option<IpAddr>,
    /// The length of each datagram, if it is a run of them.
    pub segment: Option<usize>,
    /// Whether it quotes a datagram that found its port closed.
    pub refused: bool,
}

impl Control {
    pub const EMPTY: Self = Self([0; 128]);

    /// Asks to send from `local`, in datagrams of `segment` bytes. Returns the length used.
    pub fn encode(&mut self, local: Option<IpAddr>, segment: Option<u16>) -> usize {
        // `in_pktinfo` and `in6_pktinfo`, with the interface left to the routing table.
        let used = match local {
            Some(IpAddr::V4(ip)) => self.put(
                0,
                libc::SOL_IP,
                libc::IP_PKTINFO,
                [[0; 4], ip.octets(), [0; 4]].as_bytes(),
            ),
            Some(IpAddr::V6(ip)) => {
                let mut info = [0; 20];
                info[..16].copy_from_slice(&ip.octets());
                self.put(0, libc::SOL_IPV6, libc::IPV6_PKTINFO, &info)
            }
            None => 0,
        };
        segment
            .map_or(used, |size| self.put(used, libc::SOL_UDP, libc::UDP_SEGMENT, size.as_bytes()))
    }

    fn put(&mut self, at: usize, level: c_int, kind: c_int, data: &[u8]) -> usize {
        let len = size_of::<Header>() + data.len();
        let (header, rest) = self.0[at..at + len].split_at_mut(size_of::<Header>());
        header.copy_from_slice(Header { len, level, kind }.as_bytes());
        rest.copy_from_slice(data);
        at + len.next_multiple_of(ALIGN)
    }

    /// Reads the `len` bytes that the kernel wrote.
    pub fn decode(&self, len: usize) -> Notes {
        let (mut rest, mut notes) = (self.0.get(..len).unwrap_or_default(), Notes::default());
        while let Ok((header, _)) = Header::read_from_prefix(rest)
            && let Some(data) = rest.get(size_of::<Header>()..header.len)
        {
            match (header.level, header.kind) {
                (libc::SOL_IP, libc::IP_PKTINFO) => {
                    notes.local = read::<[[u8; 4]; 2]>(data).map(|[_interface, ip]| ip.into());
                }
                (libc::SOL_IPV6, libc::IPV6_PKTINFO) => {
                    notes.local = read::<[u8; 16]>(data).map(IpAddr::from);
                }
                (libc::SOL_UDP, libc::UDP_GRO) => {
                    notes.segment = read::<u32>(data).map(|size| size as usize);
                }
                (libc::SOL_IP, libc::IP_RECVERR) | (libc::SOL_IPV6, libc::IPV6_RECVERR) => {
                    notes.refused = read(data) == Some(libc::ECONNREFUSED);
                }
                _ => {}
            }
            rest = rest.get(header.len.next_multiple_of(ALIGN)..).unwrap_or_default();
        }
        notes
    }
}

fn read<T: FromBytes>(data: &[u8]) -> Option<T> {
    T::read_from_prefix(data).ok().map(|(value, _)| value)
}
