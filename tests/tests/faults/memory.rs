//! Memory that is huge, barred or remapped, and addresses of the other family.

use std::sync::{Mutex, PoisonError};

use petasos::{Addr, Engine};
use petasos_tests::data::pattern;
use petasos_tests::process::load;
use petasos_tests::process::orders::{Order, Setup};
use petasos_tests::process::service::CHECK;
use rustix::mm::{Advice, MapFlags, ProtFlags, madvise, mmap_anonymous, munmap};

use crate::stage::{NOBODY, Stage, is_root, must, start};

pub fn bulk_falls_back_when_the_peer_is_not_dumpable(stage: Stage) {
    // Root may read any process.
    let user = is_root().then_some(NOBODY);
    let mut server = start(&Setup { user, ..stage.server_setup() });
    let mut client = start(&Setup { user, not_dumpable: true, ..stage.client_setup() });
    for _ in 0..2 {
        must(&mut client, Order::Exercise(vec![server.addr.to_string()]));
    }
    assert!(stage.scheme() != "shm" || server.status().fallbacks > 0);
}

/// Zeros in huge pages if there are any: half a million page faults would take most of the time.
fn huge_zeros(len: usize) -> Vec<u8> {
    let mut bytes = vec![0u8; len];
    let skipped = bytes.as_ptr().align_offset(rustix::param::page_size());
    let pages = &mut bytes[skipped..];
    // SAFETY: the range is ours, and this advice changes none of its bytes.
    let _ = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), Advice::LinuxHugepage) };
    bytes
}

pub fn transfer_past_two_gibibytes_is_exact(stage: Stage) {
    const LEN: usize = (2 << 30) + 4099;
    // The transports take turns with them, as making them is most of the work.
    static BUFFERS: Mutex<Option<[Vec<u8>; 2]>> = Mutex::new(None);
    let mut buffers = BUFFERS.lock().unwrap_or_else(PoisonError::into_inner);
    let builder = || Engine::builder().config(stage.config.clone());
    let (owner, client) =
        (builder().listen(&stage.listen).build().unwrap(), builder().build().unwrap());
    // Mostly zeros, which take no memory. The destination begins with none.
    let [mut source, mut destination] = buffers.take().unwrap_or_else(|| [LEN; 2].map(huge_zeros));
    destination.fill(0xff);
    for (seed, part) in source.rchunks_mut(50_000_017).enumerate() {
        let end = part.len() - 64;
        part[end..].copy_from_slice(&pattern(seed as u64, 64));
    }
    let from = owner.expose_read(source).unwrap();
    let pull = client.peer(owner.addr()).unwrap().pull(&from.handle(), destination);
    let (destination, source) = (pull.wait().unwrap(), from.reclaim().wait().unwrap());
    assert!(destination == source);
    *buffers = Some([source, destination]);
}

pub fn memory_mapped_again_at_the_same_address_shows_its_new_bytes(stage: Stage) {
    const LEN: usize = 1 << 20;
    let server = stage.server();
    let (client, peer) = stage.client_of(&server);
    let (mut place, mut flags) = (std::ptr::null_mut(), MapFlags::PRIVATE);
    for seed in 0..4 {
        // SAFETY: it replaces only the last round's mapping, whose slice is gone. Replacing it in
        // one step leaves no gap for another thread to map into.
        let bytes = unsafe {
            place = mmap_anonymous(place, LEN, ProtFlags::READ | ProtFlags::WRITE, flags).unwrap();
            std::slice::from_raw_parts_mut(place.cast::<u8>(), LEN)
        };
        flags |= MapFlags::FIXED;
        bytes.copy_from_slice(&pattern(seed, LEN));
        client.with_exposed(bytes, |from| peer.call(CHECK, &(from, seed)).wait()).unwrap().unwrap();
    }
    // SAFETY: it is the mapping made above, and no slice of it is left.
    unsafe { munmap(place, LEN) }.unwrap();
}

pub fn ipv6_address_works_through_text_and_back(mut stage: Stage) {
    stage.listen = format!("{}://[::1]:0", stage.scheme());
    let server = stage.server();
    let text = server.addr.to_string();
    assert!(text.contains("://[::1]:") && text.parse::<Addr>().unwrap() == server.addr, "{text}");
    let (client, peer) = stage.client_of(&server);
    load::exercise(&client, &peer).unwrap();
}
