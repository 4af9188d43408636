//! Misuses of exposed memory that must not compile.
//!
//! Each is a pair of doctests that differ in one line, so the failure is that line's. A nightly
//! rustdoc checks the error's code too.

macro_rules! misuses {
    ($($name:ident: $setup:literal, good $good:literal, bad $bad:literal, $code:ident;)*) => {$(
        #[doc = concat!("```no_run\n", program!($setup, $good), "\n```")]
        #[doc = concat!("```compile_fail,", stringify!($code), "\n", program!($setup, $bad), "\n```")]
        mod $name {}
    )*};
}

macro_rules! program {
    ($setup:literal, $line:literal) => {
        concat!(
            "let engine = petasos::Engine::new()?;\n",
            "let (peer, mut bytes) = (engine.local_peer()?, vec![0u8; 8]);\n",
            $setup,
            "\n",
            $line,
            "\nOk::<(), petasos::Error>(())"
        )
    };
}

misuses! {
    memory_exposed_for_reading_is_frozen:
        "let mut exposed = engine.expose_read(bytes)?;",
        good "let _ = exposed[0];",
        bad "exposed[0] = 1;", E0596;
    memory_exposed_for_writing_cannot_be_read:
        "let exposed = engine.expose_write(bytes)?;",
        good "let _ = exposed.reclaim().wait()?[0];",
        bad "let _ = exposed[0];", E0608;
    exposed_buffer_is_given_up:
        "",
        good "let _exposed = engine.expose_write(bytes.clone())?; bytes.clear();",
        bad "let _exposed = engine.expose_write(bytes)?; bytes.clear();", E0382;
    borrowed_memory_needs_a_scope:
        "",
        good "std::mem::forget(engine.expose_write(bytes)?);",
        bad "std::mem::forget(engine.expose_write(&mut bytes[..])?);", E0597;
    borrowed_memory_cannot_be_pulled_into:
        "let from = engine.expose_read([0; 8])?.handle();",
        good "std::mem::forget(peer.pull(&from, bytes).start());",
        bad "std::mem::forget(peer.pull(&from, &mut bytes[..]).start());", E0597;
    shared_memory_cannot_be_exposed_for_writing:
        "let shared = std::sync::Arc::<[u8]>::from(bytes);",
        good "let _ = engine.expose_read(shared)?;",
        bad "let _ = engine.expose_write(shared)?;", E0277;
    scope_for_reading_freezes_its_memory:
        "",
        good "engine.with_exposed(&bytes, |_| bytes[0] == 1)?;",
        bad "engine.with_exposed(&bytes, |_| bytes[0] = 1)?;", E0502;
    scope_for_writing_hides_its_memory:
        "",
        good "engine.with_exposed_mut(&mut bytes, |_| 0)?;",
        bad "engine.with_exposed_mut(&mut bytes, |_| bytes[0])?;", E0502;
    view_cannot_outlive_its_exposure:
        "let exposed = engine.expose_read(bytes)?; let view = &exposed[..];",
        good "assert_eq!(view[0], 0); exposed.reclaim().wait()?.clear();",
        bad "exposed.reclaim().wait()?.clear(); assert_eq!(view[0], 0);", E0505;
    handle_for_reading_takes_no_push:
        "",
        good "let _ = peer.push([1], &engine.expose_write(bytes)?.handle());",
        bad "let _ = peer.push([1], &engine.expose_read(bytes)?.handle());", E0308;
    chunk_cannot_be_changed_once_it_is_sent:
        "let (into, pool) = (engine.expose_write(bytes)?.handle(), engine.pool(1, 4)?);
         let mut chunks = peer.push_chunks(&into, &pool);
         let chunk = chunks.next().wait()?.unwrap();",
        good "chunk.fill(1); chunks.next().wait()?;",
        bad "chunks.next().wait()?; chunk.fill(1);", E0499;
}
