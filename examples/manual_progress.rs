//! No threads: the program's own event loop drives a server and a client through their descriptors.

use std::time::Duration;

use petasos::{Engine, Error, Result, Rpc};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;

const DOUBLE: Rpc<u32, u64> = Rpc::new("example.double");

fn run() -> Result<u64> {
    let server = Engine::builder().background(false).listen("tcp://").build()?;
    server.register(DOUBLE, async |_call, number| Ok(2 * u64::from(number)))?;
    let client = Engine::builder().background(false).build()?;

    let engines = [&server, &client];
    let descriptors = [server.descriptor()?, client.descriptor()?];
    let reply = client.peer(server.addr())?.call(DOUBLE, &21).start();

    while !reply.is_finished() {
        // The program's own descriptors would go into this list too. The engines' deadlines need
        // no timeout here: they make the descriptors readable.
        let mut watched = descriptors.each_ref().map(|fd| PollFd::new(fd, PollFlags::IN));
        retry_on_intr(|| poll(&mut watched, None)).map_err(Error::other)?;
        for (engine, descriptor) in engines.iter().zip(&watched) {
            if !descriptor.revents().is_empty() {
                while engine.progress(Duration::ZERO)? {}
            }
        }
    }
    // The result is there, so this does not block.
    Ok(reply.wait()?)
}

fn main() -> Result<()> {
    println!("twice 21 is {}", run()?);
    Ok(())
}

#[test]
fn one_thread_drives_both_sides() {
    assert_eq!(run().unwrap(), 42);
}
