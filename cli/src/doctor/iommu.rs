//! Whether an IOMMU translates devices' addresses, which has broken RDMA on AMD hosts.

use super::{Finding, Status, Tree, devices, for_rdma};

const CHECK: &str = "IOMMU";

pub fn examine(root: &Tree, rdma: bool) -> Finding {
    if root.list("sys/kernel/iommu_groups").is_empty() {
        return Finding::ok(CHECK, "off or absent");
    }
    if !translates(root) {
        return Finding::ok(CHECK, "pass-through");
    }
    let vendor = root.field("proc/cpuinfo", "vendor_id");
    let cure = "add iommu=pt to the kernel's command line, and reboot";
    if matches!(vendor.as_deref(), Some("AuthenticAMD" | "HygonGenuine")) {
        let found = "translating, on AMD without iommu=pt: RDMA can fail with protection or remote \
                     access errors, or deliver zeros, while small messages work";
        return Finding::ok(CHECK, found).but(for_rdma(rdma), cure);
    }
    Finding::ok(CHECK, "translating, which can slow RDMA").but(Status::Note, cure)
}

/// The groups' own types say more than the command line: a kernel may be built with either default.
fn translates(root: &Tree) -> bool {
    let of_device = |name| root.read(format!("{}/{name}/device/iommu_group/type", devices::CLASS));
    let mut types: Vec<_> = devices::names(root).into_iter().filter_map(of_device).collect();
    if types.is_empty() {
        let groups = root.at("sys/kernel/iommu_groups");
        types.extend(groups.list("").iter().filter_map(|group| groups.at(group).read("type")));
    }
    if !types.is_empty() {
        return types.iter().any(|kind| kind.starts_with("DMA"));
    }
    let command_line = root.read("proc/cmdline").unwrap_or_default();
    !command_line.split_whitespace().any(|word| match word.split_once('=') {
        Some(("iommu", options)) => options.split(',').any(|option| option == "pt"),
        Some(("iommu.passthrough", value)) => matches!(value, "1" | "on" | "y" | "Y"),
        _ => false,
    })
}

#[cfg(test)]
mod tests {
    use super::super::tree::Fixture;
    use super::*;

    const AMD: (&str, &str) = ("proc/cpuinfo", "processor\t: 0\nvendor_id\t: AuthenticAMD");
    const INTEL: (&str, &str) = ("proc/cpuinfo", "processor\t: 0\nvendor_id\t: GenuineIntel");
    const GROUP: &str = "sys/kernel/iommu_groups/7/type";

    fn status(files: &[(&str, &str)]) -> Status {
        examine(&Fixture::new(files), true).status
    }

    #[test]
    fn translation_on_amd_is_a_warning_that_names_the_boot_option() {
        let finding = examine(&Fixture::new(&[AMD, (GROUP, "DMA-FQ")]), true);
        assert_eq!(finding.status, Status::Warning);
        assert!(finding.found.contains("AMD") && finding.cure.unwrap().contains("iommu=pt"));
        assert_eq!(status(&[INTEL, (GROUP, "DMA")]), Status::Note);
    }

    #[test]
    fn amd_with_pass_through_or_without_an_iommu_is_well() {
        assert_eq!(status(&[AMD, (GROUP, "identity")]), Status::Ok);
        assert_eq!(status(&[AMD]), Status::Ok);
    }

    #[test]
    fn group_of_the_rdma_device_decides() {
        let device = "sys/class/infiniband/mlx5_0/device/iommu_group/type";
        assert_eq!(status(&[AMD, (GROUP, "DMA"), (device, "identity")]), Status::Ok);
        assert_eq!(status(&[AMD, (GROUP, "identity"), (device, "DMA")]), Status::Warning);
    }

    #[test]
    fn command_line_decides_where_groups_have_no_type() {
        let old = ("sys/kernel/iommu_groups/7/reserved_regions", "");
        assert_eq!(status(&[AMD, old, ("proc/cmdline", "ro iommu=force,pt")]), Status::Ok);
        assert_eq!(status(&[AMD, old, ("proc/cmdline", "ro amd_iommu=pt")]), Status::Warning);
    }
}
