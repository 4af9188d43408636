//! Addresses on hosts as administrators set them up, each in a network namespace.

use std::io::Read;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use petasos_namespaces::Host;

use crate::support::{Ended, Run, Server};

const PETASOS: &str = env!("CARGO_BIN_EXE_petasos");
/// Those that have IP addresses and need no device. The first three need no libfabric either.
const SCHEMES: [&str; 5] = ["tcp", "udp", "gni+tcp", "ofi+tcp", "ofi+tcp+msg"];

/// A client's host at 10.0.0.1 and a server's at 10.0.0.2, on their interfaces `wire`.
fn hosts() -> [Host; 2] {
    let hosts = Host::pair().unwrap();
    hosts.iter().for_each(|host| await_carrier(host, "wire"));
    hosts
}

/// Runs `ip` with each of these lines.
fn ip(host: &Host, lines: &[&str]) {
    lines.iter().for_each(|line| drop(host.run(&format!("ip {line}")).unwrap()));
}

fn await_carrier(host: &Host, name: &str) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !host.run(&format!("ip link show {name}")).unwrap().contains("state UP") {
        assert!(Instant::now() < deadline, "{name} has no carrier");
    }
}

/// Adds an interface that leads to no other host.
fn add_interface(host: &Host, name: &str, address: &str, has_carrier: bool) {
    ip(host, &[&format!("link add {name} up type veth peer name to-{name}")]);
    ip(host, &[&format!("address add {address} dev {name}")]);
    if has_carrier {
        ip(host, &[&format!("link set to-{name} up")]);
        await_carrier(host, name);
    }
}

fn petasos(host: &Host, args: &str) -> Command {
    let mut command = host.command(PETASOS);
    command.args(args.split(' ')).env_remove("PETASOS_LOG");
    command
}

fn serve(host: &Host, at: &str) -> Server {
    Server::spawn(petasos(host, &format!("serve {at}")).stderr(Stdio::piped()))
}

/// Ends a server, and returns what it wrote to standard error.
fn warnings(mut server: Server) -> String {
    drop(server.process.stdin.take());
    let mut text = String::new();
    server.process.stderr.take().unwrap().read_to_string(&mut text).unwrap();
    text
}

#[track_caller]
fn ping(host: &Host, addr: &str, status: i32) -> Ended {
    petasos(host, &format!("ping {addr} --count 1")).ends_with(status)
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn wildcard_passes_over_private_bridges_and_dead_links() {
    let [near, far] = hosts();
    // The kernel lists the oldest interface first and libfabric the youngest, so neither may work.
    add_interface(&far, "docker0", "172.17.0.1/16", true);
    add_interface(&far, "spare0", "10.9.0.2/24", false);
    ip(&far, &["address flush dev wire", "link add data0 link wire up type macvlan"]);
    ip(&far, &["address add 10.0.0.2/24 dev data0"]);
    await_carrier(&far, "data0");
    add_interface(&far, "virbr0", "192.168.122.1/24", true);
    for scheme in SCHEMES {
        let server = serve(&far, &format!("{scheme}://0.0.0.0:4100"));
        assert_eq!(server.addr, format!("{scheme}://10.0.0.2:4100"));
        ping(&near, &server.addr, 0);
        assert_eq!(warnings(server), "");
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn client_goes_on_from_the_default_route_to_the_network_that_it_shares() {
    let [near, far] = hosts();
    add_interface(&far, "admin0", "10.5.0.2/24", true);
    ip(&far, &["route add default dev admin0"]);
    for scheme in &SCHEMES[..3] {
        for any in ["0.0.0.0", "[::]"] {
            let server = serve(&far, &format!("{scheme}://{any}:4100"));
            assert_eq!(server.addr, format!("{scheme}://10.5.0.2:4100,{scheme}://10.0.0.2:4100"));
            ping(&near, &server.addr, 0);
        }
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn engine_at_the_same_private_address_is_not_taken_for_the_server() {
    let [near, far] = hosts();
    for host in [&near, &far] {
        add_interface(host, "inner0", "172.20.0.1/16", true);
        ip(host, &["route add default dev inner0"]);
    }
    for scheme in &SCHEMES[..3] {
        let at = format!("shm://store,{scheme}://0.0.0.0:4100");
        let _namesake = serve(&near, &at);
        let addr = serve(&far, &at).addr.clone();
        ping(&near, &addr, 1).complains("has that IP address too");

        let _restarted = serve(&far, &at);
        let report = ping(&near, &addr, 0).out;
        assert!(report.contains(&format!("{scheme}://10.0.0.2:4100")), "{report}");
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn server_is_found_behind_a_port_forward() {
    let [near, far] = hosts();
    add_interface(&far, "inner0", "172.20.0.1/16", true);
    ip(&near, &["route add 10.8.0.0/24 via 10.0.0.2"]);
    far.run("nft add table ip nat ; add chain ip nat in { type nat hook prerouting priority 0 ; }")
        .unwrap();
    far.run("nft add rule ip nat in ip daddr 10.8.0.1 dnat to 172.20.0.1").unwrap();
    for scheme in &SCHEMES[..3] {
        let _server = serve(&far, &format!("{scheme}://0.0.0.0:4100"));
        ping(&near, &format!("{scheme}://10.8.0.1:4100,{scheme}://10.7.0.1:4100"), 0);
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn server_warns_if_its_hosts_name_is_loopback() {
    let [_near, far] = hosts();
    let names = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&names, "127.0.0.1 localhost\n127.0.0.1 node2\n").unwrap();
    let warnings_at = |at: String| {
        let script = r#"mount --bind "$0" /etc/hosts && exec "$@""#;
        let mut command = far.command("unshare");
        command.args(["--mount", "sh", "-c", script]).arg(names.path());
        command.args([PETASOS, "serve", &at]).env_remove("PETASOS_LOG");
        warnings(Server::spawn(command.stderr(Stdio::piped())))
    };
    for scheme in SCHEMES {
        let text = warnings_at(format!("{scheme}://node2"));
        assert!(text.contains("127.0.0.1 is a loopback address"), "{scheme}: {text}");
    }
    for host in ["", "localhost", "lo", "127.0.1.1", "[::1]", "127.0.0.0/8"] {
        assert_eq!(warnings_at(format!("tcp://{host}")), "");
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn wildcard_warns_on_a_host_with_no_network() {
    let [_near, far] = hosts();
    ip(&far, &["link delete wire"]);
    for scheme in SCHEMES {
        let server = serve(&far, &format!("{scheme}://0.0.0.0"));
        ping(&far, &server.addr, 0);
        assert!(warnings(server).contains("is a loopback address"), "{scheme}");
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn server_listens_by_network_or_by_any_name_of_an_interface() {
    let [near, far] = hosts();
    add_interface(&far, "admin0", "10.5.0.2/24", true);
    ip(&far, &["route add default dev admin0", "link property add dev wire altname enp7s0"]);
    ip(&far, &["address add 10.0.0.3/24 dev wire label wire:1"]);
    for scheme in SCHEMES {
        let server = serve(&far, &format!("{scheme}://10.0.0.0/24:4100"));
        assert_eq!(server.addr, format!("{scheme}://10.0.0.2:4100"));
        ping(&near, &server.addr, 0);
    }
    for (name, last) in [("wire@if2", 2), ("enp7s0", 2), ("wire:1", 3), ("10.0.0.3/24", 3)] {
        assert_eq!(
            serve(&far, &format!("tcp://{name}:4100")).addr,
            format!("tcp://10.0.0.{last}:4100")
        );
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn hosts_with_only_link_local_addresses_meet_whatever_their_interfaces_numbers() {
    let [near, far] = hosts();
    for (host, number) in [(&near, 71), (&far, 72)] {
        ip(
            host,
            &[
                "address flush dev wire",
                &format!("link add data0 index {number} link wire type macvlan"),
            ],
        );
        ip(host, &["link set data0 addrgenmode none", "link set data0 up"]);
        ip(host, &[&format!("address add fe80::{number}/64 dev data0 nodad")]);
        await_carrier(host, "data0");
    }
    for scheme in SCHEMES {
        let wildcard = SCHEMES[..3].contains(&scheme).then_some("[::]");
        for host in ["[fe80::72%data0]", "data0"].into_iter().chain(wildcard) {
            let server = serve(&far, &format!("{scheme}://{host}:4100"));
            assert_eq!(server.addr, format!("{scheme}://[fe80::72]:4100"));
            ping(&near, &server.addr, 0);
        }
        let _server = serve(&far, &format!("{scheme}://fe80::/64:4100"));
        petasos(&near, &format!("perf pull {scheme}://[fe80::72%data0]:4100 --count 2 --verify"))
            .ends_with(0);
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn client_behind_nat_is_told_which_schemes_cross_it() {
    let [near, far] = hosts();
    ip(
        &near,
        &["address add 172.20.0.2/32 dev wire", "route add 10.0.0.2 dev wire src 172.20.0.2"],
    );
    near.run(
        "nft add table ip nat ; add chain ip nat out { type nat hook postrouting priority 0 ; }",
    )
    .unwrap();
    near.run("nft add rule ip nat out oifname wire snat to 10.0.0.1").unwrap();
    for scheme in SCHEMES {
        let server = serve(&far, &format!("{scheme}://wire"));
        let mut pull = petasos(&near, &format!("perf pull {} --count 2 --verify", server.addr));
        match scheme {
            "ofi+tcp" => pull.ends_with(1).complains("use tcp:// or ofi+tcp+msg://"),
            _ => drop(pull.ends_with(0)),
        }
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn ofi_shm_avoids_a_libfabric_that_can_hang_or_else_warns() {
    let ([near, far], version) = (hosts(), petasos::fabric_report().unwrap().version);
    let can_hang = version.starts_with("1.");
    let server = serve(&far, "ofi+shm://");
    assert!(server.addr.starts_with("ofi+shm://") && !server.addr.contains(','), "{}", server.addr);
    let bypassed = ping(&far, &server.addr, 0);
    assert_eq!(bypassed.out.contains("ofi+shm://"), !can_hang, "{bypassed:?}");
    assert_eq!(bypassed.err, "");

    // `shm://` does not leave a network namespace, so this client takes libfabric's way.
    let direct = ping(&near, &server.addr, 0);
    assert!(direct.out.contains("ofi+shm://"), "{direct:?}");
    for text in [direct.err, warnings(server)] {
        assert_eq!(text.contains("upgrade to libfabric 2"), can_hang, "{text}");
    }
}

#[test]
#[ignore = "needs libfabric, network namespaces and nftables"]
fn client_listens_once_where_it_faces_several_of_a_servers_addresses() {
    let builder = petasos::Engine::builder().listen_facing("tcp://127.0.0.1:7,tcp://127.0.0.2:7");
    assert_eq!(builder.build().unwrap().addr().split().count(), 1);
}
