//! Files and devices that keep a copy waiting.

use std::io;
use std::sync::{Arc, Condvar, Mutex};

use petasos::{Device, DeviceMemory, ErrorKind, RemoteRead, Rpc};
use petasos_tests::rig::{Mode, Pair, Rig, is_idle, until, with_watchdog};

const STORE: Rpc<(RemoteRead, bool), ()> = Rpc::new("store");
const LEN: usize = 4 << 20;

/// How many writes have begun, and whether they may end.
#[derive(Clone, Default)]
struct Disk(Arc<(Mutex<(usize, bool)>, Condvar)>);

impl Disk {
    fn writes(&self) -> usize {
        self.0.0.lock().unwrap().0
    }

    fn open(&self) {
        self.0.0.lock().unwrap().1 = true;
        self.0.1.notify_all();
    }
}

impl DeviceMemory for Disk {
    fn size(&self) -> u64 {
        LEN as u64
    }

    fn copy_to_host(&self, _: u64, _: &mut [u8]) -> io::Result<()> {
        Ok(())
    }

    fn copy_from_host(&self, _: u64, _: &[u8]) -> io::Result<()> {
        let mut state = self.0.0.lock().unwrap();
        state.0 += 1;
        Ok(drop(self.0.1.wait_while(state, |(_, open)| !*open)))
    }
}

/// A server with two workers, whose `STORE` goes to a disk that is stuck, or else to one that is not.
fn serve(rig: &Rig) -> (Pair, Disk) {
    let (pair, stuck, quick) =
        (rig.pair_with(|it| it.workers = 2), Disk::default(), Disk::default());
    quick.open();
    let disks = [quick, stuck.clone()];
    let store = move |call: petasos::Call, (from, is_stuck): (RemoteRead, bool)| {
        call.pull(&from, Device::new(disks[usize::from(is_stuck)].clone())).wait().map(drop)
    };
    pair.server.register_blocking(STORE, store).unwrap();
    (pair, stuck)
}

#[test]
fn stuck_disk_holds_up_no_call_and_no_other_clients_disk() {
    for mode in [Mode::Background, Mode::Spin, Mode::Manual, Mode::Descriptor] {
        for listen in ["shm://", "tcp://", "udp://"] {
            with_watchdog(|| {
                let rig = Rig::new(listen, mode);
                let ((pair, disk), other) = (serve(&rig), rig.client());
                let [ours, theirs] =
                    [&pair.client, &other].map(|it| it.expose_read(vec![1; LEN]).unwrap());
                let stuck = pair.peer.call(STORE, &(ours.handle(), true)).start();
                pair.until(|| disk.writes() == 1);

                pair.peer.ping().wait().unwrap();
                other
                    .peer(pair.server.addr())
                    .unwrap()
                    .call(STORE, &(theirs.handle(), false))
                    .wait()
                    .unwrap();
                assert!(!stuck.is_finished() && disk.writes() == 1);
                disk.open();
                stuck.wait().unwrap();
            })
        }
    }
}

#[test]
fn copies_that_wait_for_a_stuck_disk_end_with_their_link() {
    let rig = Rig::new("tcp://", Mode::Background);
    let (Pair { peer, client, server }, disk) = serve(&rig);
    let data = client.expose_read(vec![1; LEN]).unwrap();
    let call = peer.call(STORE, &(data.handle(), true)).start();
    until(&server, || disk.writes() == 1 && server.stats().counters.pieces > 1);
    drop(client);
    assert_eq!(call.wait().unwrap_err().kind(), Some(ErrorKind::ShutDown));
    until(&server, || server.stats().counters.links == 0);
    disk.open();
    until(&server, || is_idle(&server));
    assert_eq!(disk.writes(), 1);
}

#[test]
fn engine_closes_while_its_disk_is_stuck_and_lets_go_of_it_afterwards() {
    let (pair, disk) = serve(&Rig::new("shm://", Mode::Background));
    let data = pair.client.expose_read(vec![1; LEN]).unwrap();
    let call = pair.peer.call(STORE, &(data.handle(), true)).start();
    pair.until(|| disk.writes() == 1);
    with_watchdog(|| drop(pair.server));
    assert!(call.wait().is_err());
    disk.open();
    with_watchdog(|| until(&pair.client, || Arc::strong_count(&disk.0) == 1));
}
