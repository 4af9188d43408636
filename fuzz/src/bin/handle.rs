//! Handles that a caller has edited, in the hands of a server that uses them.
//!
//! Each began as the key to the middle of its memory, and no edit may open more than that.
#![no_main]

use petasos::{Bytes, Engine, Method, RemoteAtomics, RemoteRead, RemoteWrite, Rpc, Sim};
use petasos_fuzz::{FABRICS, Input, assert_at_rest, assert_printable, overlay};
use serde::Serialize;

const EDGE: usize = 100;
const MIDDLE: usize = 3000;
const PRIVATE: u8 = 0xaa;
const SHARED: u8 = 0x55;

/// The handle, and the range or offset of it to use.
type Use<H> = (H, u16, u16);
const PULL: Rpc<Use<RemoteRead>, Bytes> = Rpc::new("pull");
const PUSH: Rpc<Use<RemoteWrite>, Bytes> = Rpc::new("push");
const ADD: Rpc<Use<RemoteAtomics<u32>>, Bytes> = Rpc::new("add");
const ECHO: Rpc<Bytes, Bytes> = Rpc::new("echo");

fn serve(engine: &Engine) -> petasos::Result<()> {
    engine.register(ECHO, async |_, bytes| Ok(bytes))?;
    engine.register(PULL, async |call, (from, start, len)| {
        assert_printable(format!("{from:?}"));
        let from = from.slice(u64::from(start)..u64::from(start) + u64::from(len)).unwrap_or(from);
        Ok(call.pull(&from, vec![0; 2 * MIDDLE]).await?.into())
    })?;
    engine.register(PUSH, async |call, (into, start, len)| {
        let into = into.slice(u64::from(start)..)?;
        call.push(vec![0; len.into()], &into).await.map(|_| Bytes::default())
    })?;
    engine.register(ADD, async |call, (words, start, _)| {
        call.word(&words, start.into()).fetch_add(1).await.map(|_| Bytes::default())
    })
}

/// The bytes of `handle` as a request carries them, inline data included.
fn encoded(engine: &Engine, handle: impl Serialize) -> Vec<u8> {
    let echo = Rpc::<_, Bytes>::new(ECHO.name());
    engine.local_peer().unwrap().call(echo, &handle).wait().unwrap().to_vec()
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut input = Input(input);
    let sim = Sim::with_fabric(1, input.pick(&FABRICS));
    let method = input.pick(&[None, Some(Method::Messages), Some(Method::Owner)]);
    let (follow_handles, inline_limit) = (input.pick(&[false, true]), input.pick(&[0, 8192]));
    let [server, client, third] = ["sim://server", "sim://client", "sim://third"].map(|name| {
        let builder = sim.engine().listen(name).configure(|config| {
            (config.bulk.follow_handles, config.bulk.inline_limit) = (follow_handles, inline_limit);
            (config.bulk.pull_method, config.bulk.push_method) = (method, method);
        });
        let engine = builder.build().unwrap();
        serve(&engine).unwrap();
        engine
    });
    let owner = input.pick(&[&client, &server, &third]);
    let memory = [&[PRIVATE; EDGE][..], &[SHARED; MIDDLE], &[PRIVATE; EDGE]].concat();
    let middle = EDGE as u64..(EDGE + MIDDLE) as u64;
    let (from, into) =
        (owner.expose_read(memory.clone()).unwrap(), owner.expose_write(memory.clone()).unwrap());
    let words = owner.expose_atomics([0u32; 4]).unwrap();
    // Most inputs should get as far as the owner's checks, so the handle suits its use.
    let (name, mut handle) = match input.byte() % 3 {
        0 => (PULL.name(), encoded(owner, from.handle().slice(middle).unwrap())),
        1 => (PUSH.name(), encoded(owner, into.handle().slice(middle).unwrap())),
        _ => (ADD.name(), encoded(owner, words.handle())),
    };
    let (start, len) = (input.pick(&[0, 1, 3, 4, 2999, 3000]), input.pick(&[0, 1, 2000, 3001]));
    // One edit that fails hides all others, so there are few.
    for _ in 0..input.pick(&[1, 1, 2, 4]) {
        match input.byte() {
            offset @ ..240 => overlay(&mut handle, usize::from(offset) % 80, &[input.byte()]),
            240..250 => overlay(&mut handle, input.byte().into(), input.bytes()),
            _ => handle.truncate(input.byte().into()),
        }
    }

    let call = Rpc::<Use<Bytes>, Bytes>::new(name);
    // Inline data is whatever the caller says.
    let forged_inline = handle.contains(&PRIVATE);
    match client.peer(server.addr()).unwrap().call(call, &(handle.into(), start, len)).wait() {
        Ok(pulled) => assert!(forged_inline || !pulled.contains(&PRIVATE)),
        Err(error) => assert_printable(error),
    }
    let written = into.reclaim().wait().unwrap();
    assert!(written[..EDGE].iter().chain(&written[EDGE + MIDDLE..]).all(|byte| *byte == PRIVATE));
    assert!(from.reclaim().wait().unwrap() == memory);
    sim.sleep(std::time::Duration::from_secs(1)).unwrap();
    [server, client, third].iter().for_each(|engine| assert_at_rest(&engine.stats().counters));
});
