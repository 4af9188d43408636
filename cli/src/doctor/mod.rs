//! `petasos doctor`: findings about this host and the way to a server, each with its cure.

mod devices;
mod iommu;
mod limits;
mod paths;
mod probe;
mod providers;
mod tree;

use std::fmt::Display;

use petasos::{Error, FabricReport, Result, fabric_report};
use serde::Serialize;

use self::tree::Tree;
use crate::options::ClientOptions;
use crate::output::{self, Outcome};

#[derive(clap::Args)]
pub struct Args {
    /// A "petasos serve" to try messages, pulls and pushes on: its address, or @FILE
    target: Option<String>,
    /// Print one JSON object, to compare hosts by
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    client: ClientOptions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Status {
    Ok,
    /// Something is missing or slow, which may well be meant.
    Note,
    /// Something is likely to fail.
    Warning,
    /// Something was tried, and failed.
    Failed,
}

#[derive(Debug, Serialize)]
struct Finding {
    check: String,
    status: Status,
    found: String,
    cure: Option<String>,
}

impl Finding {
    fn ok(check: impl Display, found: impl Display) -> Self {
        Self { check: check.to_string(), status: Status::Ok, found: found.to_string(), cure: None }
    }

    fn but(self, status: Status, cure: impl Display) -> Self {
        Self { status, cure: Some(cure.to_string()), ..self }
    }

    fn print(&self) -> Outcome {
        let status = format!("{:?}", self.status).to_lowercase();
        output::line(format!("{status:<8}{}: {}", self.check, self.found))?;
        self.cure.iter().try_for_each(|cure| output::line(format!("{:<8}cure: {cure}", "")))
    }
}

#[derive(Serialize)]
struct Report {
    host: String,
    version: &'static str,
    findings: Vec<Finding>,
}

pub fn run(args: Args) -> Outcome {
    let host = rustix::system::uname().nodename().to_string_lossy().into_owned();
    let mut findings = Vec::new();
    // A step may take as long as the timeout, so each finding is shown as it is made.
    let mut record = |finding: Finding| {
        if !args.json {
            finding.print()?;
        }
        findings.push(finding);
        Ok(())
    };
    examine(&Tree::new("/"), &fabric_report()).into_iter().try_for_each(&mut record)?;
    if let Some(target) = &args.target {
        probe::run(&args.client, target, &mut record)?;
    }
    let failed = findings.iter().find(|finding| finding.status == Status::Failed);
    let broken = failed.map(|finding| Error::other(format!("broke at \"{}\"", finding.check)));
    let report = Report { host, version: env!("CARGO_PKG_VERSION"), findings };
    let printed = if args.json { output::json(&report) } else { Ok(()) };
    broken.map_or(printed, |error| Err(error.context("the way to the server").into()))
}

/// The checks of the host whose `/proc`, `/sys` and `/dev` are in `root`.
fn examine(root: &Tree, fabric: &Result<FabricReport>) -> Vec<Finding> {
    let rdma = !devices::names(root).is_empty();
    let mut findings = libfabric(fabric, rdma);
    let offered = fabric.iter().flat_map(|fabric| &fabric.providers);
    let names: Vec<_> = offered.map(|provider| &*provider.name).collect();
    findings.extend(providers::examine(root, &names, |name| std::env::var_os(name).is_some()));
    findings.extend(devices::examine(root));
    findings.extend([
        limits::locked_memory(root, rdma),
        limits::descriptors(root),
        limits::ptrace(root),
        iommu::examine(root, rdma),
    ]);
    findings
}

/// How much it matters that something is wrong which only RDMA needs.
fn for_rdma(has_devices: bool) -> Status {
    if has_devices { Status::Warning } else { Status::Note }
}

fn libfabric(fabric: &Result<FabricReport>, rdma: bool) -> Vec<Finding> {
    let fabric = match fabric {
        Ok(fabric) => fabric,
        Err(error) => {
            let cure = "install libfabric, or add its folder to LD_LIBRARY_PATH; only verbs+* and \
                        ofi+* addresses need it";
            return vec![Finding::ok("libfabric", error).but(for_rdma(rdma), cure)];
        }
    };
    let mut version = Finding::ok("libfabric", format!("version {}", fabric.version));
    if rdma && !fabric.providers.iter().any(|provider| provider.scheme.starts_with("verbs")) {
        version.found += ", which offers no verbs on this host's RDMA devices";
        let cure = "install the devices' user-space driver (ibverbs-providers or rdma-core), bring \
                    a port up with an IP address, and see that FI_PROVIDER does not exclude verbs";
        version = version.but(Status::Warning, cure);
    }
    let providers = fabric.providers.iter().map(|provider| {
        let found = format!("{}, on {}", provider.name, provider.domains.join(", "));
        Finding::ok(format!("provider {}", provider.scheme), found)
    });
    std::iter::once(version).chain(providers).collect()
}

#[cfg(test)]
mod tests {
    use super::tree::Fixture;
    use super::*;

    #[test]
    fn missing_libfabric_matters_only_beside_a_device() {
        let status = |files: &[(&str, &str)]| {
            examine(&Fixture::new(files), &Err(Error::other("not found")))[0].status
        };
        assert_eq!(status(&[]), Status::Note);
        assert_eq!(status(&[("sys/class/infiniband/mlx5_0/node_type", "1: CA")]), Status::Warning);
    }

    #[test]
    fn host_that_hides_proc_and_sys_gets_no_warning_and_every_note_has_a_cure() {
        for finding in examine(&Fixture::new(&[]), &Err(Error::other("not found"))) {
            assert_ne!(finding.status, Status::Warning, "{finding:?}");
            assert_eq!(finding.cure.is_some(), finding.status != Status::Ok, "{finding:?}");
        }
    }
}
