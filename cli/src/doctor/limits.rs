//! What the kernel allows this process: locked memory, descriptors, and reading its neighbours.

use super::{Finding, Status, Tree, for_rdma};
use crate::output::Size;

const ENOUGH_LOCKED: u64 = 1 << 30;
const ENOUGH_DESCRIPTORS: u64 = 4096;
const CAP_IPC_LOCK: u64 = 1 << 14;

/// Judges the soft limit on the line of `/proc/self/limits` that begins with `name`.
fn limit(root: &Tree, check: &str, name: &str, judge: impl FnOnce(u64) -> Finding) -> Finding {
    let line = root.field("proc/self/limits", name).unwrap_or_default();
    match line.split_whitespace().next().map(str::parse) {
        Some(Ok(soft)) => judge(soft),
        Some(Err(_)) => Finding::ok(check, "unlimited"),
        None => Finding::ok(check, "unknown").but(Status::Note, "mount /proc"),
    }
}

pub fn locked_memory(root: &Tree, rdma: bool) -> Finding {
    const CHECK: &str = "lockable memory";
    let capabilities = root.field("proc/self/status", "CapEff").unwrap_or_default();
    let exempt = u64::from_str_radix(&capabilities, 16).is_ok_and(|set| set & CAP_IPC_LOCK != 0);
    limit(root, CHECK, "Max locked memory", |soft| match Size(soft) {
        size if soft >= ENOUGH_LOCKED => Finding::ok(CHECK, size),
        size if exempt => Finding::ok(CHECK, format!("{size}, which CAP_IPC_LOCK lifts")),
        size => Finding::ok(CHECK, format!("{size}; an RDMA device can register no more")).but(
            for_rdma(rdma),
            "for RDMA, run \"ulimit -l unlimited\"; if that is refused, raise memlock in \
             /etc/security/limits.conf, or LimitMEMLOCK of the service or batch daemon",
        ),
    })
}

pub fn descriptors(root: &Tree) -> Finding {
    const CHECK: &str = "descriptors";
    limit(root, CHECK, "Max open files", |soft| {
        if soft >= ENOUGH_DESCRIPTORS {
            return Finding::ok(CHECK, soft);
        }
        Finding::ok(CHECK, format!("{soft}; each tcp or shm peer takes at least one"))
            .but(Status::Note, "for a server with many clients, raise \"ulimit -n\"")
    })
}

pub fn ptrace(root: &Tree) -> Finding {
    const CHECK: &str = "ptrace policy";
    match root.read("proc/sys/kernel/yama/ptrace_scope").as_deref() {
        None | Some("0") => {
            Finding::ok(CHECK, "Yama does not keep a user's processes from reading each other")
        }
        Some(scope) => {
            let found = format!("Yama's scope is {scope}, so shm copies heap memory twice");
            let cure = match scope {
                "3" => "transfer from pools; this scope cannot be lowered without a reboot",
                _ => "transfer from pools, or run \"sysctl kernel.yama.ptrace_scope=0\"",
            };
            Finding::ok(CHECK, found).but(Status::Note, cure)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::tree::Fixture;
    use super::*;

    fn host(locked: &str, files: &str, capabilities: &str) -> Fixture {
        let limits = format!(
            "Limit                     Soft Limit           Hard Limit           Units\n\
             Max open files            {files:<20} 524288               files\n\
             Max locked memory         {locked:<20} unlimited            bytes"
        );
        let status = format!("CapPrm:\t0000000000000000\nCapEff:\t{capabilities}");
        Fixture::new(&[("proc/self/limits", &limits), ("proc/self/status", &status)])
    }

    #[test]
    fn low_lock_limit_is_a_warning_only_where_it_binds_a_device() {
        let finding = locked_memory(&host("65536", "1024", "0"), true);
        assert_eq!(finding.status, Status::Warning);
        assert!(finding.found.contains("64 KiB") && finding.cure.unwrap().contains("ulimit -l"));
        assert_eq!(locked_memory(&host("65536", "1024", "0"), false).status, Status::Note);
        assert_eq!(locked_memory(&host("65536", "1024", "4000"), true).status, Status::Ok);
        assert_eq!(locked_memory(&host("unlimited", "1024", "0"), true).found, "unlimited");
    }

    #[test]
    fn soft_descriptor_limit_is_the_one_judged() {
        assert!(descriptors(&host("0", "1024", "0")).cure.unwrap().contains("ulimit -n"));
        assert_eq!(descriptors(&host("0", "65536", "0")).status, Status::Ok);
    }

    #[test]
    fn restricted_ptrace_is_noted_with_a_cure_that_can_work() {
        let cure =
            |scope| ptrace(&Fixture::new(&[("proc/sys/kernel/yama/ptrace_scope", scope)])).cure;
        assert_eq!(cure("0"), None);
        assert!(cure("1").unwrap().contains("sysctl"));
        assert!(!cure("3").unwrap().contains("sysctl"));
    }
}
