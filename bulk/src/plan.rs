//! The planner: from both sides' memory, the link and the size, to a method that is sure to work.

use petasos_na::provider::{Direct, Direction, Fence};
use petasos_na::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::memory::MemoryKind;

/// How the bytes of a transfer move. The planner picks one, unless it is forced.
///
/// Where a one-sided method meets memory that cannot be registered, or a fragment that spans two
/// segments, that part goes in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Method {
    /// A pull takes the copy that came inside the request.
    Inline,
    /// A pull reads the owner's memory one-sidedly.
    DirectGet,
    /// A push writes the owner's memory one-sidedly.
    DirectPut,
    /// The owner is asked to move the data one-sidedly: it reads for a push, and writes for a pull.
    Owner,
    /// The data travels in messages, and each side touches only its own memory. This always works.
    Messages,
    /// The same, with a file or a device at either end copied through staging buffers.
    Staged,
}

/// How a transfer's fragments are to move. One that cannot move that way goes in messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Way {
    Messages,
    /// One-sidedly by us, if the fragment has at least this many bytes.
    Ask(usize),
    /// One-sidedly by the owner, likewise.
    Offer(usize),
}

/// All that a plan depends on, but for the link.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Facts {
    pub direction: Direction,
    pub len: u64,
    pub local: MemoryKind,
    pub remote: MemoryKind,
    /// Whether the bytes came with the request.
    pub carried: bool,
    pub forced: Option<Method>,
}

/// A link's one-sided access, or why it has none.
type Link = Result<Direct, &'static str>;

impl Facts {
    fn is_staged(self) -> bool {
        (self.local, self.remote) != (MemoryKind::Host, MemoryKind::Host)
    }

    /// Why `method` cannot work, if there is a reason. It looks at every leg.
    fn obstacle(self, method: Method, link: Link) -> Option<&'static str> {
        let pull = self.direction == Direction::Pull;
        let needs_put = match method {
            Method::Messages => return None,
            Method::Staged => return (!self.is_staged()).then_some("neither side needs staging"),
            _ if self.is_staged() => return Some("a file or a device must be staged"),
            Method::Inline => {
                return (!self.carried).then_some("the bytes did not come with the call");
            }
            Method::DirectGet if !pull => return Some("a push cannot be a GET"),
            Method::DirectPut if pull => return Some("a pull cannot be a PUT; force \"owner\""),
            Method::DirectGet => false,
            Method::DirectPut => true,
            Method::Owner => pull,
        };
        match link {
            Ok(direct) if needs_put && !direct.put => Some("this transport never writes to a peer"),
            link => link.err(),
        }
    }

    /// The method, and the reason for it. It fails only if an impossible method is forced.
    pub fn plan(self, link: Link) -> Result<(Method, &'static str)> {
        if let Some(method) = self.forced {
            return self.obstacle(method, link).map_or(Ok((method, "it is forced")), |reason| {
                let text = format!("the method {method:?} is forced, but {reason}");
                Err(Error::new(ErrorKind::Unsupported, text))
            });
        }
        let inline = self.carried && !link.is_ok_and(|direct| direct.sees_every_transfer());
        Ok(match (link, self.direction) {
            _ if self.is_staged() => (Method::Staged, "the CPU cannot address one side"),
            _ if inline => (Method::Inline, "the bytes came with the call"),
            (Err(reason), _) => (Method::Messages, reason),
            (Ok(direct), _) if self.len < direct.threshold as u64 => {
                (Method::Messages, "it is small")
            }
            (Ok(_), Direction::Pull) => (Method::DirectGet, "it is large"),
            (Ok(direct), Direction::Push) if direct.put => (Method::DirectPut, "it is large"),
            (Ok(direct), Direction::Push) if direct.fence == Fence::None => {
                (Method::Messages, "a peer that died while reading would cost us the buffer")
            }
            (Ok(_), Direction::Push) => (Method::Owner, "this transport never writes to a peer"),
        })
    }

    /// The method that uses an advance grant, unless that is impossible or another is forced.
    pub fn with_advance(self, direct: Direct) -> Option<Method> {
        let pull = self.direction == Direction::Pull;
        let method = if pull { Method::DirectGet } else { Method::DirectPut };
        let wanted = self.forced.is_none_or(|forced| forced == method);
        (wanted && self.obstacle(method, Ok(direct)).is_none()).then_some(method)
    }

    /// Plans, says so in the trace, and puts the method in the protocol's terms.
    pub fn way(self, link: Link) -> Result<Way> {
        let (method, reason) = self.plan(link)?;
        self.trace(method, reason);
        let threshold = link.ok().filter(|_| self.forced.is_none()).map_or(0, |it| it.threshold);
        Ok(match method {
            Method::DirectGet | Method::DirectPut => Way::Ask(threshold),
            Method::Owner => Way::Offer(threshold),
            Method::Inline | Method::Messages | Method::Staged => Way::Messages,
        })
    }

    pub fn trace(self, method: Method, reason: &'static str) {
        let Self { direction, len, local, remote, .. } = self;
        petasos_na::log!(
            debug,
            ?direction,
            len,
            ?local,
            ?remote,
            ?method,
            reason,
            "planned a transfer"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::MemoryKind::{Device, File, Host};
    use super::*;

    fn link(fence: Fence, put: bool) -> Link {
        Ok(Direct {
            fence,
            put,
            threshold: 4096,
            max_len: usize::MAX,
            max_advance: 0,
            get_alignment: 1,
        })
    }

    fn facts(direction: Direction, len: u64) -> Facts {
        Facts { direction, len, local: Host, remote: Host, carried: false, forced: None }
    }

    #[test]
    fn every_combination_has_a_method_with_no_obstacle() {
        let links = [
            Err("none"),
            link(Fence::Revoke, true),
            link(Fence::Revoke, false),
            link(Fence::None, false),
        ];
        let kinds = [Host, File, Device];
        for (local, remote) in
            kinds.into_iter().flat_map(|local| kinds.map(|remote| (local, remote)))
        {
            for (direction, carried) in
                [(Direction::Pull, true), (Direction::Pull, false), (Direction::Push, false)]
            {
                for (link, len) in
                    links.into_iter().flat_map(|link| [0, 1, 4096, u64::MAX].map(|len| (link, len)))
                {
                    let facts = Facts { local, remote, carried, ..facts(direction, len) };
                    let (method, _) = facts.plan(link).unwrap();
                    assert_eq!(facts.obstacle(method, link), None, "{facts:?} {link:?}");
                }
            }
        }
    }

    #[test]
    fn large_transfers_go_one_sidedly_where_that_is_safe() {
        let method = |direction, len, link| facts(direction, len).plan(link).unwrap().0;
        assert_eq!(method(Direction::Pull, 4095, link(Fence::Revoke, true)), Method::Messages);
        assert_eq!(method(Direction::Pull, 4096, link(Fence::None, false)), Method::DirectGet);
        assert_eq!(method(Direction::Push, 4096, link(Fence::Revoke, true)), Method::DirectPut);
        assert_eq!(method(Direction::Push, 4096, link(Fence::Revoke, false)), Method::Owner);
        assert_eq!(method(Direction::Push, 4096, link(Fence::None, false)), Method::Messages);
    }

    #[test]
    fn impossible_forced_method_is_an_error_with_the_reason() {
        let forced = Facts { forced: Some(Method::DirectPut), ..facts(Direction::Push, 1) };
        let error = forced.plan(link(Fence::Revoke, false)).unwrap_err();
        assert!(error.to_string().contains("never writes to a peer"), "{error}");
        let error = Facts { remote: Device, ..forced }.plan(link(Fence::Revoke, true)).unwrap_err();
        assert!(error.to_string().contains("must be staged"), "{error}");
    }
}
