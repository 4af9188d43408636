//! One RPC: define it, serve it, call it.

use petasos::{Engine, Result, Rpc};

/// Client and server share this constant: a name, the arguments and the reply.
const GREET: Rpc<String, String> = Rpc::new("example.greet");

fn run() -> Result<String> {
    // A bare scheme listens on loopback, at a free port.
    let server = Engine::builder().listen("tcp://").build()?;
    server.register(GREET, async |_call, name| Ok(format!("Hello, {name}!")))?;

    // The client would be another process, which is given the server's address as text.
    let client = Engine::new()?;
    let greeter = client.peer(server.addr())?;
    Ok(greeter.call(GREET, &"world".to_owned()).wait()?)
}

fn main() -> Result<()> {
    println!("{}", run()?);
    Ok(())
}

#[test]
fn server_greets_the_client() {
    assert_eq!(run().unwrap(), "Hello, world!");
}
