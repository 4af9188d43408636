//! The entry point for a fuzzer.

use zerocopy::IntoBytes;

use super::names;
use super::order::Order;
use super::wire::{Header, Hello, MAX_CONNECTIONS, MIN_MESSAGE};

/// Parses messages and puts them in order. Panics unless each part is what was sent, and each
/// message comes out once, in its turn.
///
/// The input is the length of a sender's name, and then messages, each after a byte with its length.
pub fn fuzz_fabric(mut input: &[u8]) {
    let Some(&name_len) = input.split_off_first() else { return };
    let (mut order, mut sent, mut delivered) = (Order::default(), Vec::new(), Vec::new());
    while let Some(&len) = input.split_off_first()
        && let Some(message) = input.split_off(..usize::from(len))
    {
        let Some((header, name, payload)) = Header::split(message, name_len.into()) else {
            continue;
        };
        assert_eq!([header.as_bytes(), name, payload].concat(), message);
        assert!(name.len() == name_len.into() && header.to.conn().0 < MAX_CONNECTIONS);
        if let Some(hello) = Hello::parse(payload) {
            assert!(payload.starts_with(hello.as_bytes()));
            assert!(hello.message.get() as usize >= MIN_MESSAGE);
        }
        if let Some(address) = names::to_socket(name) {
            assert_eq!(names::to_socket(&names::from_socket(address)), Some(address));
            assert_eq!(names::to_socket(&names::localize(name, name)), Some(address));
        }
        assert_eq!(names::from_hex(&names::to_hex(name)).as_deref(), Some(name));
        let (sequence, content) = (header.sequence.get(), (header.kind, payload.to_vec()));
        if order.advance(sequence) {
            delivered.push(content.clone());
            delivered.extend(std::iter::from_fn(|| order.pop()));
        } else if order.hold(sequence, header.kind, payload).is_err() {
            break;
        }
        sent.push((sequence, content));
    }
    sent.sort_by_key(|(sequence, _)| *sequence);
    let in_turn = (0..).zip(sent).take_while(|(turn, (sequence, _))| turn == sequence);
    assert_eq!(delivered, in_turn.map(|(_, (_, content))| content).collect::<Vec<_>>());
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::datagram::testbed::seeded(64))]

    #[test]
    fn messages_come_out_once_and_in_their_turn(
        messages in proptest::collection::vec((0..7u8, 0..6u8, 0..80usize, 0..=255u8), 0..12),
    ) {
        let framed = messages.into_iter().flat_map(|(kind, sequence, len, fill)| {
            [vec![len as u8 + 5, kind, sequence, 0, 0, 0], vec![fill; len]].concat()
        });
        fuzz_fabric(&[16].into_iter().chain(framed).collect::<Vec<_>>());
    }
}
