//! What the kernel says about this host's RDMA devices, where libfabric does not ask it.

use std::fs;
use std::net::Ipv6Addr;
use std::path::{Path, PathBuf};

const DEVICES: &str = "/sys/class/infiniband";

fn entries(folder: &Path) -> Vec<PathBuf> {
    let found = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut paths: Vec<_> = found.map(|entry| entry.path()).collect();
    paths.sort();
    paths
}

/// Whether libfabric's registration cache has to be off. Slingshot is slow without it, and can be
/// made safe with it. Verbs cannot.
pub(super) fn must_stop_cache() -> bool {
    must_stop_cache_under(Path::new("/sys/class"))
}

fn must_stop_cache_under(classes: &Path) -> bool {
    entries(&classes.join("cxi")).is_empty() || !entries(&classes.join("infiniband")).is_empty()
}

/// The index of a RoCE v2 GID with an IP address, IPv4 for choice. libfabric takes one index for
/// all devices, and its default is the link-local GID, which on Ethernet may lead nowhere.
pub(super) fn routable_gid() -> Option<u8> {
    routable_gid_under(Path::new(DEVICES))
}

fn routable_gid_under(devices: &Path) -> Option<u8> {
    let read = |path: PathBuf| Some(fs::read_to_string(path).ok()?.trim().to_owned());
    // libfabric's datagram endpoints use only the first port.
    let ports = entries(devices).into_iter().map(|device| device.join("ports/1"));
    let active: Vec<_> = ports
        .filter(|port| read(port.join("state")).is_some_and(|s| s.ends_with("ACTIVE")))
        .collect();
    if active.iter().any(|port| read(port.join("link_layer")).as_deref() == Some("InfiniBand")) {
        return None;
    }
    let gids = active.iter().flat_map(|port| {
        (0..=u8::MAX).filter_map(move |index| {
            read(port.join(format!("gid_attrs/types/{index}"))).filter(|kind| kind == "RoCE v2")?;
            let gid: Ipv6Addr = read(port.join(format!("gids/{index}")))?.parse().ok()?;
            (!gid.is_unicast_link_local() && !gid.is_unspecified()).then_some((gid, index))
        })
    });
    gids.min_by_key(|(gid, _)| gid.to_ipv4_mapped().is_none()).map(|(_, index)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add_port(root: &Path, device: &str, [state, layer]: [&str; 2], gids: &[(&str, &str)]) {
        let write = |path: &str, text: &str| {
            let path = root.join(device).join("ports/1").join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        write("state", state);
        write("link_layer", layer);
        for (index, (kind, gid)) in gids.iter().enumerate() {
            write(&format!("gid_attrs/types/{index}"), kind);
            write(&format!("gids/{index}"), gid);
        }
    }

    #[test]
    fn cache_stays_on_only_where_slingshot_is_the_one_fabric() {
        let root = tempfile::tempdir().unwrap();
        for (device, must_stop) in [("net/lo", true), ("cxi/cxi0", false), ("infiniband/a", true)] {
            fs::create_dir_all(root.path().join(device)).unwrap();
            assert_eq!(must_stop_cache_under(root.path()), must_stop, "{device}");
        }
    }

    #[test]
    fn ipv4_gid_of_roce_v2_is_chosen_unless_infiniband_is_up() {
        let root = tempfile::tempdir().unwrap();
        let ipv4 = "0000:0000:0000:0000:0000:ffff:0a00:0007";
        add_port(root.path(), "a", ["1: DOWN", "Ethernet"], &[("RoCE v2", ipv4)]);
        let gids = [
            ("RoCE v2", "fe80::1"),
            ("RoCE v2", "fd00::7"),
            ("IB/RoCE v1", ipv4),
            ("RoCE v2", ipv4),
        ];
        add_port(root.path(), "b", ["4: ACTIVE", "Ethernet"], &gids);
        assert_eq!(routable_gid_under(root.path()), Some(3));
        add_port(root.path(), "c", ["4: ACTIVE", "InfiniBand"], &[("IB/RoCE v1", "fe80::2")]);
        assert_eq!(routable_gid_under(root.path()), None);
    }
}
