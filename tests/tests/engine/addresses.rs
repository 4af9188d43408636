//! An engine with several addresses, and which of them a client takes.

use petasos::{Addr, Engine, Rpc};

const WHO: Rpc<(), Addr> = Rpc::new("test.who");

fn server(listen: &str) -> Engine {
    let engine = Engine::builder().listen(listen).build().unwrap();
    engine.register(WHO, async |call, ()| Ok(call.engine().addr().clone())).unwrap();
    engine
}

/// Checks that `addr` leads to `server`, and returns the transport that it took.
#[track_caller]
fn transport(addr: impl ToString, server: &Engine) -> String {
    let client = Engine::new().unwrap();
    let peer = client.peer(addr.to_string()).unwrap();
    assert_eq!(&peer.call(WHO, &()).wait().unwrap(), server.addr());
    assert!(format!("{peer:?}").contains(&addr.to_string()), "{peer:?}");
    peer.info().unwrap().transport().to_owned()
}

#[test]
fn client_takes_the_fastest_transport_whatever_the_order() {
    for (listen, fastest) in [("udp,tcp,shm", "shm"), ("shm,tcp", "shm"), ("udp,tcp", "tcp")] {
        let server = server(listen);
        assert_eq!(transport(server.addr(), &server), fastest);
        let each: Vec<_> = server.addr().split().map(|one| transport(one, &server)).collect();
        assert_eq!(each.join(","), listen);
    }
}

/// From another host, a server's shm name leads nowhere, or to some other engine.
#[test]
fn client_falls_back_where_the_shm_name_is_not_the_servers() {
    let (far, namesake) = (server("tcp"), server("shm"));
    let addr = format!("{},{}", namesake.addr(), far.addr());
    assert_eq!(transport(&addr, &far), "tcp");
    drop(namesake);
    assert_eq!(transport(&addr, &far), "tcp");
}

#[test]
fn client_passes_over_a_transport_that_it_does_not_know() {
    let server = server("tcp");
    assert_eq!(transport(format!("later://name,{}", server.addr()), &server), "tcp");
}
