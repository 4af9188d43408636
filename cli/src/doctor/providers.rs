//! What libfabric's hardware providers need of the process that uses them.

use super::{Finding, Status, Tree};

/// The first Linux that copies registered pages for a forked child, and tells libibverbs so.
const COPIES_ON_FORK: (u32, u32) = (5, 13);
const FORK_SAFE: [&str; 3] = ["RDMAV_FORK_SAFE", "IBV_FORK_SAFE", "FI_EFA_FORK_SAFE"];

/// The findings for the providers called `names`. `is_set` tells of environment variables.
pub fn examine(root: &Tree, names: &[&str], is_set: impl Fn(&str) -> bool) -> Vec<Finding> {
    let mut findings = Vec::new();
    if names.contains(&"verbs") || names.contains(&"efa") {
        findings.push(fork(root, &is_set));
    }
    for (provider, variable) in [("opx", "FI_OPX_UUID"), ("psm3", "FI_PSM3_UUID")] {
        if names.contains(&provider) && !is_set(variable) {
            let cure = format!("give a service and all its clients one {variable} of their own");
            let found = format!("{variable} is not set, so this job shares the default one");
            findings
                .push(Finding::ok(format!("{provider} job key"), found).but(Status::Note, cure));
        }
    }
    if names.contains(&"psm3") {
        let found = "it aborts the process on errors that it takes for fatal";
        let cure = "for a service, prefer verbs+rc:// or ofi+opx:// to ofi+psm3://";
        findings.push(Finding::ok("psm3", found).but(Status::Note, cure));
    }
    findings
}

fn fork(root: &Tree, is_set: impl Fn(&str) -> bool) -> Finding {
    let release = root.read("proc/sys/kernel/osrelease").unwrap_or_default();
    let mut numbers = release.split(['.', '-']).map(|number| number.parse().unwrap_or(0));
    if numbers.next().zip(numbers.next()) >= Some(COPIES_ON_FORK) {
        return Finding::ok("fork", "the kernel keeps registered memory safe");
    }
    match FORK_SAFE.into_iter().find(|name| is_set(name)) {
        Some(name) => Finding::ok("fork", format!("{name} keeps registered memory from a child")),
        None => {
            let found = "on this kernel it may corrupt registered memory, and efa aborts on it";
            let cure = "if the program forks, set RDMAV_FORK_SAFE=1";
            Finding::ok("fork", found).but(Status::Note, cure)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tree::Fixture;
    use super::*;

    fn notes(release: &str, provider: &str, variable: &str) -> Vec<String> {
        let root = Fixture::new(&[("proc/sys/kernel/osrelease", release)]);
        let findings = examine(&root, &[provider], |name| name == variable).into_iter();
        findings.filter(|it| it.status == Status::Note).map(|it| it.check).collect()
    }

    #[test]
    fn fork_is_noted_on_an_old_kernel_until_it_is_made_safe() {
        assert_eq!(notes("5.4.0-42", "efa", ""), ["fork"]);
        assert!(notes("5.4.0-42", "efa", "RDMAV_FORK_SAFE").is_empty());
        assert!(notes("6.1.0", "verbs", "").is_empty() && notes("5.4.0", "tcp", "").is_empty());
    }

    #[test]
    fn default_job_key_and_a_provider_that_aborts_are_noted() {
        assert_eq!(notes("6.1.0", "opx", ""), ["opx job key"]);
        assert!(notes("6.1.0", "opx", "FI_OPX_UUID").is_empty());
        assert_eq!(notes("6.1.0", "psm3", "FI_PSM3_UUID"), ["psm3"]);
    }
}
