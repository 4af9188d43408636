//! Trying a server step by step, up to the first step that breaks.

use petasos::{Bytes, Error, ErrorKind, Result};

use super::paths::{self, Path};
use super::{Finding, Status};
use crate::options::{Client, ClientOptions};
use crate::output::{Outcome, Size};
use crate::perf::{Length, Plan, Test};
use crate::service::ECHO;

/// They cross each MTU, and the points where transfers change their method.
const SIZES: [u64; 7] = [8, 1 << 10, 2 << 10, 4097, 64 << 10, 1 << 20, 4 << 20];
const STEPS: [(&str, Test, &[u64]); 4] = [
    ("messages", Test::Latency, &SIZES),
    ("pull", Test::Pull, &SIZES),
    ("push", Test::Push, &SIZES),
    ("atomics", Test::Atomic, &[8]),
];

pub fn run(
    options: &ClientOptions,
    target: &str,
    mut record: impl FnMut(Finding) -> Outcome,
) -> Outcome {
    let client = match connect(options, target) {
        Ok(client) => client,
        Err(error) if error.kind() == ErrorKind::InvalidInput => return Err(error.into()),
        Err(error) => {
            let cure = connection_cure(&error);
            return record(Finding::ok("connect", error).but(Status::Failed, cure));
        }
    };
    let peer = client.server.info().map_or("answered".into(), |info| info.to_string());
    record(Finding::ok("connect", peer))?;
    let transport =
        client.server.info().map(|info| info.transport().to_owned()).unwrap_or_default();
    for (name, test, sizes) in STEPS {
        let (mut largest, mut taken) = (None, Vec::new());
        for &size in sizes {
            let before = client.engine.stats().counters;
            let (length, verify) = (Length::Operations(1), true);
            let plan = Plan { size, inflight: 1, length, verify, ..Plan::new(test) };
            if let (_, Err(error)) = plan.run(&client) {
                let worked = largest.map(|size| format!("{size} worked, but ")).unwrap_or_default();
                let finding =
                    Finding::ok(format!("{name} of {}", Size(size)), format!("{worked}{error}"));
                return record(finding.but(Status::Failed, cure(test, &error)));
            }
            largest = Some(Size(size));
            taken.push((size, Path::between(&before, &client.engine.stats().counters)));
        }
        record(Finding::ok(name, format!("verified up to {}", largest.unwrap_or(Size(0)))))?;
        if let Test::Pull | Test::Push = test {
            record(paths::finding(name, &transport, &taken))?;
        }
    }
    Ok(())
}

fn connect(options: &ClientOptions, target: &str) -> Result<Client> {
    let client = options.client(target)?;
    client.server.call(ECHO, &Bytes::default()).wait()?;
    Ok(client)
}

fn connection_cure(error: &Error) -> &'static str {
    match error.kind() {
        ErrorKind::UnknownRpc => {
            "the link works, but that is another service; start \"petasos serve\" beside it"
        }
        ErrorKind::PermissionDenied => "give both sides the same secret_file, with --config",
        ErrorKind::VersionMismatch | ErrorKind::Protocol => {
            "run the same release of Petasos on both sides, with the same scheme"
        }
        ErrorKind::Fabric => "do as the error says, and compare \"petasos doctor\" on both hosts",
        ErrorKind::Exhausted => "raise the limit that the error names",
        ErrorKind::Unsupported => {
            "mend the findings above, or use a scheme that \"petasos info\" has"
        }
        _ => "see that \"petasos serve\" runs at that address, and that no firewall is between",
    }
}

fn cure(test: Test, error: &Error) -> &'static str {
    match (error.kind(), test) {
        (ErrorKind::Exhausted | ErrorKind::TooLarge, _) => "raise the limit that the error names",
        (_, Test::Pull | Test::Push) => {
            "messages work, so run \"petasos doctor\" on both hosts and compare the IOMMU mode, \
             the lockable memory and the MTUs"
        }
        _ => {
            "a smaller message worked, so see that the server still runs, and compare the MTUs of \
             both hosts and of the switches between them"
        }
    }
}
