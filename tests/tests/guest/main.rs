//! Petasos as a guest in a process that has default signals and limits, forks, or has an old kernel.

mod forks;
mod old_kernel;
mod signals;
mod threads;

use petasos::{Engine, Pool};
use petasos_tests::data::pattern;
use petasos_tests::rig::alone;

/// The transports that need no library.
const OWN_TRANSPORTS: [&str; 5] =
    ["shm://", "tcp://127.0.0.1:0", "udp://127.0.0.1:0", "gni+shm://", "gni+tcp://127.0.0.1:0"];
const LEN: usize = 1 << 20;

/// Pulls from one of the owner's pool buffers, and pushes what came into another.
fn move_pool_memory(owner: &Engine, pool: &Pool) {
    let client = Engine::new().unwrap();
    let (peer, own) = (client.peer(owner.addr()).unwrap(), client.pool(1, LEN).unwrap());
    let mut source = pool.try_get().unwrap();
    source.copy_from_slice(&pattern(1, LEN));
    let source = owner.expose_read(source).unwrap();
    let target = owner.expose_write(pool.try_get().unwrap()).unwrap();
    let pulled = peer.pull(&source.handle(), own.try_get().unwrap()).wait().unwrap();
    peer.push(pulled, &target.handle()).wait().unwrap();
    assert!(target.reclaim().wait().unwrap()[..] == pattern(1, LEN)[..]);
}

/// This process's mappings and descriptors, as text.
fn holdings() -> String {
    let files = std::fs::read_dir("/proc/self/fd").unwrap();
    let files = files.filter_map(|entry| entry.unwrap().path().read_link().ok());
    format!(
        "{}{:?}",
        std::fs::read_to_string("/proc/self/maps").unwrap(),
        files.collect::<Vec<_>>()
    )
}
