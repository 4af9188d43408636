//! What a request may say between its header and its arguments: their encoding, and its trace.
//!
//! Such a request has every bit of its RPC's id flipped. A plain one has no envelope at all.

use petasos_na::{Error, ErrorKind, Payload, Result};
use zerocopy::{FromBytes, IntoBytes};

use crate::codec::Encoding;
use crate::rpc::{Header, Rpc};
use crate::trace::TraceContext;

/// The bits of an envelope's first byte. A trace context follows that, if it has one.
const NAMED: u8 = 1;
const TRACED: u8 = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Envelope {
    pub encoding: Encoding,
    pub trace: Option<TraceContext>,
}

impl Envelope {
    pub const NONE: Self = Self { encoding: Encoding::Positional, trace: None };

    /// That of a call to `rpc` that this thread makes now.
    #[inline]
    pub fn of<A, R, E>(rpc: Rpc<A, R, E>) -> Self {
        Self { encoding: rpc.encoding(), trace: TraceContext::current() }
    }

    #[inline]
    pub fn is_needed(&self) -> bool {
        self.encoding != Encoding::Positional || self.trace.is_some()
    }

    /// A request as far as its arguments.
    #[inline]
    pub fn begin(self, header: Header) -> Payload {
        if self.is_needed() { self.write(header) } else { Payload::from_slice(header.as_bytes()) }
    }

    #[cold]
    fn write(self, header: Header) -> Payload {
        let mut request = Payload::from_slice(header.flipped().as_bytes());
        let named = if self.encoding == Encoding::Named { NAMED } else { 0 };
        request.extend_from_slice(&[named | self.trace.map_or(0, |_| TRACED)]);
        self.trace.iter().for_each(|trace| request.extend_from_slice(&trace.to_bytes()));
        request
    }

    /// The envelope of a request that has one, and where its arguments begin.
    pub fn read(request: &[u8]) -> Result<(Self, u8)> {
        let damaged = || Error::new(ErrorKind::Protocol, "protocol error: an envelope is damaged");
        let rest = request.get(size_of::<Header>()..).unwrap_or_default();
        let (&bits, mut rest) = rest.split_first().ok_or_else(damaged)?;
        if bits & !(NAMED | TRACED) != 0 {
            return Err(damaged());
        }
        let mut trace = None;
        if bits & TRACED != 0 {
            let (bytes, after) = rest.split_first_chunk().ok_or_else(damaged)?;
            (trace, rest) = (TraceContext::from_bytes(bytes), after);
        }
        let encoding = if bits & NAMED == 0 { Encoding::Positional } else { Encoding::Named };
        Ok((Self { encoding, trace }, (request.len() - rest.len()) as u8))
    }

    /// Makes a request plain, for a peer that reads no envelopes. Only a trace can be left out.
    pub fn remove(request: &mut Payload) -> Result<()> {
        let (envelope, arguments_at) = Self::read(request)?;
        if envelope.encoding != Encoding::Positional {
            let text =
                "the peer runs a release of Petasos that has no named fields or status; upgrade it";
            return Err(Error::new(ErrorKind::VersionMismatch, text));
        }
        let request = request.as_vec();
        request.drain(size_of::<Header>()..arguments_at.into());
        if let Ok((header, _)) = Header::mut_from_prefix(request) {
            *header = header.flipped();
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEADER: Header = Rpc::<(), ()>::new("a").service(3).header();
    const PLAIN: &[u8] = b"\x8c\xec\x01\x86\x4c\xdc\x63\xaf\x03\0\x01\0";

    fn traced(encoding: Encoding) -> Envelope {
        let text = "00-000102030405060708090a0b0c0d0e0f-1011121314151617-01";
        Envelope { encoding, trace: Some(text.parse().unwrap()) }
    }

    #[test]
    fn envelope_follows_a_flipped_header_and_no_part_of_it_is_accepted() {
        let request = traced(Encoding::Named).begin(HEADER);
        let head = b"\x73\x13\xfe\x79\xb3\x23\x9c\x50\x03\0\x01\0\x03";
        assert_eq!(*request, [&head[..], &Vec::from_iter(0..0x18), &[1]].concat());
        assert_eq!(Envelope::read(&request), Ok((traced(Encoding::Named), 38)));
        assert!((0..38).all(|len| Envelope::read(&request[..len]).is_err()));
        assert!(Envelope::read(&[&head[..12], &[4]].concat()).is_err());
    }

    #[test]
    fn trace_can_be_left_out_and_an_encoding_cannot() {
        assert_eq!(*Envelope::NONE.begin(HEADER), *PLAIN);
        let mut request = traced(Encoding::Positional).begin(HEADER);
        request.extend_from_slice(b"arguments");
        Envelope::remove(&mut request).unwrap();
        assert_eq!(*request, [PLAIN, b"arguments"].concat());
        let error = Envelope::remove(&mut traced(Encoding::Named).begin(HEADER)).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::VersionMismatch);
    }
}
