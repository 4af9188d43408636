//! `gni+tcp://` and `gni+shm://`: Cray Aries' alignment rule on ordinary carriers, with chained
//! unaligned GET on top.

mod chained;
mod framed;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod layer;
mod plan;
mod strict;
#[cfg(test)]
mod tests;
mod widened;

use petasos_na::Result;
use petasos_na::provider::Provider;
use serde::{Deserialize, Serialize};

use self::chained::Chained;
use self::framed::Framed;
use self::layer::Layer;
use self::plan::Rules;
use self::strict::Strict;
use self::widened::Widened;
use crate::shm::Shm;

/// The settings of `gni+shm://` and `gni+tcp://`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct GniConfig {
    /// How many unaligned GETs may be in flight, each with a buffer of 64 bytes. More wait. 1024.
    pub bounce_buffers: usize,
}

impl Default for GniConfig {
    fn default() -> Self {
        Self { bounce_buffers: 1024 }
    }
}

/// Puts shared memory under the Aries rule.
pub(crate) fn over_shm(carrier: Shm, buffers: usize) -> Result<Box<dyn Provider>> {
    // SAFETY: a peer reads through the kernel, or through its own mapping of a pool.
    unsafe { over_gets(Box::new(carrier), buffers) }
}

/// Puts `carrier`, which has only frames, under the Aries rule.
pub(crate) fn over_frames(carrier: Box<dyn Provider>, buffers: usize) -> Result<Box<dyn Provider>> {
    chain(Strict::new(Rules::ARIES.word).over(Framed::default().over(carrier)), buffers)
}

/// Puts `carrier`, which has a GET of its own, under the Aries rule.
///
/// # Safety
///
/// The carrier reads lent memory from outside this program, as [`Widened::new`] demands.
unsafe fn over_gets(carrier: Box<dyn Provider>, buffers: usize) -> Result<Box<dyn Provider>> {
    let word = Rules::ARIES.word;
    // SAFETY: the caller's promise, and 4 divides every page size.
    let widened = unsafe { Widened::new(word) };
    chain(widened.over(Strict::new(word).over(carrier)), buffers)
}

/// Lets any provider GET any range, with that many bounce buffers. Its grants must cover whole
/// words, which [`Widened`] sees to.
fn chain(mut carrier: Box<dyn Provider>, buffers: usize) -> Result<Box<dyn Provider>> {
    match carrier.rma().map(|rma| rma.direct().get_alignment) {
        Some(word @ 2..) => {
            Ok(Chained::new(&mut *carrier, Rules { word, ..Rules::ARIES }, buffers)?.over(carrier))
        }
        _ => Ok(carrier),
    }
}
