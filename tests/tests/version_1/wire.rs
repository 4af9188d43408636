//! A peer that is played by hand, over TCP on loopback.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};

use petasos::{Engine, Peer};
use petasos_tests::rig::{Mode, PATIENCE, Rig};
use serde::de::DeserializeOwned;

/// Version 1 only; incarnation; nonce; the default limits; no address.
pub const HELLO: &str = "01 00 0000 'PTSO' 0100 0100 1111111111111111 \
                         22222222222222222222222222222222 00100004 0001 0000";

/// Words of hexadecimal digits, or `'text'`.
pub fn bytes(words: &str) -> Vec<u8> {
    let word = |word: &str| match word.strip_prefix('\'') {
        Some(text) => text.trim_end_matches('\'').as_bytes().to_vec(),
        None => (0..word.len())
            .step_by(2)
            .map(|at| u8::from_str_radix(&word[at..at + 2], 16).unwrap())
            .collect(),
    };
    words.split_whitespace().flat_map(word).collect()
}

pub fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

/// The value whose serialized form is this string of bytes.
pub fn decode<T: DeserializeOwned>(words: &str) -> serde_json::Result<T> {
    serde_json::from_value(bytes(words).into())
}

/// No heartbeat comes between the frames of these engines.
pub fn rig() -> Rig {
    let quiet = || Engine::builder().configure(|config| config.limits.peer_timeout = PATIENCE);
    Rig::new("tcp://", Mode::Background).with_builder(quiet)
}

pub struct Wire(TcpStream);

impl Wire {
    pub fn to(server: &Engine) -> Self {
        let addr = server.addr().to_string();
        Self::new(TcpStream::connect(addr.strip_prefix("tcp://").unwrap()).unwrap())
    }

    /// The connection that a new peer of `engine` makes for `first`.
    pub fn from<T>(engine: &Engine, first: impl FnOnce(&Peer) -> T) -> (Self, Peer, T) {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let peer = engine.peer(format!("tcp://{}", listener.local_addr().unwrap())).unwrap();
        let started = first(&peer);
        (Self::new(listener.accept().unwrap().0), peer, started)
    }

    fn new(stream: TcpStream) -> Self {
        stream.set_read_timeout(Some(PATIENCE / 8)).unwrap();
        stream.set_nodelay(true).unwrap();
        Self(stream)
    }

    /// Exchanges `Hello` with an engine.
    pub fn greet(&mut self) {
        self.expect("01 00 0000 'PTSO' ...");
        self.send(HELLO);
    }

    pub fn send(&mut self, words: &str) {
        let frame = bytes(words);
        self.0.write_all(&[&(frame.len() as u32).to_le_bytes()[..], &frame].concat()).unwrap();
    }

    /// Returns the next frame, which must be `words`. There, `?8` is any 8 bytes and `...` any rest.
    #[track_caller]
    pub fn expect(&mut self, words: &str) -> Vec<u8> {
        let mut len = [0; 4];
        self.0.read_exact(&mut len).unwrap();
        let mut frame = vec![0; u32::from_le_bytes(len) as usize];
        self.0.read_exact(&mut frame).unwrap();
        let mut expected = Vec::new();
        for word in words.split_whitespace() {
            let rest = frame.iter().skip(expected.len());
            match word.strip_prefix('?') {
                Some(count) => expected.extend(rest.take(count.parse().unwrap())),
                None if word == "..." => expected.extend(rest),
                None => expected.extend(bytes(word)),
            }
        }
        assert_eq!(hex(&frame), hex(&expected));
        frame
    }
}
