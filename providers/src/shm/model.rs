//! The ring and its sleep handshake, run by loom in every order that the memory model allows.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use loom::cell::UnsafeCell;
use loom::sync::atomic::AtomicU64;
use loom::sync::mpsc::channel;

use super::ring::{Control, INLINE, Memory, Reader, SLOT_WORDS, Word, Writer};

impl Word for AtomicU64 {
    fn load(&self, order: Ordering) -> u64 {
        self.load(order)
    }
    fn store(&self, value: u64, order: Ordering) {
        self.store(value, order);
    }
    fn swap(&self, value: u64, order: Ordering) -> u64 {
        self.swap(value, order)
    }
    fn fence(order: Ordering) {
        loom::sync::atomic::fence(order);
    }
}

/// A tiny ring, whose bytes are cells that loom checks for races.
struct Model<const SLOTS: usize> {
    control: [AtomicU64; 4],
    slots: [[AtomicU64; SLOT_WORDS]; SLOTS],
    bytes: Vec<UnsafeCell<u8>>,
}

impl<const SLOTS: usize> Memory for Arc<Model<SLOTS>> {
    type Word = AtomicU64;
    const SLOTS: u64 = SLOTS as u64;
    const BYTES: u64 = 192;
    const MAX_FRAME: usize = 128;

    fn control(&self, word: Control) -> &AtomicU64 {
        &self.control[word as usize]
    }
    fn slot(&self, index: usize) -> &[AtomicU64; SLOT_WORDS] {
        &self.slots[index]
    }
    fn write(&self, offset: usize, from: &[u8]) {
        for (cell, byte) in self.bytes[offset..].iter().zip(from) {
            // SAFETY: loom fails the test before an access that races.
            cell.with_mut(|place| unsafe { *place = *byte });
        }
    }
    fn read(&self, offset: usize, into: &mut [u8]) {
        for (cell, byte) in self.bytes[offset..].iter().zip(into) {
            // SAFETY: as above.
            *byte = cell.with(|place| unsafe { *place });
        }
    }
}

fn frame(index: usize, len: usize) -> Vec<u8> {
    (0..len).map(|position| (index * 100 + position + 1) as u8).collect()
}

/// Sends frames of these lengths. Each side sleeps whenever it cannot go on, so a lost doorbell
/// is a deadlock, which loom reports.
fn check<const SLOTS: usize>(lengths: &'static [usize]) {
    let mut model = loom::model::Builder::new();
    model.preemption_bound = Some(2);
    model.max_branches = 10_000;
    model.check(move || {
        #[expect(clippy::arc_with_non_send_sync, reason = "loom's threads are coroutines")]
        let memory = Arc::new(Model::<SLOTS> {
            control: Default::default(),
            slots: std::array::from_fn(|_| Default::default()),
            bytes: (0..192).map(|_| UnsafeCell::new(0)).collect(),
        });
        let (mut writer, mut reader) = (Writer::new(memory.clone()), Reader::new(memory));
        let ((ring_reader, reader_bell), (ring_writer, writer_bell)) = (channel(), channel());
        let thread = loom::thread::spawn(move || {
            let flush =
                |writer: &mut Writer<_>| writer.flush().then(|| ring_reader.send(()).unwrap());
            for (index, len) in lengths.iter().enumerate() {
                let frame = frame(index, *len);
                while !writer.push(&frame[..1], &frame[1..]) {
                    flush(&mut writer);
                    if writer.sleep() {
                        writer_bell.recv().unwrap();
                    }
                }
            }
            flush(&mut writer);
            (writer_bell, ring_reader)
        });
        for (index, expected) in lengths.iter().enumerate() {
            let len = loop {
                match reader.peek() {
                    Some(len) => break len,
                    None if reader.sleep() => reader_bell.recv().unwrap(),
                    None => reader.wake(),
                }
            };
            let mut got = vec![0; len];
            match len {
                ..=INLINE => got.copy_from_slice(&reader.inline()[..len]),
                _ => reader.copy_out(0, &mut got),
            }
            assert_eq!(got, frame(index, *expected));
            if reader.consume(len) {
                ring_writer.send(()).unwrap();
            }
        }
        let _bells = thread.join().unwrap();
    });
}

#[test]
fn short_frames_arrive_whole_through_a_reused_slot_and_no_doorbell_is_lost() {
    check::<1>(&[9, 16]);
}

#[test]
fn long_frames_wrap_around_without_a_race_and_no_doorbell_is_lost() {
    check::<2>(&[100, 120]);
}

#[test]
fn group_is_seen_whole_and_in_order() {
    check::<2>(&[1, 2, 3]);
}
