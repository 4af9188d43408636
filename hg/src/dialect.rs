//! What an RPC is called on Mercury's wire, and how its arguments are framed there.

use crate::codec::Encoding;

/// The provider of an RPC that was registered with `MARGO_REGISTER`.
pub(crate) const DEFAULT_PROVIDER: u16 = u16::MAX;

/// Which library the other side has registered an RPC with, at a `mercury+` address.
///
/// A handler answers both Margo's and Mercury's id for its name, so a server needs one of these only
/// for Thallium's strings, or for an id that is a number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Dialect {
    /// `MARGO_REGISTER`, or `MARGO_REGISTER_PROVIDER` with the RPC's [service](crate::Rpc::service).
    #[default]
    Margo,
    /// `engine.define`, whose strings are `std::string`s, and whose provider is 0 by default.
    Thallium,
    /// `HG_Register_name`.
    Mercury,
    /// `HG_Register`, with this id.
    MercuryId(u64),
}

/// One of an RPC's ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Alias {
    pub id: u64,
    /// Whether its messages have Margo's headers.
    pub margo: bool,
    pub encoding: Encoding,
}

impl Dialect {
    /// The id by which `name` is called at `provider`, or else at the one that its library has by default.
    pub(crate) fn alias(self, name: &str, provider: Option<u16>) -> Alias {
        let provider =
            provider.unwrap_or(if self == Self::Thallium { 0 } else { DEFAULT_PROVIDER });
        let margo = || u64::from(jenkins(name.as_bytes())) << 32 | u64::from(provider);
        let (id, margo, encoding) = match self {
            Self::Margo => (margo(), true, Encoding::HgProc),
            Self::Thallium => (margo(), true, Encoding::Cereal),
            Self::Mercury => (djb2(name.as_bytes()).into(), false, Encoding::HgProc),
            Self::MercuryId(id) => (id, false, Encoding::HgProc),
        };
        Alias { id, margo, encoding }
    }

    /// The ids at which a handler of `name` in `service` answers.
    pub(crate) fn aliases(self, name: &str, service: u16) -> Vec<Alias> {
        let margo = if self == Self::Thallium { self } else { Self::Margo };
        let mut all = vec![self.alias(name, Some(service)), margo.alias(name, Some(service))];
        if service == 0 {
            all.extend([
                margo.alias(name, Some(DEFAULT_PROVIDER)),
                Self::Mercury.alias(name, None),
            ]);
        }
        all
    }
}

fn djb2(bytes: &[u8]) -> u32 {
    bytes.iter().fold(5381, |hash, byte| hash.wrapping_mul(33).wrapping_add((*byte).into()))
}

/// Bob Jenkins's `lookup2`, with the initial value that Margo has.
fn jenkins(bytes: &[u8]) -> u32 {
    let mut state = [0x9e37_79b9_u32, 0x9e37_79b9, 0xfeed_beef];
    let mut absorb = |words: [u32; 3]| {
        state = std::array::from_fn(|index| state[index].wrapping_add(words[index]));
        for (step, shift) in [13, 8, 13, 12, 16, 5, 3, 10, 15].into_iter().enumerate() {
            let [this, next, last] = [0, 1, 2].map(|ahead| state[(step + ahead) % 3]);
            let shifted = if step % 3 == 1 { last << shift } else { last >> shift };
            state[step % 3] = this.wrapping_sub(next).wrapping_sub(last) ^ shifted;
        }
    };
    let words = |block: &[u8; 12]| [0, 1, 2].map(|it| u32::from_le_bytes(block.as_chunks().0[it]));
    let ((blocks, rest), mut last) = (bytes.as_chunks(), [0; 12]);
    blocks.iter().for_each(|block| absorb(words(block)));
    last[..rest.len()].copy_from_slice(rest);
    let [a, b, c] = words(&last);
    absorb([a, b, (c << 8).wrapping_add(bytes.len() as u32)]);
    state[2]
}
