//! What the fuzz targets share.

pub mod wiretap;

use std::io;
use std::sync::{Arc, Mutex};

use petasos::{Counters, DeviceMemory, SimFabric};

/// Every kind of one-sided access, and none.
pub const FABRICS: [SimFabric; 5] = [
    SimFabric::Messages,
    SimFabric::ReadWrite,
    SimFabric::ReadOnly,
    SimFabric::FencedByClose,
    SimFabric::Unfenced,
];

/// What is left of the fuzzer's bytes. Past their end, numbers are zero.
pub struct Input<'a>(pub &'a [u8]);

impl<'a> Input<'a> {
    pub fn byte(&mut self) -> u8 {
        self.0.split_off_first().copied().unwrap_or(0)
    }

    pub fn short(&mut self) -> u16 {
        u16::from_le_bytes([self.byte(), self.byte()])
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[usize::from(self.byte()) % choices.len()]
    }

    /// Up to 255 bytes, after their length.
    pub fn bytes(&mut self) -> &'a [u8] {
        let len = usize::from(self.byte()).min(self.0.len());
        self.0.split_off(..len).unwrap()
    }
}

/// Lays `mask` over real bytes from `offset` on: a fuzzer could not guess a key or a hash.
pub fn overlay(bytes: &mut Vec<u8>, offset: usize, mask: &[u8]) {
    bytes.resize(bytes.len().max(offset + mask.len()), 0);
    bytes[offset..].iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
}

/// Device memory that panics at a copy outside its bounds.
#[derive(Clone)]
pub struct Strict(pub Arc<Mutex<Vec<u8>>>);

impl Strict {
    pub fn new(bytes: Vec<u8>) -> Self {
        Self(Arc::new(Mutex::new(bytes)))
    }
}

impl DeviceMemory for Strict {
    fn size(&self) -> u64 {
        self.0.lock().unwrap().len() as u64
    }

    fn copy_to_host(&self, offset: u64, into: &mut [u8]) -> io::Result<()> {
        into.copy_from_slice(&self.0.lock().unwrap()[offset as usize..][..into.len()]);
        Ok(())
    }

    fn copy_from_host(&self, offset: u64, from: &[u8]) -> io::Result<()> {
        self.0.lock().unwrap()[offset as usize..][..from.len()].copy_from_slice(from);
        Ok(())
    }
}

/// Checks that no peer's text got into `text` as it was.
#[track_caller]
pub fn assert_printable(text: impl ToString) {
    let text = text.to_string();
    assert!(!text.contains(char::is_control), "{text:?}");
}

/// Checks that an engine holds nothing but links and exposed or quarantined memory.
#[track_caller]
pub fn assert_at_rest(counters: &Counters) {
    let Counters { pending, serving, pieces, buffered_bytes, .. } = *counters;
    assert_eq!([pending, serving, pieces, buffered_bytes], [0; 4], "{counters:?}");
}
