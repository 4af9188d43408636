//! RDMA devices: each port's state, MTU and GIDs.

use std::collections::BTreeSet;
use std::net::Ipv6Addr;

use super::{Finding, Status, Tree};

pub const CLASS: &str = "sys/class/infiniband";
/// What the kernel leaves for RoCE's headers in an Ethernet frame.
const ROCE_HEADERS: u32 = 96;
/// What IPoIB's header takes of a datagram.
const IPOIB_HEADER: u32 = 4;

pub fn names(root: &Tree) -> Vec<String> {
    root.list(CLASS)
}

pub fn examine(root: &Tree) -> Vec<Finding> {
    const CHECK: &str = "RDMA devices";
    let names = names(root);
    if names.is_empty() {
        let cure = "only verbs+* addresses need one; if the host has one, load its driver";
        return vec![Finding::ok(CHECK, "none").but(Status::Note, cure)];
    }
    let mut summary = Finding::ok(CHECK, names.join(", "));
    let nodes = root.at("dev/infiniband");
    if !nodes.list("").iter().any(|node| node.starts_with("uverbs") && nodes.is_writable(node)) {
        summary.found += ", but this user can open no /dev/infiniband/uverbs*";
        let cure = "run \"modprobe -a ib_uverbs rdma_ucm\"; give a container /dev/infiniband";
        summary = summary.but(Status::Warning, cure);
    }
    let (mut findings, mut mtus) = (vec![summary], BTreeSet::new());
    for name in names {
        let device = root.at(CLASS).at(&name);
        for number in device.list("ports") {
            let port = Port::read(root, &device, &number);
            mtus.extend(port.mtu.filter(|_| port.is_active()));
            findings.push(port.finding(format!("{name} port {number}")));
        }
    }
    if mtus.len() > 1 {
        let cure = "give every RDMA interface of the cluster one MTU, with \"ip link set\"";
        let found = format!("they differ between this host's ports: {mtus:?}");
        findings.push(Finding::ok("RDMA MTUs", found).but(Status::Note, cure));
    }
    findings
}

struct Port {
    state: String,
    physical_state: String,
    link_layer: String,
    rate: Option<String>,
    interface: Option<String>,
    mtu: Option<u32>,
    gids: Vec<Gid>,
}

struct Gid {
    index: String,
    address: Ipv6Addr,
    kind: Option<String>,
}

impl Port {
    fn read(root: &Tree, device: &Tree, number: &str) -> Self {
        let port = device.at("ports").at(number);
        // States read as "4: ACTIVE".
        let word = |file| {
            let text = port.read(file).unwrap_or("unknown".into());
            text.rsplit(": ").next().unwrap_or_default().to_owned()
        };
        let gid = |index: String| {
            let address: Ipv6Addr = port.at("gids").read(&index)?.parse().ok()?;
            let kind = port.at("gid_attrs/types").read(&index);
            // An unused entry is all zeros, or a bare prefix.
            (address.to_bits() as u64 != 0).then_some(Gid { index, address, kind })
        };
        let gids: Vec<_> = port.list("gids").into_iter().filter_map(gid).collect();
        let nets = root.at("sys/class/net");
        let on_this_port = |name: &String| {
            let index = nets.at(name).read("dev_port").and_then(|it| it.parse::<u32>().ok());
            index.is_some_and(|index| (index + 1).to_string() == number)
        };
        let interface = gids.iter().find_map(|gid| port.at("gid_attrs/ndevs").read(&gid.index));
        let interface =
            interface.or_else(|| device.list("device/net").into_iter().find(on_this_port));
        Self {
            state: word("state"),
            physical_state: word("phys_state"),
            link_layer: word("link_layer"),
            rate: port.read("rate"),
            mtu: interface.as_ref().and_then(|name| mtu(&nets.at(name))),
            interface,
            gids,
        }
    }

    fn is_active(&self) -> bool {
        self.state == "ACTIVE"
    }

    fn finding(&self, check: String) -> Finding {
        let mut facts = vec![format!("{} ({})", self.state, self.physical_state)];
        facts.push(self.link_layer.clone());
        facts.extend(self.rate.clone());
        facts.push(match (self.mtu, &self.interface) {
            (Some(mtu), Some(interface)) => format!("MTU {mtu} (by {interface})"),
            _ => "MTU as \"ibv_devinfo\" shows".into(),
        });
        facts.extend(self.gids.iter().map(|Gid { index, address, kind }| {
            let kind = kind.as_ref().map(|kind| format!(" ({kind})")).unwrap_or_default();
            format!("GID {index} {address}{kind}")
        }));
        let finding = Finding::ok(check, facts.join(", "));
        let routable = self.gids.iter().any(|gid| !gid.address.is_unicast_link_local());
        let cure = match (&*self.state, &*self.link_layer) {
            ("ACTIVE", "Ethernet") if !routable => "give the port's interface an IP address",
            ("ACTIVE", _) => return finding,
            ("INIT" | "ARMED", "InfiniBand") => "start a subnet manager, such as opensm",
            _ => "if this port is meant to be used, check its cable and bring its interface up",
        };
        finding.but(Status::Warning, cure)
    }
}

/// The RDMA MTU, which `/sys` tells only through that of the port's network interface.
fn mtu(interface: &Tree) -> Option<u32> {
    let link: u32 = interface.read("mtu")?.parse().ok()?;
    let room = match interface.read("mode").as_deref() {
        None => link.checked_sub(ROCE_HEADERS)?,
        Some("datagram") => link.checked_add(IPOIB_HEADER)?,
        // In IPoIB's connected mode the two have nothing to do with each other.
        Some(_) => return None,
    };
    [4096, 2048, 1024, 512, 256].into_iter().find(|mtu| *mtu <= room)
}

#[cfg(test)]
mod tests {
    use super::super::tree::Fixture;
    use super::*;

    const NODE: (&str, &str) = ("dev/infiniband/uverbs0", "");
    const ROCE: &[(&str, &str)] = &[
        ("sys/class/infiniband/rxe0/ports/1/state", "4: ACTIVE"),
        ("sys/class/infiniband/rxe0/ports/1/phys_state", "5: LinkUp"),
        ("sys/class/infiniband/rxe0/ports/1/link_layer", "Ethernet"),
        ("sys/class/infiniband/rxe0/ports/1/gids/0", "fe80:0000:0000:0000:0000:00ff:fe00:0001"),
        ("sys/class/infiniband/rxe0/ports/1/gids/2", "0000:0000:0000:0000:0000:0000:0000:0000"),
        ("sys/class/infiniband/rxe0/ports/1/gid_attrs/ndevs/0", "eth0"),
        ("sys/class/net/eth0/mtu", "1500"),
    ];
    const ADDRESS: &[(&str, &str)] = &[
        ("sys/class/infiniband/rxe0/ports/1/gids/1", "0000:0000:0000:0000:0000:ffff:c000:0201"),
        ("sys/class/infiniband/rxe0/ports/1/gid_attrs/types/1", "RoCE v2"),
    ];
    const STATE: &str = "sys/class/infiniband/mlx5_0/ports/1/state";
    const INFINIBAND: &[(&str, &str)] = &[
        (STATE, "4: ACTIVE"),
        ("sys/class/infiniband/mlx5_0/ports/1/link_layer", "InfiniBand"),
        ("sys/class/infiniband/mlx5_0/device/net/ib0/mtu", "4092"),
        ("sys/class/net/ib0/dev_port", "0"),
        ("sys/class/net/ib0/mode", "datagram"),
        ("sys/class/net/ib0/mtu", "4092"),
    ];

    /// A file that comes later replaces one that came earlier.
    fn findings(parts: &[&[(&str, &str)]]) -> Vec<Finding> {
        examine(&Fixture::new(&parts.concat()))
    }

    #[test]
    fn working_port_is_shown_with_its_mtu_and_the_gids_in_use() {
        let findings = findings(&[ROCE, ADDRESS, &[NODE]]);
        assert!(findings.iter().all(|finding| finding.status == Status::Ok), "{findings:?}");
        assert_eq!(
            findings[1].found,
            "ACTIVE (LinkUp), Ethernet, MTU 1024 (by eth0), GID 0 fe80::ff:fe00:1, \
             GID 1 ::ffff:192.0.2.1 (RoCE v2)"
        );
    }

    #[test]
    fn each_fault_has_its_own_cure() {
        let cure = |parts: &[&[_]], index: usize| findings(parts).remove(index).cure.unwrap();
        assert!(cure(&[ROCE, ADDRESS], 0).contains("ib_uverbs"));
        assert!(cure(&[ROCE], 1).contains("IP address"));
        assert!(cure(&[INFINIBAND, &[(STATE, "2: INIT")]], 1).contains("subnet manager"));
        assert!(cure(&[INFINIBAND, &[(STATE, "1: DOWN")]], 1).contains("cable"));
    }

    #[test]
    fn differing_mtus_of_active_ports_are_noted() {
        let last = |parts: &[&[_]]| findings(parts).pop().unwrap();
        assert!(last(&[ROCE, INFINIBAND]).found.ends_with("{1024, 4096}"));
        assert_ne!(last(&[ROCE, INFINIBAND, &[(STATE, "1: DOWN")]]).check, "RDMA MTUs");
    }

    #[test]
    fn mtu_is_not_guessed_from_connected_ipoib() {
        let findings = findings(&[INFINIBAND, &[("sys/class/net/ib0/mode", "connected")]]);
        assert!(findings[1].found.contains("ibv_devinfo"), "{findings:?}");
    }
}
