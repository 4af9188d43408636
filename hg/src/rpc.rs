//! The definition of an RPC, and how a request names it.

use std::collections::BTreeSet;
use std::fmt;
use std::marker::PhantomData;
use std::sync::Mutex;

use petasos_na::Error;
use zerocopy::little_endian::{U16, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::codec::Encoding;
use crate::dialect::{Alias, Dialect};
use crate::mutex::lock;

/// A remote procedure with arguments `A`, reply `R` and application error `E`.
///
/// Define it as a constant that client and server share. The encoding is positional, so raise the
/// [`version`](Self::version) whenever one of the types changes, or else call it with
/// [`named`](Self::named) fields. For byte payloads use [`Bytes`](crate::Bytes), which is copied whole.
///
/// ```
/// use petasos::Rpc;
///
/// const LOOKUP: Rpc<String, Option<u64>> = Rpc::new("index.lookup").version(2);
/// const LOOKUP_IN_SHARD_3: Rpc<String, Option<u64>> = LOOKUP.service(3);
/// ```
pub struct Rpc<A, R, E = Error> {
    name: &'static str,
    header: Header,
    idempotent: bool,
    encoding: Encoding,
    max_calls: Option<usize>,
    /// How it is called on Mercury's wire, and at which of Margo's providers if not the usual one.
    mercury: (Dialect, Option<u16>),
    types: PhantomData<Types<A, R, E>>,
}

type Types<A, R, E> = fn(A) -> (R, E);

/// What a request begins with. The encoded arguments follow.
#[derive(
    Clone,
    Copy,
    PartialEq,
    Eq,
    PartialOrd,
    Ord,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub(crate) struct Header {
    pub id: U64,
    pub service: U16,
    pub version: U16,
}

impl Header {
    /// The form that says that an envelope follows; or of that, the plain one.
    pub fn flipped(self) -> Self {
        Self { id: !self.id, ..self }
    }
}

/// The first byte of a reply, before the encoded `R` or `E`.
pub(crate) const OK: u8 = 0;
pub(crate) const APPLICATION_ERROR: u8 = 1;

impl<A, R, E> Rpc<A, R, E> {
    /// The RPC of this name, at version 1, in service 0.
    pub const fn new(name: &'static str) -> Self {
        let header = Header {
            id: U64::new(fnv1a(name.as_bytes())),
            service: U16::ZERO,
            version: U16::new(1),
        };
        Self {
            name,
            header,
            encoding: Encoding::Positional,
            idempotent: false,
            max_calls: None,
            mercury: (Dialect::Margo, None),
            types: PhantomData,
        }
    }

    /// The same, for a name that is known only at run time. Each different name is kept until the
    /// process ends, so do not pass on names that a peer chose.
    pub fn with_name(name: &str) -> Self {
        static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut names = lock(&NAMES);
        let name = names.get(name).copied().unwrap_or_else(|| name.to_owned().leak());
        names.insert(name);
        Self::new(name)
    }

    /// The same RPC at another version. A server answers only the versions that it has registered,
    /// and may register several.
    #[must_use]
    pub const fn version(mut self, version: u16) -> Self {
        self.header.version = U16::new(version);
        self
    }

    /// The same RPC in another instance of its service. One engine can serve many instances, each
    /// with its own handlers. To Margo, this is the provider's id.
    #[must_use]
    pub const fn service(mut self, id: u16) -> Self {
        (self.header.service, self.mercury.1) = (U16::new(id), Some(id));
        self
    }

    /// The same RPC, as another library than Margo has it. It matters only at a
    /// [`mercury+`](crate::mercury) address.
    #[must_use]
    pub const fn dialect(mut self, dialect: Dialect) -> Self {
        self.mercury.0 = dialect;
        self
    }

    /// The same RPC, called with the names of its fields, so that its types can gain and lose fields
    /// while old peers run. Only the caller chooses: every handler answers as it was called.
    ///
    /// ```
    /// #[derive(serde::Serialize, serde::Deserialize)]
    /// struct Put {
    ///     key: String,
    ///     /// Older clients leave it out, and older servers pass over it.
    ///     #[serde(default)]
    ///     copies: u8,
    /// }
    /// const PUT: petasos::Rpc<Put, ()> = petasos::Rpc::new("store.put").named();
    /// ```
    #[must_use]
    pub const fn named(mut self) -> Self {
        self.encoding = Encoding::Named;
        self
    }

    /// The same RPC, of which a server that registers it runs `count` calls at once. More wait their
    /// turn, without holding up its other RPCs. It means nothing to a caller.
    ///
    /// This is a share, and not a lock: like [`workers`](crate::Config::workers), it is exceeded for
    /// nested calls that those running may be waiting for, and while stalled clients hold it.
    #[must_use]
    pub const fn max_calls(mut self, count: usize) -> Self {
        self.max_calls = Some(count);
        self
    }

    /// The same RPC, declared harmless to run twice. A [retrying](crate::Peer::retrying) peer then
    /// repeats a call of it even if that may have run. Only the caller needs to know.
    #[must_use]
    pub const fn idempotent(mut self) -> Self {
        self.idempotent = true;
        self
    }

    /// Its name.
    pub const fn name(&self) -> &'static str {
        self.name
    }

    /// What stands for its name on the wire: the name's 64-bit FNV-1a hash.
    pub const fn id(&self) -> u64 {
        self.header.id.get()
    }

    pub(crate) const fn header(&self) -> Header {
        self.header
    }

    /// How it is called on Mercury's wire.
    pub(crate) fn alias(&self) -> Alias {
        self.mercury.0.alias(self.name, self.mercury.1)
    }

    /// How its handler can be called there.
    pub(crate) fn aliases(&self) -> Vec<Alias> {
        self.mercury.0.aliases(self.name, self.header.service.get())
    }

    pub(crate) const fn limit(&self) -> Option<usize> {
        self.max_calls
    }

    pub(crate) const fn is_idempotent(&self) -> bool {
        self.idempotent
    }

    /// The same RPC with other types.
    pub(crate) const fn cast<B, S, F>(self) -> Rpc<B, S, F> {
        let Self { name, header, encoding, idempotent, max_calls, mercury, .. } = self;
        Rpc { name, header, encoding, idempotent, max_calls, mercury, types: PhantomData }
    }

    /// The same RPC as the vehicle of another, with the name that its errors show, and whether it may
    /// be repeated.
    pub(crate) const fn carrying(self, name: &'static str, idempotent: bool) -> Self {
        Self { name, idempotent, ..self }
    }

    /// The same RPC as a peer has called it.
    pub(crate) const fn named_if(mut self, named: bool) -> Self {
        self.encoding = if named { Encoding::Named } else { Encoding::Positional };
        self
    }

    pub(crate) const fn is_named(&self) -> bool {
        matches!(self.encoding, Encoding::Named)
    }

    pub(crate) const fn encoding(&self) -> Encoding {
        self.encoding
    }
}

pub(crate) const fn fnv1a(bytes: &[u8]) -> u64 {
    let (mut hash, mut rest) = (0xcbf2_9ce4_8422_2325_u64, bytes);
    while let [byte, tail @ ..] = rest {
        (hash, rest) = ((hash ^ *byte as u64).wrapping_mul(0x100_0000_01b3), tail);
    }
    hash
}

impl<A, R, E> Clone for Rpc<A, R, E> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<A, R, E> Copy for Rpc<A, R, E> {}

impl<A, R, E> fmt::Debug for Rpc<A, R, E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (service, version) = (self.header.service.get(), self.header.version.get());
        f.debug_struct("Rpc")
            .field("name", &self.name)
            .field("service", &service)
            .field("version", &version)
            .field("encoding", &self.encoding)
            .finish()
    }
}
