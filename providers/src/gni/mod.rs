//! `gni+tcp://` and `gni+shm://`: Cray Aries' alignment rule on ordinary carriers, with chained
//! unaligned GET on top.

mod chained;
mod framed;
mod layer;
mod plan;
mod strict;
#[cfg(test)]
mod tests;
mod widened;

use petasos_na::Result;
use petasos_na::provider::Provider;

use self::chained::Chained;
use self::framed::Framed;
use self::layer::Layer;
use self::plan::Rules;
use self::strict::Strict;
use self::widened::Widened;

/// Puts `carrier`, which has only frames, under the Aries rule.
pub(crate) fn over_frames(carrier: Box<dyn Provider>, buffers: usize) -> Result<Box<dyn Provider>> {
    chain(Strict::new(Rules::ARIES.word).over(Framed::default().over(carrier)), buffers)
}

/// Puts `carrier`, which has a GET of its own, under the Aries rule.
///
/// # Safety
///
/// The carrier reads lent memory from outside this program, as [`Widened::new`] demands.
pub(crate) unsafe fn over_gets(
    carrier: Box<dyn Provider>,
    buffers: usize,
) -> Result<Box<dyn Provider>> {
    let word = Rules::ARIES.word;
    // SAFETY: the caller's promise, and 4 divides every page size.
    let widened = unsafe { Widened::new(word) };
    chain(widened.over(Strict::new(word).over(carrier)), buffers)
}

/// Lets any provider GET any range, with that many bounce buffers. Its loans must cover whole
/// words, which [`Widened`] sees to.
fn chain(mut carrier: Box<dyn Provider>, buffers: usize) -> Result<Box<dyn Provider>> {
    match carrier.caps().direct.map(|direct| direct.get_alignment) {
        Some(word @ 2..) => {
            Ok(Chained::new(&mut *carrier, Rules { word, ..Rules::ARIES }, buffers)?.over(carrier))
        }
        _ => Ok(carrier),
    }
}
