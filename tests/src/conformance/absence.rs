//! Transfers whose owner makes no progress. Only a transport with a real fence passes these, so they
//! are not in the suite.

use std::sync::mpsc;

use petasos::{Bytes, RemoteRead, RemoteWrite, Rpc, Segments};

use crate::data::{assert_same, pattern};
use crate::rig::{PATIENCE, Rig};

const WORK: Rpc<(RemoteRead, Option<RemoteWrite>), ()> = Rpc::new("test.absence");
const LONG: Rpc<Bytes, ()> = Rpc::new("test.absence.long");
const LEN: usize = 300_001;

/// A handler pulls heap, pool and segments, whole, in chunks and by ranges. If the transport `writes`,
/// it pushes too. Long arguments arrive likewise.
pub fn handler_needs_nothing_of_the_owner(rig: &Rig, writes: bool) {
    let (server, (report, reports)) = (rig.server(|_| {}), mpsc::channel());
    let pool = server.pool(4, 50_000).unwrap();
    let (arrive, arrivals) = mpsc::channel();
    server.register(LONG, async move |_, bytes| Ok(arrive.send(bytes).unwrap())).unwrap();
    let work = async move |call: petasos::Call, (from, into): (RemoteRead, Option<RemoteWrite>)| {
        let whole = call.pull(&from, vec![0; LEN]).await?;
        let (mut chunks, mut tail) = (call.pull_chunks(&from.slice(3..)?, &pool), Vec::new());
        while let Some(chunk) = chunks.next().await? {
            tail.extend_from_slice(&chunk);
        }
        let ranges = call.pull(&from, vec![0; 6]).ranges([(99..103, 0), (1..3, 4)]).await?;
        if let Some(into) = into {
            call.push(whole.clone(), &into).await?;
        }
        Ok(report.send([whole, tail, ranges]).unwrap())
    };
    server.register(WORK, work).unwrap();

    let (client, data) = (rig.builder().background(false).build().unwrap(), pattern(1, LEN));
    let (peer, mut buffer) =
        (client.peer(server.addr()).unwrap(), client.pool(1, LEN).unwrap().try_get().unwrap());
    buffer.copy_from_slice(&data);
    let (heap, pooled) =
        (client.expose_read(data.clone()).unwrap(), client.expose_read(buffer).unwrap());
    let segments = Segments::new([&data[..101], &data[101..]].map(<[u8]>::to_vec));
    let segments = client.expose_read(segments).unwrap();
    peer.call(WORK, &(heap.handle(), None)).wait().unwrap();
    reports.recv().unwrap();
    for (kind, from) in
        [("heap", heap.handle()), ("pool", pooled.handle()), ("segments", segments.handle())]
    {
        let sink = client.expose_write(vec![0; LEN]).unwrap();
        let call = peer.call(WORK, &(from, writes.then(|| sink.handle()))).start();
        client.flush();
        let [whole, tail, ranges] = reports.recv_timeout(PATIENCE / 4).expect(kind);
        assert_same(&whole, &data, kind);
        assert_same(&tail, &data[3..], kind);
        assert_same(&ranges, &[&data[99..103], &data[1..3]].concat(), kind);
        call.wait().unwrap();
        assert_eq!(sink.reclaim().wait().unwrap() == data, writes, "{kind}");
    }

    let long = Bytes::from(data.repeat(10));
    let call = peer.call(LONG, &long).start();
    client.flush();
    assert_same(&arrivals.recv_timeout(PATIENCE / 4).unwrap(), &long, "long arguments");
    call.wait().unwrap();
}
