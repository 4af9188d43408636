//! The first frames of a link: versions, incarnations, limits, and proof of the shared secret.
//!
//! Both sides send `Hello` at once. With a secret, the dialer then proves it, and only after that
//! does the acceptor: a stranger who connects gets nothing to test guesses against.

use petasos_na::frame::{Head, take, violation};
use petasos_na::provider::MIN_FRAME;
use petasos_na::{Addr, Error, ErrorKind, Payload, Result};
use zerocopy::IntoBytes;
use zerocopy::little_endian::{U16, U64};

use super::frames::{HELLO, Hello, PROOF, Versions, features};
use crate::limits::{Limits, MAX_CREDITS};

const VERSION: u16 = 1;
const MAGIC: u32 = u32::from_le_bytes(*b"PTSO");
const HAS_SECRET: u8 = 1;

/// What an engine says of itself.
pub(crate) struct Identity {
    /// Random, so that a restarted engine is never taken for the old one.
    pub incarnation: u64,
    pub addr: Addr,
    key: Option<[u8; 32]>,
}

impl Identity {
    pub fn new(incarnation: u64, secret: Option<&[u8]>) -> Self {
        let key = secret.map(|secret| blake3::derive_key("petasos link secret, version 1", secret));
        Self { incarnation, addr: Addr::default(), key }
    }
}

/// What the peer said of itself.
#[derive(Debug)]
pub(crate) struct Greeting {
    pub incarnation: u64,
    pub addr: Addr,
    pub(super) credits: usize,
    pub(super) max_message: usize,
    pub(super) features: u64,
}

pub(crate) struct Handshake {
    dialer: bool,
    key: Option<[u8; 32]>,
    hello: Payload,
    /// After the peer's `Hello`: what it said, the proof that it owes, and ours.
    proving: Option<(Greeting, blake3::Hash, blake3::Hash)>,
}

/// What to do after a frame.
#[derive(Debug)]
pub(super) struct Step {
    pub send: Option<Payload>,
    pub ready: Option<Greeting>,
}

impl Handshake {
    pub fn new(identity: &Identity, limits: &Limits, dialer: bool, nonce: [u8; 16]) -> Self {
        let addr = identity.addr.to_string();
        let hello = Hello {
            incarnation: identity.incarnation.into(),
            nonce,
            max_message: (limits.max_message() as u32).into(),
            credits: (limits.max_calls_per_peer as u16).into(),
            addr_len: (addr.len() as u16).into(),
        };
        let (versions, features) = ([U16::new(VERSION); 2], U64::new(features::ALL));
        let head = Head::new(HELLO, identity.key.map_or(0, |_| HAS_SECRET), 0, MAGIC);
        let hello = head.with(&[
            versions.as_bytes(),
            hello.as_bytes(),
            addr.as_bytes(),
            features.as_bytes(),
        ]);
        Self { dialer, key: identity.key, hello, proving: None }
    }

    /// The frame to send first.
    pub(super) fn hello(&self) -> Payload {
        Payload::from_slice(&self.hello)
    }

    pub(super) fn handle(&mut self, frame: &[u8]) -> Result<Step> {
        let mut rest = frame;
        let head: Head = take(&mut rest)?;
        match (head.kind, self.proving.take()) {
            _ if frame.len() > MIN_FRAME => Err(foreign_handshake()),
            (HELLO, None) if head.len == MAGIC => {
                let greeting = parse_hello(rest)?;
                self.on_hello(greeting, head.flag & HAS_SECRET != 0, frame)
            }
            // The comparison of hashes takes constant time.
            (PROOF, Some((greeting, owed, ours))) if owed == take::<[u8; 32]>(&mut rest)? => {
                Ok(Step { send: (!self.dialer).then(|| proof(ours)), ready: Some(greeting) })
            }
            (PROOF, Some(_)) => Err(denied("the shared secrets differ")),
            _ => Err(foreign_handshake()),
        }
    }

    fn on_hello(&mut self, greeting: Greeting, has_secret: bool, frame: &[u8]) -> Result<Step> {
        let key = match (self.key, has_secret) {
            (None, false) => return Ok(Step { send: None, ready: Some(greeting) }),
            (Some(key), true) => key,
            _ => return Err(denied("only one side has a shared secret")),
        };
        let hellos = if self.dialer { [&self.hello[..], frame] } else { [frame, &self.hello[..]] };
        let sign = |dialer: bool| {
            let mut hasher = blake3::Hasher::new_keyed(&key);
            hasher.update(&[dialer.into()]);
            for hello in hellos {
                hasher.update(blake3::hash(hello).as_bytes());
            }
            hasher.finalize()
        };
        let ours = sign(self.dialer);
        self.proving = Some((greeting, sign(!self.dialer), ours));
        Ok(Step { send: self.dialer.then(|| proof(ours)), ready: None })
    }
}

fn proof(hash: blake3::Hash) -> Payload {
    Head::bare(PROOF, 0).with(&[hash.as_bytes()])
}

fn denied(reason: &str) -> Error {
    let text = format!("{reason}; give both sides the same secret_file");
    Error::new(ErrorKind::PermissionDenied, text)
}

pub(super) fn foreign_handshake() -> Error {
    violation("the handshake is not that of Petasos")
}

/// Reads a `Hello`. The features may be missing. Whatever follows them is ignored.
fn parse_hello(mut rest: &[u8]) -> Result<Greeting> {
    let [oldest, newest] = take::<Versions>(&mut rest)?.map(U16::get);
    if !(oldest..=newest).contains(&VERSION) {
        let theirs =
            if oldest == newest { format!("{oldest}") } else { format!("{oldest} to {newest}") };
        let text = format!(
            "one side speaks wire protocol version {theirs} and the other version {VERSION}; \
             upgrade the older Petasos"
        );
        return Err(Error::new(ErrorKind::VersionMismatch, text));
    }
    let hello: Hello = take(&mut rest)?;
    let addr = rest.split_off(..hello.addr_len.get().into());
    let addr = addr.and_then(|text| str::from_utf8(text).ok()?.parse().ok());
    Ok(Greeting {
        incarnation: hello.incarnation.get(),
        addr: addr.ok_or_else(|| violation("the address in the handshake is not valid"))?,
        credits: usize::from(hello.credits.get()).clamp(1, MAX_CREDITS),
        max_message: hello.max_message.get() as usize,
        features: take(&mut rest).map_or(0, U64::get),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    fn side(secret: Option<&str>, dialer: bool, nonce: u8) -> Handshake {
        let identity = Identity::new(7, secret.map(str::as_bytes));
        Handshake::new(&identity, &Limits::default(), dialer, [nonce; 16])
    }

    /// The dialer's proof, and an acceptor that waits for it.
    fn up_to_proof(ours: &str, theirs: &str, nonce: u8) -> (Handshake, Payload, Handshake) {
        let (mut dialer, mut acceptor) =
            (side(Some(ours), true, 0), side(Some(theirs), false, nonce));
        let step = acceptor.handle(&dialer.hello()).unwrap();
        assert!(step.send.is_none() && step.ready.is_none());
        let proof = dialer.handle(&acceptor.hello()).unwrap().send.unwrap();
        (dialer, proof, acceptor)
    }

    #[test]
    fn equal_secrets_are_proved_both_ways() {
        let (mut dialer, proof, mut acceptor) = up_to_proof("key", "key", 1);
        let step = acceptor.handle(&proof).unwrap();
        assert_eq!(step.ready.unwrap().incarnation, 7);
        assert!(dialer.handle(&step.send.unwrap()).unwrap().ready.is_some());
    }

    #[test]
    fn wrong_replayed_and_reflected_proofs_are_refused() {
        let (_, wrong, mut acceptor) = up_to_proof("guess", "key", 1);
        assert_eq!(acceptor.handle(&wrong).unwrap_err().kind(), ErrorKind::PermissionDenied);

        let (mut dialer, recorded, _) = up_to_proof("key", "key", 1);
        let (_, _, mut later) = up_to_proof("key", "key", 2);
        assert_eq!(later.handle(&recorded).unwrap_err().kind(), ErrorKind::PermissionDenied);
        assert_eq!(dialer.handle(&recorded).unwrap_err().kind(), ErrorKind::PermissionDenied);
    }

    #[test]
    fn side_with_a_secret_never_accepts_one_without() {
        let error = side(Some("key"), false, 0).handle(&side(None, true, 1).hello()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::PermissionDenied);
    }

    #[test]
    fn greeting_over_the_limit_is_refused_even_if_it_arrives_whole() {
        let mut hello = side(None, true, 1).hello();
        hello.as_vec().resize(4096, 0);
        assert!(side(None, false, 0).handle(&hello).is_ok());
        hello.as_vec().push(0);
        assert_eq!(side(None, false, 0).handle(&hello).unwrap_err().kind(), ErrorKind::Protocol);
    }

    #[test]
    fn later_release_that_still_speaks_version_1_is_accepted() {
        let mut hello = side(None, true, 1).hello();
        hello.as_vec()[10] = 9;
        hello.extend_from_slice(b"fields of version 9");
        assert!(side(None, false, 0).handle(&hello).unwrap().ready.is_some());
    }
}
