use rustix::event::{PollFd, PollFlags, poll};

use super::*;
use crate::testing::*;

fn open() -> Side {
    Side::new(Box::new(Tcp::new().unwrap()))
}

fn is_readable(side: &Side, within: Duration) -> bool {
    let descriptor = PollFd::from_borrowed_fd(side.provider.descriptor().unwrap(), PollFlags::IN);
    poll(&mut [descriptor], Some(&within.try_into().unwrap())).unwrap() == 1
}

/// A client, and a server whose connection to it has left the poller.
fn busy_pair() -> ([Side; 2], Endpoint) {
    let (mut sides, address) = pair(open, &Endpoint::new("tcp", "127.0.0.1:0"));
    for _ in 0..2 * READS_TO_LEAVE {
        sides[0].send(&[0]).unwrap();
        spin(&mut sides[1..], || Time::ZERO, |server| server[0].log.frames.pop().is_some());
    }
    (sides, address)
}

#[test]
fn busy_connection_leaves_the_poller_and_is_back_before_a_sleep() {
    let ([mut client, mut server], _) = busy_pair();
    client.send(&[0]).unwrap();
    assert!(!is_readable(&server, Duration::ZERO));
    assert_eq!(server.provider.arm(Time::ZERO), Time::NEVER);
    assert!(is_readable(&server, PATIENCE));
}

#[test]
fn busy_connection_and_a_newcomer_are_both_heard() {
    let ([client, server], address) = busy_pair();
    let mut sides = [client, open(), server];
    sides[1].provider.connect(&address, Time::now()).unwrap();
    spin(&mut sides, Time::now, all_up);
    for sender in [1, 0, 1, 0] {
        sides[sender].send(&[2]).unwrap();
        spin(&mut sides, Time::now, |sides| sides[2].log.frames.pop().is_some());
    }
}

#[test]
fn busy_connection_that_fills_up_hears_of_room() {
    let (mut sides, _) = busy_pair();
    let frame = vec![0; MAX_FRAME];
    let sent = (0..4096).take_while(|_| sides[1].send(&frame).is_ok()).count();
    spin(&mut sides, Time::now, |sides| sides[0].log.frames.len() == sent);
    assert!(sides[1].log.writable > 0);
}

#[test]
fn busy_connection_reports_its_end_once() {
    let ([client, mut server], _) = busy_pair();
    drop(client);
    // So late that the poller is asked each time.
    spin(std::slice::from_mut(&mut server), || Time::NEVER, |it| !it[0].log.downs.is_empty());
    assert_eq!(server.provider.arm(Time::ZERO), Time::NEVER);
    server.poll(Time::now());
    assert_eq!(server.log.downs.len(), 1);
    assert!(!is_readable(&server, Duration::ZERO));
}

#[test]
fn socket_that_reached_itself_counts_as_refused() {
    let any = SocketAddr::from(([127, 0, 0, 1], 0));
    let socket = Socket::new(Domain::IPV4, Type::STREAM, None).unwrap();
    socket.bind(&any.into()).unwrap();
    let own = socket.local_addr().unwrap();
    socket.connect(&own).unwrap();
    let error = check_connected(&socket, own.as_socket().unwrap()).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::ConnectionRefused);
}
