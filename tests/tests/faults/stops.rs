//! Peers that are stopped, and resumed when nobody expects them any more.

use std::time::Duration;

use petasos::{Bytes, Engine, ErrorKind, Peer, RemoteRead, RemoteWrite, Result};
use petasos_tests::data::assert_same;
use petasos_tests::process::orders::Order;
use petasos_tests::process::service::{ECHO, INSIST};
use petasos_tests::process::{Child, load};
use petasos_tests::rig::{is_idle, until};

use crate::stage::Stage;

const SHORT: Duration = Duration::from_millis(20);
/// More than a link has in flight, so that a push cannot end while its server is stopped.
const LEN: usize = 24 << 20;

/// When the server stops.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Moment {
    BeforeItsPush,
    AsItsPushBegins,
    Midway,
}

/// Has `server` push `into`, stops it at `moment`, and gives up on it.
fn abandon_push(client: &Engine, peer: &Peer, server: &Child, into: RemoteWrite, moment: Moment) {
    let before = client.stats().counters.bytes_received;
    let call = peer.call(INSIST, &(into, moment == Moment::BeforeItsPush)).start();
    loop {
        let counters = client.stats().counters;
        let reached = match moment {
            Moment::BeforeItsPush => server.is_stopped(),
            Moment::AsItsPushBegins if counters.pieces > 0 => true,
            _ => counters.bytes_received > before,
        };
        if reached {
            break;
        }
        client.progress(Duration::from_millis(1)).unwrap();
    }
    server.stop();
    let late = peer.call(ECHO, &Bytes::default()).timeout(SHORT).wait();
    assert_eq!(late.unwrap_err().kind(), Some(ErrorKind::TimedOut));
    drop(call);
}

/// `lend` exposes the buffer, runs its argument with the handle, and takes the buffer back.
fn check_late_pushes(
    stage: Stage,
    lend: impl Fn(&Engine, Vec<u8>, &dyn Fn(RemoteWrite)) -> Vec<u8>,
) {
    // There the client's own read of the stopped server holds the buffer, until the link ends.
    let reads = matches!(stage.scheme(), "gni+tcp" | "ofi+tcp+msg");
    let stage = if reads { stage.impatient() } else { stage };
    let mut server = stage.server();
    let (client, peer) = stage.client_of(&server);
    let (mut buffer, reused) = (vec![0; LEN], vec![0xee; LEN]);
    let moments = [Moment::BeforeItsPush, Moment::AsItsPushBegins, Moment::Midway];
    for (index, moment) in moments.into_iter().enumerate() {
        buffer = lend(&client, buffer, &|into| abandon_push(&client, &peer, &server, into, moment));
        buffer.copy_from_slice(&reused);
        server.resume();
        until(&client, || server.status().insisted.len() > index);
        let outcome = server.status().insisted.swap_remove(index).map_err(|error| error.kind());
        // A server that has not read the recall of its grant is refused by the device.
        let refused = outcome == Err(ErrorKind::Revoked)
            || outcome == Err(ErrorKind::Fabric) && stage.scheme() == "verbs+rc";
        assert!(moment != Moment::BeforeItsPush || refused, "{outcome:?}");
        until(&client, || server.status().idle && is_idle(&client));
        assert_same(&buffer, &reused, moment);
        // On a fabric a late write ends the link, and the next call may be the one to find out.
        load::echo(&peer, 0, 1).or_else(|_| load::echo(&peer, 0, 1)).unwrap();
    }
}

pub fn late_push_cannot_change_a_reclaimed_buffer(stage: Stage) {
    check_late_pushes(stage, |client, buffer, body| {
        let into = client.expose_write(buffer).unwrap();
        body(into.handle());
        into.reclaim().wait().unwrap()
    });
}

pub fn late_push_cannot_change_borrowed_memory_after_its_scope(stage: Stage) {
    check_late_pushes(stage, |client, mut buffer, body| {
        client.with_exposed_mut(&mut buffer, body).unwrap();
        buffer
    });
}

pub fn deadlines_fire_while_the_server_is_stopped(stage: Stage) {
    let mut server = stage.server();
    let from = server.ask::<Result<RemoteRead>>(Order::Expose(LEN)).unwrap();
    let (client, peer) = stage.client_of(&server);
    load::echo(&peer, 0, 1).unwrap();
    server.stop();
    let (_newcomer, unconnected) = stage.client_of(&server);
    for (peer, len) in [(&peer, 1), (&peer, LEN), (&peer, 1), (&unconnected, 1)] {
        let error = peer.call(ECHO, &vec![0; len].into()).timeout(SHORT).wait().unwrap_err();
        assert_eq!(error.kind(), Some(ErrorKind::TimedOut), "{error}");
    }
    let error = peer.pull(&from, vec![0; LEN]).timeout(SHORT).wait().map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::TimedOut, "{error}");
    server.resume();
    load::exercise(&client, &peer).unwrap();
    until(&client, || is_idle(&client));
}
