//! Every kind of memory against every other.

use std::fs::File;
use std::os::unix::fs::FileExt;

use petasos::{Device, ErrorKind, FileRange, Pool, PoolBuf, Readable, Writable};

use super::refusal;
use crate::data::{assert_same, pattern};
use crate::device::GuardedMemory;
use crate::rig::{Pair, Rig};

const SIZES: [usize; 4] = [0, 1, 4 << 20, (4 << 20) + 3];
/// Where a file's range begins.
const MARGIN: u64 = 5;

trait Kind: Readable + Writable {
    fn holding(bytes: &[u8], pool: &Pool) -> Self;
    fn contents(&self) -> Vec<u8>;
}

impl Kind for Vec<u8> {
    fn holding(bytes: &[u8], _: &Pool) -> Self {
        bytes.to_vec()
    }
    fn contents(&self) -> Vec<u8> {
        self.clone()
    }
}

impl Kind for PoolBuf {
    fn holding(bytes: &[u8], pool: &Pool) -> Self {
        let mut buffer = pool.get().wait().unwrap();
        buffer.set_len(bytes.len());
        buffer.copy_from_slice(bytes);
        buffer
    }
    fn contents(&self) -> Vec<u8> {
        self.to_vec()
    }
}

impl Kind for FileRange {
    fn holding(bytes: &[u8], _: &Pool) -> Self {
        let file =
            File::from(rustix::fs::memfd_create("test", rustix::fs::MemfdFlags::CLOEXEC).unwrap());
        file.write_all_at(bytes, MARGIN).unwrap();
        Self::new(file, MARGIN..MARGIN + bytes.len() as u64)
    }
    fn contents(&self) -> Vec<u8> {
        let mut bytes =
            vec![0; self.file().metadata().unwrap().len().saturating_sub(MARGIN) as usize];
        self.file().read_exact_at(&mut bytes, MARGIN).unwrap();
        bytes
    }
}

impl Kind for Device<GuardedMemory> {
    fn holding(bytes: &[u8], _: &Pool) -> Self {
        Self::new(GuardedMemory::new(bytes))
    }
    fn contents(&self) -> Vec<u8> {
        self.get_ref().to_vec()
    }
}

/// Pulls and pushes at once.
fn exchange<Local: Kind, Remote: Kind>(pair: &Pair, [ours, theirs]: &[Pool; 2]) {
    for size in SIZES {
        let what = (std::any::type_name::<(Local, Remote)>(), size);
        let (down, up, zeros) = (pattern(1, size), pattern(2, size), vec![0; size]);
        let from = pair.server.expose_read(Remote::holding(&down, theirs)).unwrap();
        let into = pair.server.expose_write(Remote::holding(&zeros, theirs)).unwrap();
        let pull = pair
            .peer
            .pull(&from.handle(), Local::holding(&zeros, ours))
            .checksum(size % 2 == 1)
            .start();
        let push = pair
            .peer
            .push(Local::holding(&up, ours), &into.handle())
            .checksum(size % 2 == 1)
            .start();
        assert_same(&pull.wait().unwrap().contents(), &down, what);
        push.wait().unwrap();
        assert_same(&into.reclaim().wait().unwrap().contents(), &up, what);
    }
}

fn exchange_with_every_kind<Local: Kind>(rig: &Rig) {
    let pair = rig.pair();
    let pools = [&pair.client, &pair.server].map(|engine| engine.pool(2, SIZES[3]).unwrap());
    exchange::<Local, Vec<u8>>(&pair, &pools);
    exchange::<Local, PoolBuf>(&pair, &pools);
    exchange::<Local, FileRange>(&pair, &pools);
    exchange::<Local, Device<GuardedMemory>>(&pair, &pools);
    pair.assert_idle();
}

pub fn heap_exchanges_with_every_kind(rig: &Rig) {
    exchange_with_every_kind::<Vec<u8>>(rig);
}

pub fn pool_exchanges_with_every_kind(rig: &Rig) {
    exchange_with_every_kind::<PoolBuf>(rig);
}

pub fn file_exchanges_with_every_kind(rig: &Rig) {
    exchange_with_every_kind::<FileRange>(rig);
}

pub fn device_exchanges_with_every_kind(rig: &Rig) {
    exchange_with_every_kind::<Device<GuardedMemory>>(rig);
}

pub fn failing_file_fails_its_transfer_on_either_side(rig: &Rig) {
    let pair = rig.pair();
    // It can be neither read nor written.
    let broken = || FileRange::new(File::open("/dev/null").unwrap(), 0..1 << 20);
    let (from, into) =
        (pair.server.expose_read(broken()).unwrap(), pair.server.expose_write(broken()).unwrap());
    refusal(
        pair.peer.pull(&from.handle(), vec![0; 1 << 20]).wait(),
        ErrorKind::Io,
        "shorter than its range",
    );
    refusal(
        pair.peer.push(vec![0; 1 << 20], &into.handle()).wait(),
        ErrorKind::Io,
        "file or device",
    );
    let (from, into) = (
        pair.server.expose_read(vec![0; 1 << 20]).unwrap(),
        pair.server.expose_write(vec![0; 1 << 20]).unwrap(),
    );
    refusal(pair.peer.pull(&from.handle(), broken()).wait(), ErrorKind::Io, "file or device");
    refusal(
        pair.peer.push(broken(), &into.handle()).wait(),
        ErrorKind::Io,
        "shorter than its range",
    );
    pair.until(|| {
        [&pair.client, &pair.server].map(|engine| engine.stats().counters.pieces) == [0, 0]
    });
}
