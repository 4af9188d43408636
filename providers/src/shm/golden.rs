//! The bytes that release 0.1.0 shares over `shm://`. A peer of that release relies on each of them.
//!
//! The tests look at a segment through its file and at notices through a plain socket, so every
//! offset and value here is independent of the code under test.

use std::fs::File;
use std::io::{Read, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;
use std::sync::atomic::Ordering::Relaxed;

use socket2::{Domain, Socket, Type};

use super::notice;
use super::ring::{Control, Memory, Reader, Writer};
use super::segment::{self, Half};

/// The dialer's half comes first. The offsets below count from the start of a half.
const HALF: u64 = 116_224;
const CONSUMED_SLOTS: u64 = 0;
const CONSUMED_BYTES: u64 = 8;
const READER_ASLEEP: u64 = 128;
const WRITER_ASLEEP: u64 = 256;
const HEAP_DENIED: u64 = 384;
const GRANTS: u64 = 512;
const SLOTS: u64 = 1536;
const BYTES: u64 = 17_920;

fn new_segment() -> ([Half; 2], File) {
    let (halves, file) = segment::create().unwrap();
    (halves, file.try_clone().unwrap().into())
}

fn bytes_at(file: &File, offset: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    file.read_exact_at(&mut bytes, offset).unwrap();
    bytes
}

fn word_at(file: &File, offset: u64) -> u64 {
    u64::from_ne_bytes(bytes_at(file, offset, 8).try_into().unwrap())
}

fn counting(len: usize) -> Vec<u8> {
    (0..len).map(|at| (at % 251) as u8).collect()
}

#[test]
fn segment_is_two_zeroed_halves_of_the_released_size() {
    let (_, file) = new_segment();
    assert_eq!(file.metadata().unwrap().len(), 232_448);
    assert!(bytes_at(&file, 0, 232_448).iter().all(|byte| *byte == 0));
    assert_eq!((Half::SLOTS, Half::BYTES, Half::MAX_FRAME), (256, 98_304, 16_392));
}

#[test]
fn shared_words_lie_at_the_released_offsets() {
    let (halves, file) = new_segment();
    for (half, start) in halves.iter().zip([0, HALF]) {
        for (word, offset) in [
            (half.control(Control::ConsumedSlots), CONSUMED_SLOTS),
            (half.control(Control::ConsumedBytes), CONSUMED_BYTES),
            (half.control(Control::ReaderAsleep), READER_ASLEEP),
            (half.control(Control::WriterAsleep), WRITER_ASLEEP),
            (half.heap_denied(), HEAP_DENIED),
            // The low seven bits of a loan's key choose its word.
            (half.grant(1 << 63 | 0x380), GRANTS),
            (half.grant(1 << 63 | 0x3ff), GRANTS + 127 * 8),
            (&half.slot(0)[0], SLOTS),
            (&half.slot(255)[7], BYTES - 8),
        ] {
            word.store(!(start + offset), Relaxed);
            assert_eq!(word_at(&file, start + offset), !(start + offset), "at {offset}");
        }
    }
}

#[test]
fn writer_fills_slots_and_bytes_as_the_release_does() {
    let ([half, _], file) = new_segment();
    let mut writer = Writer::new(half);
    for frame in [&b"abc"[..], &counting(56), &counting(57), &counting(300)] {
        assert!(writer.push(&frame[..2], &frame[2..]));
    }
    writer.flush();
    assert!(writer.push(b"z", &[]));
    writer.flush();

    // The sequence number (32 bits), the frames that follow in the group (8), and the length (24).
    assert_eq!(
        [0, 1, 2, 3, 4, 5].map(|slot| word_at(&file, SLOTS + 64 * slot)),
        [0x1_0300_0003, 0x2_0000_0038, 0x3_0000_0039, 0x4_0000_012c, 0x5_0000_0001, 0]
    );
    assert_eq!(bytes_at(&file, SLOTS + 8, 3), b"abc");
    assert_eq!(bytes_at(&file, SLOTS + 64 + 8, 56), counting(56));
    // A longer frame takes a multiple of 64 bytes.
    assert_eq!(bytes_at(&file, BYTES, 57), counting(57));
    assert_eq!(bytes_at(&file, BYTES + 64, 300), counting(300));
}

#[test]
fn reader_takes_frames_as_the_release_writes_them() {
    let ([half, _], file) = new_segment();
    file.write_all_at(&0x1_0100_0003_u64.to_ne_bytes(), SLOTS).unwrap();
    file.write_all_at(b"abc", SLOTS + 8).unwrap();
    file.write_all_at(&0x2_0000_012c_u64.to_ne_bytes(), SLOTS + 64).unwrap();
    file.write_all_at(&counting(300), BYTES).unwrap();

    let (mut reader, mut long) = (Reader::new(half), vec![0; 300]);
    assert_eq!((reader.peek(), &reader.inline()[..3]), (Some(3), &b"abc"[..]));
    reader.consume(3);
    assert_eq!(reader.peek(), Some(300));
    reader.copy_out(0, &mut long);
    assert_eq!(long, counting(300));
    reader.consume(300);
    assert_eq!(reader.peek(), None);
}

#[test]
fn reader_reports_running_totals_and_a_long_frame_wraps_around() {
    let ([half, _], file) = new_segment();
    let [same, _] = segment::open(file.as_fd()).unwrap();
    let (mut writer, mut reader, frame) = (Writer::new(half), Reader::new(same), counting(16_392));
    for _ in 0..6 {
        assert!(writer.push(&frame, &[]));
        writer.flush();
        reader.consume(frame.len());
    }
    assert_eq!([CONSUMED_SLOTS, CONSUMED_BYTES].map(|at| word_at(&file, at)), [6, 6 * 16_448]);
    assert_eq!(bytes_at(&file, BYTES + 5 * 16_448, 16_064), frame[..16_064]);
    assert_eq!(bytes_at(&file, BYTES, 328), frame[16_064..]);
}

#[test]
fn sleeper_sets_its_flag_to_one_and_the_side_that_rings_clears_it() {
    let ([half, _], file) = new_segment();
    let [same, _] = segment::open(file.as_fd()).unwrap();
    let (mut writer, mut reader) = (Writer::new(half), Reader::new(same));
    let flags = || [READER_ASLEEP, WRITER_ASLEEP].map(|at| word_at(&file, at));
    assert!(reader.sleep());
    assert_eq!(flags(), [1, 0]);
    while writer.push(b"x", &[]) {}
    assert!(writer.flush() && writer.sleep());
    assert_eq!(flags(), [0, 1]);
    assert!((0..256).any(|_| reader.consume(1)));
    assert_eq!(flags(), [0, 0]);
}

#[test]
fn notices_keep_their_released_bytes() {
    assert_eq!(notice::VERSION, 1);
    let (ours, mut theirs) = Socket::pair(Domain::UNIX, Type::SEQPACKET, None).unwrap();
    for (kind, byte) in [
        (notice::SEGMENT, 1),
        (notice::WRONG_VERSION, 2),
        (notice::WRONG_USER, 3),
        (notice::DOORBELL, 4),
        (notice::POOL, 5),
        (notice::POOL_GONE, 6),
        (notice::UNMAPPED, 7),
    ] {
        let (number, mut sent) = (0x0807_0605_0403_0201, [0; 32]);
        let golden = [byte, 0, 0, 0, 0, 0, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8];
        notice::send(&ours, kind, number, None).unwrap();
        let len = theirs.read(&mut sent).unwrap();
        assert_eq!(sent[..len], golden);

        theirs.write_all(&golden).unwrap();
        let heard = notice::receive(&ours, false).unwrap().unwrap();
        assert_eq!((heard.kind, heard.number), (kind, number));
    }
}
