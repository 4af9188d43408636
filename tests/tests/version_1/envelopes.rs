//! Requests with an envelope, to peers that read one and to peers that do not.

use petasos::{ErrorKind, Rpc, TraceContext};

use crate::features::link;
use crate::wire::rig;

const RPC: Rpc<u8, ()> = Rpc::new("a");
const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";

#[test]
fn peer_with_the_feature_gets_the_encoding_and_the_trace() {
    let (engine, trace) = (rig().client(), TRACE.parse::<TraceContext>().unwrap());
    let (mut wire, peer) = link(&engine, "0800000000000000");
    let call = trace.in_scope(|| peer.call(RPC.named(), &200)).start();
    let envelope = "03 0af7651916cd43dd8448eb211c80319c b7ad6b7169203331 01";
    wire.expect(&format!("06 00 0000 28000000 ?8 7313fe79b3239c50 0000 0100 {envelope} ccc8"));
    wire.send("08 00 0000 02000000 00 c0");
    call.wait().unwrap();
}

#[test]
fn peer_without_it_gets_a_traced_call_plain_and_a_named_one_never() {
    let engine = rig().client();
    let (mut wire, peer) = link(&engine, "");
    for error in [peer.call(RPC.named(), &1).wait().unwrap_err(), peer.status().wait().unwrap_err()]
    {
        let error = petasos::Error::from(error);
        assert_eq!((error.kind(), error.may_have_run()), (ErrorKind::VersionMismatch, false));
    }
    let _call = TraceContext::random().in_scope(|| peer.call(RPC, &200)).start();
    wire.expect("06 00 0000 0d000000 ?8 8cec01864cdc63af 0000 0100 c8");
}

#[test]
fn peer_that_has_no_handler_for_a_ping_has_answered_it() {
    let engine = rig().client();
    let (mut wire, peer) = link(&engine, "");
    for (code, answered) in [("0c", true), ("08", false)] {
        let ping = peer.ping().start();
        wire.expect("06 00 0000 0c000000 ...");
        wire.send(&format!("0a {code} 0000 00000000 'no'"));
        assert_eq!(ping.wait().is_ok(), answered);
    }
}
