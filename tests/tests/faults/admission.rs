//! Who gets in: peers that only claim to know the secret, and keys that are guessed.

use std::collections::BTreeSet;
use std::net::TcpListener;

use petasos::{Engine, ErrorKind, RemoteRead};
use petasos_tests::process::service::{ECHO, MAKE};
use tempfile::NamedTempFile;

use crate::stage::Stage;
use crate::wire::{BYE, HELLO, PROOF, Stranger, assert_says, frame, hello, request};

/// Runs `case` with engines that have a secret.
fn with_secret(case: impl FnOnce(Stage)) {
    let (file, mut stage) = (NamedTempFile::new().unwrap(), Stage::new("tcp://"));
    std::fs::write(&file, "correct horse battery").unwrap();
    stage.config.secret_file = Some(file.path().into());
    stage.run(case);
}

/// A greeting that says that its sender has a secret.
fn boast() -> Vec<u8> {
    let mut hello = hello(b"");
    hello[5] = 1;
    hello
}

#[test]
fn client_that_cannot_prove_the_secret_reaches_no_handler_and_gets_no_proof() {
    with_secret(|stage| {
        let mut server = stage.server();
        for (proof, reason) in [
            (Vec::new(), "the handshake is not that of Petasos"),
            (frame(PROOF, 0, 0, &[0; 32]), "the shared secrets differ"),
        ] {
            let mut stranger = Stranger::connect(&server);
            stranger.send(&[boast(), proof, request(0, MAKE, &[0; 8])].concat());
            assert_eq!(stranger.receive().unwrap().0, HELLO);
            let (kind, text) = stranger.receive().unwrap();
            assert_eq!(kind, BYE);
            assert_says(&text, reason);
        }
        assert_eq!(server.status().made, 0);
    });
}

#[test]
fn server_that_cannot_prove_the_secret_is_sent_no_call() {
    with_secret(|stage| {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let client = Engine::builder().config(stage.config).build().unwrap();
        let peer = client.peer(format!("tcp://{}", listener.local_addr().unwrap())).unwrap();
        let call = peer.call(ECHO, &vec![1].into()).start();
        let mut impostor = Stranger(listener.accept().unwrap().0);
        impostor.send(&[boast(), frame(PROOF, 0, 0, &[0; 32])].concat());
        let kinds: Vec<_> = std::iter::from_fn(|| Some(impostor.receive()?.0)).collect();
        assert_eq!(kinds, [HELLO, PROOF, BYE]);
        assert_eq!(call.wait().unwrap_err().kind(), Some(ErrorKind::PermissionDenied));
    });
}

#[test]
fn keys_never_repeat_and_each_of_their_128_bits_varies_and_counts() {
    const SECRET: std::ops::Range<usize> = 32..48;
    let encoded = |handle| serde_json::from_value::<Vec<u8>>(serde_json::json!(handle)).unwrap();
    let secret = |handle| u128::from_le_bytes(encoded(handle)[SECRET].try_into().unwrap());
    let engines = [(); 2].map(|()| Engine::new().unwrap());
    let expose = |engine: &Engine| engine.expose_read(vec![1]).unwrap();
    let secrets = engines.iter().cycle().take(128).map(|engine| secret(expose(engine).handle()));
    let secrets: BTreeSet<_> = secrets.collect();
    assert_eq!(secrets.len(), 128);
    let seen =
        secrets.iter().fold((0, 0), |(ones, zeros), secret| (ones | secret, zeros | !secret));
    assert_eq!(seen, (u128::MAX, u128::MAX));

    let (exposed, peer) = (expose(&engines[0]), engines[0].local_peer().unwrap());
    assert_eq!(peer.pull(&exposed.handle(), vec![0]).wait(), Ok(vec![1]));
    for bit in 0..128 {
        let mut bytes = encoded(exposed.handle());
        bytes[SECRET][bit / 8] ^= 1 << (bit % 8);
        let guess: RemoteRead = serde_json::from_value(serde_json::json!(bytes)).unwrap();
        assert_eq!(peer.pull(&guess, vec![0]).wait().unwrap_err().kind(), ErrorKind::Revoked);
    }
}
