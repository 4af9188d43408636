//! The bytes that release 0.1.0 sends over libfabric. A peer of that release relies on each of them.

use zerocopy::{FromBytes, IntoBytes};

use super::wire::{Header, Hello, Kind, Ticket};

const TO: [u8; 8] = *b"\x11\x12\x13\x14\x15\x16\x17\x18";
const FROM: [u8; 8] = *b"\x21\x22\x23\x24\x25\x26\x27\x28";

/// What follows a header's kind: the sequence number, the receiver's ticket and the sender's.
const AFTER_KIND: &[u8] =
    b"\x01\x02\x03\x04\x11\x12\x13\x14\x15\x16\x17\x18\x21\x22\x23\x24\x25\x26\x27\x28";
const KINDS: [(Kind, u8); 5] =
    [(Kind::Data, 1), (Kind::Open, 2), (Kind::Accept, 3), (Kind::Close, 4), (Kind::Reset, 5)];

/// The magic word and version, the sender's ticket, its longest message (65,536), and its MTU (1,024).
const GREETING: &[u8] = b"petasos\x01\x21\x22\x23\x24\x25\x26\x27\x28\0\0\x01\0\0\x04\0\0";

fn ticket(bytes: [u8; 8]) -> Ticket {
    Ticket::read_from_bytes(&bytes).unwrap()
}

#[test]
fn header_is_written_as_the_release_writes_it() {
    for (kind, byte) in KINDS {
        let (to, from) = (ticket(TO), ticket(FROM));
        let header = Header { kind, sequence: 0x0403_0201.into(), to, from };
        assert_eq!(header.as_bytes(), [&[byte], AFTER_KIND].concat());
    }
}

#[test]
fn message_of_the_release_splits_into_header_name_and_payload() {
    for (kind, byte) in KINDS {
        let message = [&[byte], AFTER_KIND, b"name", b"payload"].concat();
        let (header, name, payload) = Header::split(&message, 4).unwrap();
        assert_eq!((header.kind, header.sequence.get()), (kind, 0x0403_0201));
        assert_eq!((header.to, header.from), (ticket(TO), ticket(FROM)));
        assert_eq!((name, payload), (&b"name"[..], &b"payload"[..]));
    }
}

#[test]
fn greeting_is_written_as_the_release_writes_it() {
    assert_eq!(Hello::new(ticket(FROM), 65_536, 1024).as_bytes(), GREETING);
}

#[test]
fn greeting_of_the_release_is_read_with_or_without_padding() {
    for padding in [0, 32] {
        let hello = Hello::parse(&[GREETING, &vec![0; padding]].concat()).unwrap();
        assert_eq!(hello.ticket, ticket(FROM));
        assert_eq!((hello.message.get(), hello.mtu.get()), (65_536, 1024));
    }
}
