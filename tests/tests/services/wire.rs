//! The messages as the manual gives them, from peers that are built from its tables alone.

use petasos::{
    Broadcast, Bytes, Error, ErrorKind, Group, Result, Rpc, Sim, Streaming, TraceContext,
};
use petasos_tests::process::member::{self, RANK};
use serde::{Deserialize, Serialize};

#[test]
fn member_answers_a_broadcast_and_refuses_ranks_beyond_its_group() {
    type Request = ((u128, u64), u32, (u32, u32), u64, [bool; 3], (u64, u16, u16), bool, Bytes);
    type Answer = (Option<Bytes>, Vec<(u32, Result<Bytes>)>);
    const BROADCAST: Rpc<Request, Result<Answer>> = Rpc::new("petasos.group.broadcast");
    let sim = Sim::new(1);
    let engine = sim.engine().listen("sim://a").build().unwrap();
    member::serve(&engine, &Group::from_list(&engine, ["sim://a"]).unwrap(), 0).unwrap();
    let ask = |end| {
        let request = ((1, 0), 1, (0, end), 0, [false; 3], (RANK.id(), 0, 1), false, "".into());
        engine.local_peer().unwrap().call(BROADCAST, &request).wait().unwrap()
    };
    let reply = [&[0][..], &1_u64.to_le_bytes(), &0_u64.to_le_bytes()].concat();
    assert_eq!(ask(1), Ok((Some(reply.into()), vec![])));
    assert_eq!(ask(2).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn subscriber_takes_items_and_refuses_more_than_it_has_room_for() {
    type Id = [u8; 16];
    const STREAM: Rpc<(), Streaming<u8>> = Rpc::new("test.stream");
    const OPEN: Rpc<(Id, bool, ()), Result<()>> = Rpc::new("test.stream");
    type Batch = (Id, Vec<Bytes>, Option<Result<()>>);
    const ITEMS: Rpc<Batch, bool> = Rpc::new("petasos.stream.items");
    let sim = Sim::new(1);
    let (server, client) = (sim.engine().listen("sim://a").build(), sim.engine().build().unwrap());
    let flood = async |call: petasos::Call, (id, _, ())| {
        assert!(call.peer().call(ITEMS, &(id, vec![], None)).await?);
        assert!(!call.peer().call(ITEMS, &(id, vec![[0, 7].as_slice().into(); 9999], None)).await?);
        Ok(Ok(()))
    };
    server.as_ref().unwrap().register(OPEN, flood).unwrap();
    let mut items = client.peer("sim://a").unwrap().subscribe(STREAM, &()).wait().unwrap();
    (0..(64_u32 << 10).div_ceil(2 + 48)).for_each(|_| assert_eq!(items.next().wait(), Ok(Some(7))));
    assert_eq!(Error::from(items.next().wait().unwrap_err()).kind(), ErrorKind::Protocol);
}

#[test]
fn items_and_reductions_have_the_callers_encoding_and_a_broadcast_its_trace() {
    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    #[serde(default)]
    struct Old {
        count: u8,
    }
    #[derive(Default, Serialize, Deserialize)]
    #[serde(default)]
    struct New {
        added: String,
        count: u8,
    }
    const NEW: Broadcast<New, New> =
        Broadcast::new(Rpc::new("test.sum"), |a, b| New { count: a.count + b.count, ..a });
    const OLD: Broadcast<Old, Old> =
        Broadcast::new(Rpc::new("test.sum").named(), |a, b| Old { count: a.count + b.count });
    let (sim, trace) = (Sim::new(1), TraceContext::random());
    let names = Vec::from_iter((0..6).map(|rank| format!("sim://{rank}")));
    let start = |rank: usize| {
        let engine = sim.engine().listen(&names[rank]).build().unwrap();
        let echo = async move |_, new| {
            assert_eq!(TraceContext::current().unwrap().trace_id(), trace.trace_id());
            Ok(new)
        };
        engine.register(NEW.rpc(), echo).unwrap();
        let stream = Rpc::<New, Streaming<New>>::new("test.stream");
        engine.register_stream(stream, async |sender, new| sender.send(&new).await).unwrap();
        let group = Group::from_list(&engine, &names).unwrap();
        group.relay(NEW).and_then(|()| group.join(rank)).unwrap();
        engine
    };
    let (_members, client) = (Vec::from_iter((0..6).map(start)), sim.engine().build().unwrap());
    let group = Group::from_list(&client, &names).unwrap();
    let sum = trace.in_scope(|| group.broadcast(OLD, &Old { count: 2 })).wait().unwrap();
    assert_eq!(sum.complete(), Ok(Old { count: 12 }));
    let stream = Rpc::<Old, Streaming<Old>>::new("test.stream").named();
    let mut items = group.member(0).unwrap().subscribe(stream, &Old { count: 3 }).wait().unwrap();
    assert_eq!(items.next().wait(), Ok(Some(Old { count: 3 })));
}
