//! Many peers, and many calls that nobody waits for.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use petasos::{Bytes, Engine, ErrorKind, Result};
use petasos_tests::conformance::atomics::count_under_lock;
use petasos_tests::data::{Random, pattern};
use petasos_tests::process::load;
use petasos_tests::process::orders::{Order, Setup};
use petasos_tests::process::service::{ECHO, MAKE, WAIT};
use petasos_tests::rig::{is_idle, until};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::stage::{Stage, eventually, must, start};

pub fn flooding_clients_cost_bounded_memory_and_a_newcomer_is_served(mut stage: Stage) {
    const CREDITS: u64 = 8;
    const RUNNING: u64 = 16;
    // An engine on libfabric can take 90 MiB.
    let is_fabric = stage.scheme().starts_with("ofi") || stage.scheme().starts_with("verbs");
    let (clients, each) = if is_fabric { (8, 1 << 20) } else { (1000, 32 << 10) };
    let most = getrlimit(Resource::Nofile).maximum;
    setrlimit(Resource::Nofile, Rlimit { current: most, maximum: most }).unwrap();
    stage.config.limits.max_calls_per_peer = CREDITS as usize;
    stage.config.limits.max_calls = RUNNING as usize;
    let mut server = stage.server();
    let (_regular, peer) = stage.client_of(&server);
    load::echo(&peer, 0, 1000).unwrap();
    let (before, bytes) = (server.status().heap, Bytes::from(vec![0; 1000]));
    let flood: Vec<_> = (0..clients)
        .map(|_| {
            let (client, peer) = stage.client_of(&server);
            let calls: Vec<_> = (0..8 * CREDITS).map(|_| peer.call(WAIT, &bytes).start()).collect();
            client.progress(Duration::ZERO).unwrap();
            (client, calls)
        })
        .collect();
    let drive =
        || flood.iter().for_each(|(client, _)| _ = client.progress(Duration::ZERO).unwrap());
    eventually(|| (drive(), server.status().serving >= clients * CREDITS).1);

    let (newcomer, peer) = stage.client_of(&server);
    let call = peer.call(ECHO, &bytes).start();
    until(&newcomer, || server.status().serving > clients * CREDITS);
    drive();
    let status = server.status();
    assert_eq!(status.serving, clients * CREDITS + 1);
    assert!(status.heap < before + clients * each + stage.receive_queue(), "{status:?}");
    // One turn for each client is enough, however much they have queued.
    must(&mut server, Order::Release((clients + RUNNING) as usize));
    assert_eq!(call.wait().unwrap(), bytes);
}

pub fn sixty_four_processes_connect_all_to_all_at_once(stage: Stage) {
    let mut all: Vec<_> = (0..64).map(|_| stage.server()).collect();
    let addresses: Vec<_> = all.iter().map(|child| child.addr.to_string()).collect();
    all.iter_mut().for_each(|child| child.tell(Order::Greet(addresses.clone())));
    all.iter_mut().for_each(|child| child.answer::<Result<()>>().unwrap());
    all.iter_mut().for_each(|child| assert_eq!(child.status().links, 2 * 64));
}

pub fn hundred_thousand_races_of_reply_cancel_and_drop_leak_nothing(stage: Stage) {
    let (mut server, mut random) = (stage.server(), Random::new(1));
    let (client, peer) = stage.client_of(&server);
    load::exercise(&client, &peer).unwrap();
    let (before, link, mut outcomes) = (server.status(), peer.info().unwrap().id(), [0; 3]);
    for round in 0..1000 {
        let start = |tag: u64| {
            let bytes = Bytes::from(&(100 * round + tag).to_le_bytes()[..]);
            let timeout = Duration::from_micros(1 << random.below(24));
            (peer.call(ECHO, &bytes).timeout(timeout).start(), bytes)
        };
        let calls: Vec<_> = (0..100).map(start).collect();
        for (call, bytes) in calls {
            match (random.below(3) != 0).then(|| call.wait()) {
                Some(Ok(reply)) => outcomes[0] += u64::from(reply == bytes),
                Some(Err(error)) => {
                    outcomes[1] += u64::from(error.kind() == Some(ErrorKind::TimedOut))
                }
                None => outcomes[2] += 1,
            }
        }
    }
    assert!(!outcomes.contains(&0) && outcomes.iter().sum::<u64>() == 100_000, "{outcomes:?}");
    load::echo(&peer, 0, 1).unwrap();
    until(&client, || is_idle(&client) && server.status().idle);
    assert_eq!(peer.info().unwrap().id(), link);
    stage.assert_no_leak(&before, &server.status());
}

pub fn ten_thousand_long_replies_that_nobody_takes_leak_nothing(stage: Stage) {
    const LEN: usize = 20_000;
    let stage = stage.impatient();
    let mut server = stage.server();
    let (client, peer) = stage.client_of(&server);
    load::exercise(&client, &peer).unwrap();
    let (before, mut timed_out) = (server.status(), 0);
    while timed_out < 10_000 || server.status().made < 10_000 {
        let start = |_| peer.call(MAKE, &LEN).timeout(Duration::from_millis(5)).start();
        let calls: Vec<_> = (0..100).map(start).collect();
        client.flush();
        // The replies pile up unread, while the deadlines pass.
        std::thread::sleep(Duration::from_millis(5));
        timed_out += calls.into_iter().filter_map(|call| call.wait().err()).count();
        load::echo(&peer, 0, 1).unwrap();
    }
    assert!(peer.call(MAKE, &LEN).wait().unwrap()[..] == pattern(0, LEN));

    let made = server.status().made;
    let _unread = [(); 4].map(|()| peer.call(MAKE, &(8 << 20)).start());
    until(&client, || server.status().made > made);
    drop(client);
    eventually(|| server.status().idle);
    stage.assert_no_leak(&before, &server.status());
}

pub fn owner_spinning_on_its_own_lock_does_not_starve_another_process(stage: Stage) {
    const TIMES: u64 = 30;
    let builder = Engine::builder().config(stage.config.clone()).background(false);
    let owner = builder.listen(&stage.listen).build().unwrap();
    let words = owner.expose_atomics([0u64, 0]).unwrap();
    let mut remote = start(&Setup { no_background: true, ..stage.client_setup() });
    remote.tell(Order::Count(owner.addr().to_string(), words.handle(), TIMES));
    let (own, mut own_times) = (owner.peer(owner.addr()).unwrap(), 0);
    let lock = own.word::<u64>(&words.handle(), 0);
    while words[1].load(SeqCst) < TIMES + own_times {
        // The owner goes for the lock only when the other process has it, and then only spins.
        if lock.load().wait().unwrap() == 1 {
            count_under_lock(&own, &words.handle(), 1);
            own_times += 1;
        }
    }
    std::thread::scope(|scope| {
        let answer = scope.spawn(|| remote.answer::<Result<()>>().unwrap());
        until(&owner, || answer.is_finished());
    });
    assert!(own_times > 0 && words[1].load(SeqCst) == TIMES + own_times);
}
