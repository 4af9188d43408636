//! The packets of the protocol, and their bytes.

use super::carrier::MIN_MTU;

const MAGIC: [u8; 2] = *b"Pd";
pub(super) const VERSION: u8 = 1;

/// The length of a data packet before its payload. No other kind has a longer head.
pub(super) const DATA_HEAD: usize = 36;

/// The length of a reset, which no packet that draws one may undercut.
const RESET_LEN: usize = 21;

const RESET: u8 = 0;
pub(super) const CONNECT: u8 = 1;
const CHALLENGE: u8 = 2;
const ACCEPT: u8 = 3;
const DATA: u8 = 4;
const ACK: u8 = 5;

/// A counter that wraps. It has no `Ord`, because it compares circularly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Number(pub u32);

impl Number {
    pub fn plus(self, steps: usize) -> Self {
        Self(self.0.wrapping_add(steps as u32))
    }

    /// The steps forward from `earlier`, which are billions if that is in fact later.
    pub fn since(self, earlier: Self) -> usize {
        self.0.wrapping_sub(earlier.0) as usize
    }

    pub fn is_after(self, other: Self) -> bool {
        self.0.wrapping_sub(other.0).cast_signed() > 0
    }
}

/// One end of a connection. The incarnation is random, so a later user of the slot, in this process
/// or in its successor, is never taken for the earlier one.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct End {
    pub slot: u32,
    pub incarnation: u32,
}

/// What each side announces in the handshake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Terms {
    /// The longest packet to exchange.
    pub mtu: u16,
    /// How many packets it takes, counted from the first that it lacks.
    pub window: u16,
    /// The number of this handshake packet. Its sequence numbers and serials go on from there.
    pub start: Number,
}

/// What a side has received.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Receipt {
    /// The first sequence number that it lacks.
    pub next: Number,
    /// The serial of a transmission. Whatever arrived before that one, the packet acknowledges.
    pub echo: Number,
}

/// Why a connection is reset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Reason {
    Unknown = 0,
    Closed = 1,
    Refused = 2,
    Version = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Body<'a> {
    Reset(Reason),
    Connect {
        terms: Terms,
        cookie: u64,
    },
    Challenge {
        cookie: u64,
    },
    Accept(Terms),
    /// `sequence` names the payload, and `serial` this transmission of it.
    Data {
        receipt: Receipt,
        sequence: Number,
        serial: Number,
        payload: &'a [u8],
    },
    /// Bit `n` of `held` says that packet `receipt.next + n` has arrived.
    Ack {
        receipt: Receipt,
        held: &'a [u8],
    },
    /// Anything but a reset, in another version of the protocol.
    Foreign,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Packet<'a> {
    pub to: End,
    pub from: End,
    pub body: Body<'a>,
}

impl<'a> Packet<'a> {
    pub fn parse(bytes: &'a [u8]) -> Option<Self> {
        let mut reader = Reader(bytes);
        let [magic @ .., version, kind] = reader.take::<4>()?;
        if magic != MAGIC || bytes.len() < RESET_LEN {
            return None;
        }
        let (to, from) = (reader.end()?, reader.end()?);
        let body = match kind {
            RESET => Body::Reset(match reader.take()? {
                [1] => Reason::Closed,
                [2] => Reason::Refused,
                [3] => Reason::Version,
                _ => Reason::Unknown,
            }),
            _ if version != VERSION => Body::Foreign,
            CONNECT => Body::Connect { terms: reader.terms()?, cookie: reader.cookie()? },
            CHALLENGE => Body::Challenge { cookie: reader.cookie()? },
            ACCEPT => Body::Accept(reader.terms()?),
            DATA => Body::Data {
                receipt: reader.receipt()?,
                sequence: reader.number()?,
                serial: reader.number()?,
                payload: reader.0,
            },
            ACK => Body::Ack { receipt: reader.receipt()?, held: reader.0 },
            _ => return None,
        };
        Some(Self { to, from, body })
    }

    /// The bytes of the packet, up to its payload or bitmap.
    pub fn head(&self) -> Head {
        let mut head = Head::EMPTY;
        head.put(MAGIC).put([VERSION]);
        let (to, from) = (self.to, self.from);
        match self.body {
            Body::Reset(reason) => head.route(RESET, to, from).put([reason as u8]),
            Body::Connect { terms, cookie } => {
                head.route(CONNECT, to, from).terms(terms).put(cookie.to_le_bytes())
            }
            Body::Challenge { cookie } => head.route(CHALLENGE, to, from).put(cookie.to_le_bytes()),
            Body::Accept(terms) => head.route(ACCEPT, to, from).terms(terms),
            Body::Data { receipt, sequence, serial, .. } => {
                head.route(DATA, to, from).receipt(receipt).word(sequence.0).word(serial.0)
            }
            Body::Ack { receipt, .. } => head.route(ACK, to, from).receipt(receipt),
            Body::Foreign => &mut head,
        };
        head
    }
}

/// The encoded head of a packet.
#[derive(Clone, Copy)]
pub(super) struct Head {
    bytes: [u8; DATA_HEAD],
    len: u8,
}

impl Head {
    pub const EMPTY: Self = Self { bytes: [0; DATA_HEAD], len: 0 };

    pub fn bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    fn put<const N: usize>(&mut self, field: [u8; N]) -> &mut Self {
        self.bytes[self.len.into()..][..N].copy_from_slice(&field);
        self.len += N as u8;
        self
    }

    fn word(&mut self, word: u32) -> &mut Self {
        self.put(word.to_le_bytes())
    }

    fn route(&mut self, kind: u8, to: End, from: End) -> &mut Self {
        self.put([kind]).word(to.slot).word(to.incarnation).word(from.slot).word(from.incarnation)
    }

    fn terms(&mut self, terms: Terms) -> &mut Self {
        self.put(terms.mtu.to_le_bytes()).put(terms.window.to_le_bytes()).word(terms.start.0)
    }

    fn receipt(&mut self, receipt: Receipt) -> &mut Self {
        self.word(receipt.next.0).word(receipt.echo.0)
    }
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn take<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    fn number(&mut self) -> Option<Number> {
        self.take().map(u32::from_le_bytes).map(Number)
    }

    fn cookie(&mut self) -> Option<u64> {
        self.take().map(u64::from_le_bytes)
    }

    fn end(&mut self) -> Option<End> {
        Some(End { slot: self.number()?.0, incarnation: self.number()?.0 })
    }

    fn terms(&mut self) -> Option<Terms> {
        let (mtu, window) = (u16::from_le_bytes(self.take()?), u16::from_le_bytes(self.take()?));
        let terms = Terms { mtu, window, start: self.number()? };
        (usize::from(mtu) >= MIN_MTU && window > 0).then_some(terms)
    }

    fn receipt(&mut self) -> Option<Receipt> {
        Some(Receipt { next: self.number()?, echo: self.number()? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const TO: End = End { slot: 1, incarnation: 0xa4a3_a2a1 };
    const FROM: End = End { slot: 2, incarnation: 0xb4b3_b2b1 };

    fn bytes(version: u8, kind: u8, rest: &[u8]) -> Vec<u8> {
        let ends = b"\x01\0\0\0\xa1\xa2\xa3\xa4\x02\0\0\0\xb1\xb2\xb3\xb4";
        [&[b'P', b'd', version, kind], &ends[..], rest].concat()
    }

    #[test]
    fn version_1_has_these_bytes() {
        let terms = Terms { mtu: 1472, window: 1024, start: Number(1) };
        let receipt = Receipt { next: Number(3), echo: Number(4) };
        let cookie = u64::from_le_bytes(*b"cookie!!");
        let data = Body::Data { receipt, sequence: Number(5), serial: Number(6), payload: b"hi" };
        let golden: [(Body, u8, &[u8], &[u8]); 9] = [
            (Body::Reset(Reason::Unknown), 0, b"\0", b""),
            (Body::Reset(Reason::Closed), 0, b"\x01", b""),
            (Body::Reset(Reason::Refused), 0, b"\x02", b""),
            (Body::Reset(Reason::Version), 0, b"\x03", b""),
            (Body::Connect { terms, cookie }, 1, b"\xc0\x05\0\x04\x01\0\0\0cookie!!", b""),
            (Body::Challenge { cookie }, 2, b"cookie!!", b""),
            (Body::Accept(terms), 3, b"\xc0\x05\0\x04\x01\0\0\0", b""),
            (data, 4, b"\x03\0\0\0\x04\0\0\0\x05\0\0\0\x06\0\0\0", b"hi"),
            (Body::Ack { receipt, held: &[6] }, 5, b"\x03\0\0\0\x04\0\0\0", &[6]),
        ];
        for (body, kind, fields, tail) in golden {
            let (packet, head) = (Packet { to: TO, from: FROM, body }, bytes(1, kind, fields));
            assert_eq!(packet.head().bytes(), head);
            assert_eq!(Packet::parse(&[&head, tail].concat()), Some(packet));
            assert!((0..head.len()).all(|len| Packet::parse(&head[..len]).is_none()));
        }
    }

    #[test]
    fn only_a_reset_is_understood_across_versions() {
        assert_eq!(Packet::parse(&bytes(2, 0, &[3])).unwrap().body, Body::Reset(Reason::Version));
        assert_eq!(Packet::parse(&bytes(2, 1, &[0; 16])).unwrap().body, Body::Foreign);
    }

    #[test]
    fn zeros_and_unusable_terms_are_no_packets() {
        assert_eq!(Packet::parse(&[0; 64]), None);
        assert_eq!(Packet::parse(&bytes(1, ACCEPT, b"\x7f\0\0\x04\x01\0\0\0")), None);
        assert_eq!(Packet::parse(&bytes(1, ACCEPT, b"\xc0\x05\0\0\x01\0\0\0")), None);
    }

    #[test]
    fn numbers_compare_across_the_wrap() {
        let (before, after) = (Number(u32::MAX), Number(u32::MAX).plus(2));
        assert!(after.is_after(before) && !before.is_after(after) && !after.is_after(after));
        assert_eq!(after.since(before), 2);
    }
}
