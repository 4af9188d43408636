//! Transfers to, from and between GPU buffers. Run it with `--features cuda`, on a host with a GPU.

use std::io::Write;
use std::path::Path;

use petasos::{CudaMemory, Device, Engine, ErrorKind};

/// Several staging buffers, and a part of one.
const LEN: usize = (3 << 20) + 5;

#[test]
fn bytes_survive_host_to_gpu_to_gpu_to_host() {
    if !Path::new("/dev/nvidiactl").exists() {
        let error = CudaMemory::zeroed(0, LEN).unwrap_err();
        assert!(matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Io), "{error}");
        // The harness would hide `eprintln`.
        let _ = writeln!(std::io::stderr(), "left out: the test on a GPU ({error})");
        return;
    }
    let gpu = || Device::new(CudaMemory::zeroed(0, LEN).unwrap());
    let data: Vec<_> = (0..LEN).map(|at| (at % 251) as u8).collect();
    for listen in ["shm://", "tcp://"] {
        let (owner, client) = (Engine::builder().listen(listen).build().unwrap(), Engine::new());
        let client = client.unwrap();
        let peer = client.peer(owner.addr()).unwrap();
        let sink = owner.expose_write(gpu()).unwrap();
        peer.push(data.clone(), &sink.handle()).checksum(true).wait().unwrap();
        let source = owner.expose_read(sink.reclaim().wait().unwrap()).unwrap();
        let copy = peer.pull(&source.handle(), gpu()).wait().unwrap();
        let sink = owner.expose_write(vec![0; LEN]).unwrap();
        peer.push(copy, &sink.handle()).wait().unwrap();
        assert!(sink.reclaim().wait().unwrap() == data, "{listen}");
    }
}
