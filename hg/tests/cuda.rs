//! Transfers to, from and between GPU buffers. They are built with `--features cuda`.

use petasos::{CudaMemory, Device, Engine, ErrorKind};

/// Several staging buffers, and a part of one.
const LEN: usize = (3 << 20) + 5;

#[test]
fn missing_gpu_or_driver_is_an_error() {
    let error = CudaMemory::zeroed(9999, LEN).unwrap_err();
    assert!(matches!(error.kind(), ErrorKind::Unsupported | ErrorKind::Io), "{error}");
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn bytes_survive_host_to_gpu_to_gpu_to_host() {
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
