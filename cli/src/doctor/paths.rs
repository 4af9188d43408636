//! The way that each transfer went, and why if that was not one-sided.

use petasos::Counters;

use super::{Finding, Status};
use crate::output::Size;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Path {
    Inline,
    Messages,
    /// It was planned as one-sided.
    Fallback,
    OneSided,
}

impl Path {
    /// That of the one transfer between two readings of its owner's counters.
    pub fn between(before: &Counters, after: &Counters) -> Self {
        let moved = |counters: &Counters| counters.bytes_sent + counters.bytes_received;
        if after.fallbacks > before.fallbacks {
            Self::Fallback
        } else if after.bytes_direct > before.bytes_direct {
            Self::OneSided
        } else if moved(after) > moved(before) {
            Self::Messages
        } else {
            Self::Inline
        }
    }

    fn words(self) -> &'static str {
        match self {
            Self::Inline => "inside the call",
            Self::Messages | Self::Fallback => "in messages",
            Self::OneSided => "one-sidedly",
        }
    }
}

/// `step` is `pull` or `push`, and `taken` has each size with its path, from the smallest up.
pub fn finding(step: &str, transport: &str, taken: &[(u64, Path)]) -> Finding {
    let runs = taken.chunk_by(|a, b| a.1 == b.1).map(|run| match *run {
        [(least, path), .., (most, _)] => {
            format!("{} to {} {}", Size(least), Size(most), path.words())
        }
        _ => format!("{} {}", Size(run[0].0), run[0].1.words()),
    });
    let runs = runs.collect::<Vec<_>>().join(", ");
    let because = |reason| Finding::ok(format!("{step} path"), format!("{runs}: {reason}"));
    let took = |path| taken.iter().any(|(_, it)| *it == path);
    let is_unfenced =
        transport.starts_with("ofi+") && !transport.ends_with("+msg") && transport != "ofi+cxi";
    match transport {
        _ if took(Path::Fallback) => because("memory could not be registered or reached").but(
            Status::Note,
            "compare the lockable memory and the ptrace policy on both hosts, and read both logs",
        ),
        _ if took(Path::OneSided) => because("short transfers are faster in messages"),
        "tcp" | "udp" | "verbs+ud" | "ofi+shm" => because("this transport has no one-sided access"),
        _ if step == "push" && is_unfenced => because("this provider cannot shut a writer out"),
        _ => because("one side has one-sided access off").but(
            Status::Note,
            "its libfabric may be old, or have been started with its registration cache on; with \
             PETASOS_LOG=debug the server gives the reason for each transfer",
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_transfer_in_messages_is_a_note_only_where_it_could_be_one_sided() {
        for (step, transport, path, status, reason) in [
            ("pull", "verbs+rc", Path::OneSided, Status::Ok, "short transfers"),
            ("pull", "verbs+rc", Path::Fallback, Status::Note, "could not be registered"),
            ("pull", "ofi+efa", Path::Messages, Status::Note, "one-sided access off"),
            ("push", "ofi+efa", Path::Messages, Status::Ok, "shut a writer out"),
            ("push", "ofi+cxi", Path::Messages, Status::Note, "one-sided access off"),
        ] {
            let finding = finding(step, transport, &[(8, Path::Messages), (1 << 20, path)]);
            assert!(finding.status == status && finding.found.contains(reason), "{finding:?}");
        }
    }
}
