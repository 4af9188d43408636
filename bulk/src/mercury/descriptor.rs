//! The bytes of an `hg_bulk_t` over libfabric. `docs/mercury-protocol.md` describes them.

use std::fmt;

use petasos_na::provider::Grant;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{READ, WRITE};

const EAGER: u8 = 1 << 2;
const SHARED_MEMORY: u8 = 1 << 3;
const BOUND: u8 = 1 << 5;
const ONE_REGION: u8 = 1 << 6;
/// Mercury takes a segment at address 0 to have no region.
const SOMEWHERE: u64 = 4096;

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Summary {
    len: U64,
    segments: U32,
    flags: u8,
    _more_flags: [u8; 3],
}

/// An address and a length.
type Vector = [U64; 2];

#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Region {
    key: U64,
    len: U64,
    vectors: U64,
    access: u8,
    _padding: [u8; 7],
}

/// Bytes that lie together at their owner.
#[derive(Clone, Copy)]
pub(crate) struct Run {
    /// Where they begin in the handle.
    pub offset: u64,
    pub len: u64,
    /// Its `extra` is the address at which their region begins.
    pub grant: Grant,
}

/// Where the memory behind a peer's handle lies.
pub struct Descriptor {
    /// As it came, to be passed on.
    bytes: Box<[u8]>,
    len: u64,
    flags: u8,
    runs: Vec<Run>,
    /// Where in `bytes` the name of its owner is, if it is bound.
    owner: Option<(usize, usize)>,
}

fn take<T: FromBytes>(bytes: &mut &[u8]) -> Option<T> {
    T::read_from_prefix(bytes).ok().map(|(value, rest)| (*bytes = rest, value).1)
}

fn take_bytes<'a>(bytes: &mut &'a [u8], len: u64) -> Option<&'a [u8]> {
    bytes.split_off(..usize::try_from(len).ok()?)
}

fn take_list<'a, T: FromBytes + Immutable + Unaligned>(
    bytes: &mut &'a [u8],
    count: u64,
) -> Option<&'a [T]> {
    <[T]>::ref_from_bytes(take_bytes(bytes, count.checked_mul(size_of::<T>() as u64)?)?).ok()
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = take::<U64>(bytes)?.get();
    take_bytes(bytes, len)
}

impl Descriptor {
    /// Reads one, which is not trusted.
    pub(crate) fn read(bytes: &[u8]) -> Result<Self, &'static str> {
        match Summary::read_from_prefix(bytes) {
            _ if bytes.is_empty() => Err("the handle is HG_BULK_NULL; make its type an Option"),
            Ok((summary, _)) if summary.flags & SHARED_MEMORY != 0 => {
                Err("the handle is one for Mercury's shared memory")
            }
            _ => Self::parse(bytes).ok_or("the handle is damaged"),
        }
    }

    fn parse(bytes: &[u8]) -> Option<Self> {
        let mut rest = bytes;
        let Summary { len, segments, flags, .. } = take(&mut rest)?;
        let segments: &[Vector] = take_list(&mut rest, segments.get().into())?;
        let regions = match segments {
            _ if flags & ONE_REGION != 0 => 1,
            [[address, _]] => u64::from(*address != 0),
            _ => segments.len() as u64,
        };
        let (mut runs, mut offset) = (Vec::new(), 0_u64);
        for size in take_list::<U64>(&mut rest, regions)?.iter().filter(|size| **size != 0) {
            let mut bytes = take_bytes(&mut rest, size.get())?;
            let Region { key, vectors, .. } = take(&mut bytes)?;
            let vectors: &[Vector] = take_list(&mut bytes, vectors.get())?;
            for [address, len] in vectors.iter().map(|it| it.map(U64::get)).filter(|it| it[1] > 0) {
                let grant = Grant { address, key: key.get(), extra: vectors[0][0].get() };
                runs.try_reserve(1).ok()?;
                runs.push(Run { offset, len, grant });
                offset = offset.checked_add(len)?;
            }
        }
        let mut owner = None;
        if flags & BOUND != 0 {
            let start = bytes.len() - rest.len() + 3 * size_of::<U64>();
            let name = take_sized(&mut take_sized(&mut take_sized(&mut rest)?)?)?;
            owner = Some((start, name.len()));
            let _context: u8 = take(&mut rest)?;
        }
        let carried = if flags & EAGER != 0 { len.get() } else { 0 };
        (offset == len.get() && rest.len() as u64 == carried).then_some(())?;
        let mut copy = Vec::new();
        copy.try_reserve_exact(bytes.len()).ok()?;
        copy.extend_from_slice(bytes);
        Some(Self { bytes: copy.into(), len: offset, flags, runs, owner })
    }

    pub(crate) fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(crate) fn size(&self) -> u64 {
        self.len
    }

    pub(crate) fn allows(&self, access: u8) -> bool {
        self.flags & access == access
    }

    /// The copy of the memory that came with it. One of memory that we may write could go stale.
    pub(crate) fn data(&self) -> &[u8] {
        let has_data = self.flags & (EAGER | WRITE) == EAGER;
        if has_data { &self.bytes[self.bytes.len() - self.len as usize..] } else { &[] }
    }

    /// The name of its owner's endpoint, if it is bound to that.
    pub fn owner(&self) -> Option<&[u8]> {
        self.owner.map(|(start, len)| &self.bytes[start..start + len])
    }

    /// The grant for the byte at `offset`, and how many bytes lie together from there on.
    pub(crate) fn find(&self, offset: u64) -> Option<(Grant, u64)> {
        let run = self.runs[..self.runs.partition_point(|run| run.offset <= offset)].last()?;
        let skipped = Some(offset - run.offset).filter(|skipped| *skipped < run.len)?;
        let address = run.grant.address.wrapping_add(skipped);
        Some((Grant { address, ..run.grant }, run.len - skipped))
    }
}

/// The descriptor of `runs`, each of which is a whole region. It is bound to the endpoint that is
/// called `owner`, if that is given. If it is `eager`, the data must follow.
pub(crate) fn write(runs: &[Run], access: u8, owner: Option<&[u8]>, eager: bool) -> Vec<u8> {
    debug_assert!(!eager || access == READ);
    let vector = |run: &Run| [run.grant.address.max(SOMEWHERE), run.len].map(U64::new);
    let summary = Summary {
        len: runs.iter().map(|run| run.len).sum::<u64>().into(),
        segments: (runs.len().max(1) as u32).into(),
        flags: access | owner.map_or(0, |_| BOUND) | if eager { EAGER } else { 0 },
        _more_flags: [0; 3],
    };
    let mut bytes = summary.as_bytes().to_vec();
    let vectors = runs.iter().map(vector).chain(runs.is_empty().then(Vector::default));
    vectors.for_each(|it| bytes.extend(it.as_bytes()));
    let size = U64::new((size_of::<Region>() + size_of::<Vector>()) as u64);
    runs.iter().for_each(|_| bytes.extend(size.as_bytes()));
    for run in runs {
        let (key, len) = (run.grant.key.into(), run.len.into());
        bytes.extend(Region { key, len, vectors: 1.into(), access, _padding: [0; 7] }.as_bytes());
        bytes.extend(vector(run).as_bytes());
    }
    if let Some(name) = owner {
        // Each of three layers gives its length. No address for shared memory follows, and context 0.
        let lengths = [24, 8, 0].map(|more| U64::new((name.len() + more) as u64));
        bytes.extend([lengths.as_bytes(), name, &[0; 9]].concat());
    }
    bytes
}

// It leaves out the keys, so that logs do not grant access.
impl fmt::Debug for Descriptor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Descriptor").field("len", &self.len).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(offset: u64, len: u64, address: u64) -> Run {
        Run { offset, len, grant: Grant { address, key: offset + 7, extra: 0 } }
    }

    #[test]
    fn segments_and_owner_survive_and_no_part_of_them_is_accepted() {
        let runs = [run(0, 10, 0x5000), run(10, 1, 0x9000), run(11, 500, 0x7000)];
        let bytes = write(&runs, READ | WRITE, Some(b"a name of 16 b.."), false);
        let read = Descriptor::read(&bytes).unwrap();
        assert_eq!((read.size(), read.owner()), (511, Some(&b"a name of 16 b.."[..])));
        assert_eq!(read.find(9), Some((Grant { address: 0x5009, key: 7, extra: 0x5000 }, 1)));
        assert_eq!(read.find(12), Some((Grant { address: 0x7001, key: 18, extra: 0x7000 }, 499)));
        assert_eq!(read.find(511), None);
        assert!((0..bytes.len()).all(|len| Descriptor::read(&bytes[..len]).is_err()));
    }

    #[test]
    fn eager_data_serves_only_memory_that_cannot_be_written() {
        let mut bytes = [write(&[run(0, 3, 0)], READ, None, true), b"abc".to_vec()].concat();
        assert_eq!(Descriptor::read(&bytes).unwrap().data(), b"abc");
        bytes[12] |= WRITE;
        assert_eq!(Descriptor::read(&bytes).unwrap().data(), b"");
    }

    #[test]
    fn lengths_that_do_not_add_up_are_refused() {
        let mut bytes = write(&[run(0, 3, 0)], READ, None, false);
        bytes[0] = 4;
        assert!(Descriptor::read(&bytes).is_err());
        assert_eq!(Descriptor::read(&write(&[], READ, None, false)).unwrap().size(), 0);
    }
}
