//! What the client and the daemon say to each other.

use std::fmt;
use std::time::Duration;

use petasos::{Addr, Error, ErrorKind, RemoteRead, RemoteWrite, Result, Rpc, addr_file};
use serde::{Deserialize, Serialize};

/// Replies once the blob is on disk, at the replica too.
pub const PUT: Rpc<(Name, RemoteRead), ()> = Rpc::new("blobstore.put");
/// Pushes the blob to the start of the handle, and replies with its size.
pub const GET: Rpc<(Name, RemoteWrite), u64> = Rpc::new("blobstore.get");
/// Replies with every name and size, sorted by name.
pub const LIST: Rpc<(), Vec<(Name, u64)>> = Rpc::new("blobstore.list");
/// Replies whether there was such a blob.
pub const DELETE: Rpc<Name, bool> = Rpc::new("blobstore.delete");
/// One way, from the daemon to its caller: the bytes moved so far, and in all.
pub const PROGRESS: Rpc<(u64, u64), ()> = Rpc::new("blobstore.progress");

/// The service that a primary calls at its replica. It passes nothing on, so no change can circle.
pub const REPLICA: u16 = 1;

/// The deadline of a call that moves a blob, or may queue behind one. It can be this far off
/// because a peer that has died or stopped is noticed by its silence.
pub const PATIENCE: Duration = Duration::from_secs(24 * 3600);

/// The address that a TARGET on the command line stands for.
pub fn locate(target: &str) -> Result<Addr> {
    addr_file::resolve(target, Duration::from_secs(10))
}

/// A blob's name, which is safe to join to the folder's path. Decoding checks it too.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Name(String);

impl Name {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn not_found(&self) -> Error {
        Error::other(format_args!("there is no blob named {self}"))
    }
}

impl TryFrom<String> for Name {
    type Error = Error;

    fn try_from(name: String) -> Result<Self> {
        let forbidden = |character: char| character == '/' || character.is_control();
        if !(1..=255).contains(&name.len()) || name.starts_with('.') || name.contains(forbidden) {
            let rule =
                "a name has 1 to 255 bytes, no leading dot, no slash and no control character";
            return Err(Error::new(ErrorKind::InvalidInput, rule));
        }
        Ok(Self(name))
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", self.0)
    }
}
