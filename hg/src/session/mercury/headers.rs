//! The headers of Mercury's messages. `docs/mercury-protocol.md` describes them.

use crc::{CRC_16_T10_DIF, CRC_32_ISCSI, Crc, Table};
use petasos_na::{Error, ErrorKind, Result};
use smallvec::SmallVec;

use crate::dialect::DEFAULT_PROVIDER;

const MAGIC: [u8; 2] = [0xd7, 5];

const MORE_DATA: u8 = 1;
const NO_RESPONSE: u8 = 2;
const HAS_CHECKSUMS: u8 = 1 << 7;

/// The length of both headers together, in a build without checksums and in one with them.
const SHORT: usize = 16;
const LONG: usize = 20;

/// What Margo puts before the arguments of a call that no handler made.
pub(super) const MARGO_REQUEST: [u8; 8] = (DEFAULT_PROVIDER as u64).to_le_bytes();
/// And before a reply that is no error.
pub(super) const MARGO_REPLY: [u8; 4] = [0; 4];

static HEADER_CRC: Crc<u16> = Crc::<u16>::new(&CRC_16_T10_DIF);
static BODY_CRC: Crc<u32, Table<16>> = Crc::<u32, Table<16>>::new(&CRC_32_ISCSI);

/// How a peer was built and set up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Layout {
    /// Whether its headers have room for checksums; and whether they say so, as from 2.4.1 on.
    pub long: bool,
    pub flagged: bool,
    /// Whether it fills them in.
    pub checked: bool,
}

impl Layout {
    /// What a peer of any build can read, as long as it needs no arguments.
    pub const ANY: Self = Self { long: true, flagged: false, checked: true };

    pub fn len(self) -> usize {
        if self.long { LONG } else { SHORT }
    }

    fn flags(self, overflows: bool) -> u8 {
        (u8::from(overflows) * MORE_DATA) | (u8::from(self.flagged) * HAS_CHECKSUMS)
    }

    fn header_checksum(self, fields: &[u8]) -> [u8; 2] {
        if self.checked { HEADER_CRC.checksum(fields).to_be_bytes() } else { [0; 2] }
    }

    /// The checksum to send for the body that is made of `parts`.
    pub fn checksum(self, parts: &[&[u8]]) -> u32 {
        let mut digest = BODY_CRC.digest();
        parts.iter().filter(|_| self.checked).for_each(|part| digest.update(part));
        digest.finalize()
    }
}

/// What follows the headers of a message.
#[derive(Clone, Copy)]
pub(super) struct Framing {
    /// Whether it is only a handle, to the real body.
    pub overflows: bool,
    /// That of the real body, or 0.
    pub checksum: u32,
}

impl Framing {
    pub fn verify(self, body: &[u8]) -> Result<()> {
        if self.checksum == 0 || body.is_empty() || self.checksum == BODY_CRC.checksum(body) {
            return Ok(());
        }
        Err(Error::new(ErrorKind::Corrupted, "the checksum of a message is wrong"))
    }
}

pub(super) type Bytes = SmallVec<[u8; 48]>;

#[derive(Clone, Copy)]
pub(super) struct Request {
    pub id: u64,
    pub one_way: bool,
    pub cookie: u8,
    pub layout: Layout,
    pub framing: Framing,
}

fn field<const N: usize>(message: &[u8], at: usize) -> Option<[u8; N]> {
    message.get(at..)?.first_chunk().copied()
}

/// Whether the rest of a message from `at` on is exactly one handle.
fn is_handle(message: &[u8], at: usize) -> bool {
    field(message, at).is_some_and(|len| u64::from_le_bytes(len) == (message.len() - at - 8) as u64)
}

/// Whether a header's checksum is there. It is an error if it is wrong.
fn is_checked(found: [u8; 2], fields: &[u8]) -> Option<bool> {
    let (found, expected) = (u16::from_be_bytes(found), HEADER_CRC.checksum(fields));
    (found == expected || found == 0).then_some(found == expected)
}

impl Request {
    /// The header's fields in the sender's own byte order, which is what their checksum is of.
    fn fields(id: u64, flags: u8, cookie: u8) -> Bytes {
        MAGIC.into_iter().chain(id.to_le_bytes()).chain([flags, cookie]).collect()
    }

    /// Reads the headers, and returns them with the rest. `usual` says whether they are long if the
    /// message does not show that.
    pub fn read(message: &[u8], usual: bool) -> Option<(Self, &[u8])> {
        let [flags, cookie] = field(message, 10).filter(|_| message.starts_with(&MAGIC))?;
        let (id, hash) = (u64::from_be_bytes(field(message, 2)?), field(message, 12)?);
        let (flagged, overflows) = (flags & HAS_CHECKSUMS != 0, flags & MORE_DATA != 0);
        let checked = is_checked(hash, &Self::fields(id, flags, cookie));
        let long = match field::<8>(message, SHORT) {
            _ if flagged || checked == Some(true) && hash != [0; 2] => true,
            _ if message.len() < LONG => false,
            _ if overflows => is_handle(message, LONG),
            // Margo's header is an id, of which the third and fourth bytes are zero.
            Some(MARGO_REQUEST) if id >> 32 != 0 => false,
            Some([.., 0, 0]) if id >> 32 != 0 => true,
            Some(_) if id >> 32 != 0 => false,
            _ => usual,
        };
        let layout = Layout { long, flagged, checked: long && checked? };
        let checksum = if layout.checked { u32::from_be_bytes(field(message, SHORT)?) } else { 0 };
        let (one_way, framing) = (flags & NO_RESPONSE != 0, Framing { overflows, checksum });
        Some((Self { id, one_way, cookie, layout, framing }, message.get(layout.len()..)?))
    }

    pub fn write(self, to: &mut Bytes) {
        let Self { id, one_way, cookie, layout, framing } = self;
        let flags = layout.flags(framing.overflows) | (u8::from(one_way) * NO_RESPONSE);
        to.extend(MAGIC.into_iter().chain(id.to_be_bytes()).chain([flags, cookie]));
        if layout.long {
            to.extend(layout.header_checksum(&Self::fields(id, flags, cookie)));
            to.extend([0; 2]);
        }
        to.extend(framing.checksum.to_be_bytes());
    }
}

#[derive(Clone, Copy)]
pub(super) struct Reply {
    /// An `hg_return_t`.
    pub code: u8,
    pub cookie: u8,
    pub layout: Layout,
    pub framing: Framing,
}

impl Reply {
    pub fn read(message: &[u8], long: bool) -> Option<(Self, &[u8])> {
        let [code, flags, high, cookie] = field(message, 0)?;
        let checked = long && is_checked(field(message, 4)?, &[code, flags, cookie, high])?;
        let layout = Layout { long, flagged: flags & HAS_CHECKSUMS != 0, checked };
        let rest = message.get(layout.len()..)?;
        let checksum = if checked { u32::from_be_bytes(field(message, SHORT)?) } else { 0 };
        let framing = Framing { overflows: flags & MORE_DATA != 0, checksum };
        Some((Self { code, cookie, layout, framing }, rest))
    }

    /// The layout of the peer that gave this answer to a call of Margo's `__identity__`.
    pub fn layout_of_identity(message: &[u8]) -> Option<Layout> {
        let is_string = |at: usize| match field(message, at).map(u64::from_le_bytes) {
            Some(0) => message.len() == at + 8,
            len => len.is_some_and(|len| Some((message.len() - at) as u64) == len.checked_add(10)),
        };
        let long = match (message.first()?, message.len()) {
            // Mercury's own refusal has a second header's worth of bytes for a body.
            (1.., len) => len > 2 * 12,
            (0, len) => len == LONG + 4 || len > LONG + 4 && is_string(LONG + 4),
        };
        // A header of zeros has a checksum of 0, so that proves nothing. One more never hurts.
        Self::read(message, long).map(|(reply, _)| Layout { checked: long, ..reply.layout })
    }

    pub fn write(self, to: &mut Bytes) {
        let Self { code, cookie, layout, framing } = self;
        let (start, flags) = (to.len(), layout.flags(framing.overflows));
        to.extend([code, flags, 0, cookie]);
        if layout.long {
            to.extend(layout.header_checksum(&[code, flags, cookie, 0]));
        }
        let header = layout.len() - 4;
        to.resize(start + header, 0);
        to.extend(framing.checksum.to_be_bytes());
        if code != 0 {
            to.resize(start + 2 * header, 0);
        }
    }
}
