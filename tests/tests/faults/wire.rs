//! The link protocol by hand, on a raw TCP socket.

use std::io::{ErrorKind, Read, Write};
use std::net::TcpStream;

use petasos::Rpc;
use petasos_tests::process::Child;

pub const HELLO: u8 = 1;
pub const PROOF: u8 = 2;
pub const BYE: u8 = 3;
pub const PING: u8 = 4;
pub const REQUEST: u8 = 6;
pub const REQUEST_MORE: u8 = 7;
pub const FAILURE: u8 = 10;

/// The most of a message that goes into one frame.
pub const PART: usize = 200_000;

pub fn frame(kind: u8, slot: u16, len: u32, body: &[u8]) -> Vec<u8> {
    let prefix = (8 + body.len() as u32).to_le_bytes();
    [&prefix[..], &[kind, 0], &slot.to_le_bytes(), &len.to_le_bytes(), body].concat()
}

pub fn hello(addr: &[u8]) -> Vec<u8> {
    let (versions, identity, limits) = ([1, 0, 1, 0], [7; 24], [0xff; 6]);
    let body = [&versions[..], &identity, &limits, &(addr.len() as u16).to_le_bytes(), addr];
    frame(HELLO, 0, u32::from_le_bytes(*b"PTSO"), &body.concat())
}

/// The first frame of a request of `len` bytes that has no deadline.
pub fn first_frame(slot: u16, len: u32, part: &[u8]) -> Vec<u8> {
    frame(REQUEST, slot, len, &[&[0xff; 8], part].concat())
}

pub fn request<A, R>(slot: u16, rpc: Rpc<A, R>, arguments: &[u8]) -> Vec<u8> {
    let message = [&rpc.id().to_le_bytes()[..], &[0, 0, 1, 0], arguments].concat();
    let mut parts = message.chunks(PART);
    let mut frames = first_frame(slot, message.len() as u32, parts.next().unwrap());
    parts.for_each(|part| frames.extend(frame(REQUEST_MORE, slot, 0, part)));
    frames
}

pub struct Stranger(pub TcpStream);

impl Stranger {
    pub fn connect(server: &Child) -> Self {
        Self(TcpStream::connect(server.addr.to_string().split_once("://").unwrap().1).unwrap())
    }

    pub fn greet(server: &Child) -> Self {
        let mut stranger = Self::connect(server);
        stranger.send(&hello(b""));
        assert_eq!(stranger.receive().unwrap().0, HELLO);
        stranger
    }

    /// Returns whether the server was still there.
    pub fn send(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).is_ok()
    }

    /// The next frame's kind and body, or `None` once the server has hung up.
    pub fn receive(&mut self) -> Option<(u8, String)> {
        let mut read = |len: usize| {
            let mut bytes = vec![0; len];
            match self.0.read_exact(&mut bytes).map_err(|error| error.kind()) {
                Err(ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => None,
                result => result.map(|()| Some(bytes)).unwrap(),
            }
        };
        let len = u32::from_le_bytes(read(4)?.try_into().unwrap());
        read(len as usize).map(|frame| (frame[0], String::from_utf8_lossy(&frame[8..]).into()))
    }

    /// Reads until the server hangs up, and returns the reason that it gave.
    pub fn goodbye(mut self) -> String {
        let frames = std::iter::from_fn(|| self.receive());
        frames.filter(|(kind, _)| *kind == BYE).map(|(_, text)| text).collect()
    }
}

#[track_caller]
pub fn assert_says(text: &str, words: &str) {
    assert!(text.contains(words) && !text.contains(['\x1b', '\n']), "{text:?} lacks {words:?}");
}
