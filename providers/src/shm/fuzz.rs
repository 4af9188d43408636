//! The entry point for a fuzzer.

use std::fs::File;
use std::os::fd::AsFd;
use std::os::unix::fs::FileExt;

use petasos_na::provider::ConnId;

use super::conn::Rings;
use super::ring::Memory;
use super::segment::{self, Half};
use crate::datagram::testbed::Recorder;

/// Has both ends of a segment send and receive while `input` overwrites it. Panics if a ring
/// delivers more than it may, or, while it is intact, anything but what was sent.
///
/// The input is a series of steps of four bytes: a command, a 16-bit number and a byte.
pub fn fuzz_ring(input: &[u8]) {
    let (halves, file) = segment::create().unwrap();
    let [theirs, ours] = segment::open(file.as_fd()).unwrap();
    let (mut ends, file) =
        ([Rings::new(halves), Rings::new([ours, theirs])], File::from(file.try_clone().unwrap()));
    let half = file.metadata().unwrap().len() / 2;
    let (mut sent, mut intact) = ([Vec::new(), Vec::new()], true);
    let mut scratch = vec![0; Half::MAX_FRAME];
    for &[command, low, high, byte] in input.as_chunks().0 {
        let (side, number) = (usize::from(command & 1), u16::from_le_bytes([low, high]));
        let end = &mut ends[side];
        match command >> 1 & 3 {
            0 => {
                let body = vec![low; usize::from(number) % Half::MAX_FRAME];
                for _ in (0..=command >> 3).take_while(|_| end.writer.push(&[byte], &body)) {
                    sent[side].push([&[byte], &body[..]].concat());
                }
                end.writer.flush();
            }
            1 => {
                let (mut sink, limit) = (Recorder::connected(ConnId(0)), byte.into());
                let result = end.receive(ConnId(0), limit, &mut scratch, &mut sink, || {});
                let frames = sink.frames(ConnId(0));
                assert!(frames.len() <= limit && frames.iter().all(|it| it.len() <= scratch.len()));
                let due = sent[1 - side].len().min(limit);
                let expected: Vec<_> = sent[1 - side].drain(..due).collect();
                assert!(!intact || result == Ok(due) && frames == expected);
            }
            2 => {
                file.write_all_at(&[byte], side as u64 * half + u64::from(number)).unwrap();
                intact = false;
            }
            _ => {
                let idle = end.reader.sleep();
                assert!(!intact || idle == sent[1 - side].is_empty());
                end.writer.sleep();
                end.reader.wake();
            }
        }
    }
}

#[cfg(test)]
proptest::proptest! {
    #![proptest_config(crate::datagram::testbed::seeded(64))]

    #[test]
    fn any_contents_of_a_segment_are_survived(input: Vec<u8>) {
        fuzz_ring(&input);
    }
}
