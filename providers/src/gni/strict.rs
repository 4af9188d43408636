//! Imposes an alignment rule on a carrier that has none.

use petasos_na::provider::{Direct, Direction, OpId, Provider, Sink};
use petasos_na::{Error, ErrorKind};

use super::layer::{Layer, Operation};

/// Fails a GET that is not made of whole words with an error completion, as Aries does.
pub(super) struct Strict {
    word: usize,
    refused: Vec<(OpId, Error)>,
}

impl Strict {
    pub fn new(word: usize) -> Self {
        Self { word, refused: Vec::new() }
    }
}

// SAFETY: an operation goes to the carrier unchanged, or touches nothing.
unsafe impl Layer for Strict {
    fn direct(&self, below: Option<Direct>) -> Option<Direct> {
        // With no threshold, even the smallest transfer meets the rule.
        Some(Direct { threshold: 0, get_alignment: self.word, ..below? })
    }

    fn work(&mut self, _below: &mut dyn Provider, above: &mut dyn Sink) {
        for (id, error) in self.refused.drain(..) {
            above.completed(id, Err(error));
        }
    }

    fn has_work(&self) -> bool {
        !self.refused.is_empty()
    }

    unsafe fn start(&mut self, below: &mut dyn Provider, operation: Operation) {
        let (word, address, len) = (self.word, operation.remote.address, operation.local.len());
        let aligned = address.is_multiple_of(word as u64) && len.is_multiple_of(word);
        if aligned || operation.direction == Direction::Push {
            // SAFETY: the caller's promise.
            return unsafe { operation.start(below) };
        }
        let text = format!(
            "alignment error: the address {address:#x} and the length {len} of a GET must be \
             multiples of {word}"
        );
        self.refused.push((operation.id, Error::new(ErrorKind::Fabric, text)));
    }
}
