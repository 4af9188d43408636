//! Transfers of many ranges.

use petasos::{ErrorKind, Sim, SimFabric, SimFaults};
use petasos_tests::data::pattern;

use crate::service::*;

#[test]
fn ranges_of_a_pull_may_touch_but_not_overlap_in_the_local_buffer() {
    let sim = Sim::new(1);
    let server = Host::start(&sim, |_| {});
    let (client, source) = (server.client(&sim), server.engine.expose_read(b"abcdef").unwrap());
    let pull = |ranges: [_; 3]| client.peer.pull(&source.handle(), [0; 6]).ranges(ranges).wait();
    assert_eq!(pull([(0..3, 3), (1..1, 4), (0..3, 0)]), Ok(*b"abcabc"));
    let error = pull([(0..3, 2), (5..6, 5), (3..6, 0)]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::InvalidInput, "{error}");
    assert_eq!(server.engine.stats().counters.bytes_sent, 6);
}

#[test]
fn short_ranges_share_their_round_trips() {
    const COUNT: u64 = 16_384;
    let (delay, bytes) = (10 * MILLISECOND, pattern(1, 64 * COUNT as usize));
    let reversed = || (0..COUNT).map(|it| (64 * it..64 * (it + 1), 64 * (COUNT - 1 - it)));
    for fabric in [SimFabric::Messages, SimFabric::ReadWrite] {
        let sim = Sim::with_fabric(1, fabric);
        let server = Host::start(&sim, |_| {});
        let client = server.client(&sim);
        let source = server.engine.expose_read(bytes.clone()).unwrap();
        let sink = server.engine.expose_write(vec![0; bytes.len()]).unwrap();
        let mut faults = SimFaults::default();
        faults.delay = delay;
        sim.set_faults(faults);

        // A fragment for each range would take 256 round trips.
        let pull = client.peer.pull(&source.handle(), vec![0; bytes.len()]).ranges(reversed());
        let pulled = pull.timeout(20 * delay).wait().unwrap();
        assert!(pulled.chunks(64).eq(bytes.rchunks(64)));
        let push = client.peer.push(pulled, &sink.handle()).ranges(reversed());
        push.timeout(20 * delay).wait().unwrap();
        assert!(sink.reclaim().wait().unwrap() == bytes);
    }
}
