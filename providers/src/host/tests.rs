use super::advertise::{behind_wildcard, flaw};
use super::interfaces::default_route;
use super::*;

/// A host from lines of `INDEX NAME ADDRESS`, each perhaps followed by `idle` or `default`.
fn host(lines: &[&str]) -> Vec<Interface> {
    let interface = |line: &&str| {
        let words: Vec<_> = line.split(' ').collect();
        Interface {
            index: words[0].parse().unwrap(),
            name: words[1].into(),
            ip: words[2].parse().unwrap(),
            has_carrier: !words.contains(&"idle"),
            has_default_route: words.contains(&"default"),
        }
    };
    let mut all: Vec<_> = lines.iter().map(interface).collect();
    all.sort_by_key(Interface::rank);
    all
}

fn node() -> Vec<Interface> {
    host(&[
        "901 lo 127.0.0.1",
        "901 lo ::1",
        "902 docker0 172.17.0.1",
        "903 spare0 10.9.0.1 idle",
        "904 data0 fe80::4",
        "904 data0 fd00:4::7",
        "904 data0 10.4.0.7",
        "904 data0:0 10.4.0.8",
        "904 data0:1 10.4.0.9",
        "905 admin0 10.5.0.7 default",
        "905 admin0 fe80::5 default",
        "906 bare0 fe80::6",
    ])
}

fn joined(items: impl IntoIterator<Item = impl ToString>) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(" ")
}

fn resolved(location: &str, role: Role) -> Result<Vec<SocketAddr>> {
    resolve_among(&Endpoint::new("tcp", location), role, || Ok(node()))
}

#[test]
fn listener_names_an_address_an_interface_a_network_or_a_host() {
    for (location, expected) in [
        ("", "127.0.0.1:0"),
        (":7", "127.0.0.1:7"),
        ("[::1]", "[::1]:0"),
        ("[::1]:7", "[::1]:7"),
        ("LO:7", "127.0.0.1:7"),
        ("LocalHost:7", "127.0.0.1:7"),
        ("data0:7", "10.4.0.7:7"),
        ("data0@if12:7", "10.4.0.7:7"),
        ("data0:0", "10.4.0.7:0"),
        ("data0:0:7", "10.4.0.8:7"),
        ("data0:1", "10.4.0.9:0"),
        ("bare0:7", "[fe80::6%906]:7"),
        ("10.4.0.0/16", "10.4.0.7:0"),
        ("10.4.0.8/31:7", "10.4.0.8:7"),
        ("10.4.0.9/16:7", "10.4.0.9:7"),
        ("10.0.0.0/8", "10.5.0.7:0"),
        ("fd00:4::/64", "[fd00:4::7]:0"),
        ("fd00:4::7/64:7", "[fd00:4::7]:7"),
        ("[fd00:4::]/64:7", "[fd00:4::7]:7"),
        ("[fd00:4::/64]:7", "[fd00:4::7]:7"),
        ("fe80::6/64", "[fe80::6%906]:0"),
        ("[fe80::%data0]/64", "[fe80::4%904]:0"),
        ("[fe80::4]:7", "[fe80::4%904]:7"),
        ("[fe80::4%data0]:7", "[fe80::4%904]:7"),
        ("[fe80::4%3]:7", "[fe80::4%3]:7"),
    ] {
        assert_eq!(
            resolved(location, Role::Listen).unwrap()[0].to_string(),
            expected,
            "{location}"
        );
    }
}

#[test]
fn link_local_peer_is_sought_on_the_named_link_or_else_on_each() {
    for (location, expected) in [
        ("[fe80::9%data0]:7", "[fe80::9%904]:7"),
        ("[fe80::9%3]:7", "[fe80::9%3]:7"),
        ("[fe80::9]:7", "[fe80::9%905]:7 [fe80::9%904]:7 [fe80::9%906]:7"),
        ("[fe80::6]:7", "[fe80::6%906]:7 [fe80::6%905]:7 [fe80::6%904]:7"),
    ] {
        assert_eq!(joined(resolved(location, Role::Follow).unwrap()), expected);
    }
}

#[test]
fn plain_address_needs_no_list_of_interfaces() {
    let refused = || Err(io::ErrorKind::PermissionDenied.into());
    let found = resolve_among(&Endpoint::new("tcp", "10.4.0.7:7"), Role::Connect, refused);
    assert_eq!(joined(found.unwrap()), "10.4.0.7:7");
}

#[test]
fn bad_locations_name_the_cause() {
    for (location, role, cause) in [
        ("::1:7", Role::Listen, "needs brackets"),
        ("fe80::1", Role::Listen, "needs brackets"),
        ("[::1:7", Role::Listen, "do not match"),
        ("[node7]:7", Role::Listen, "not an IP address"),
        ("localhost:70000", Role::Listen, "up to 65535"),
        ("10.4.0.0/33", Role::Listen, "prefix length"),
        ("10.4.0.0/255.255.0.0", Role::Listen, "prefix length"),
        ("10.4.0.7%data0", Role::Listen, "only IPv6"),
        ("10.6.0.0/16", Role::Listen, "this host has 10.5.0.7 on admin0, "),
        ("[fe80::4%admin0]", Role::Listen, "no interface is on the network"),
        ("[fe80::9%absent0]:7", Role::Connect, "no interface is on the network"),
        ("10.4.0.0/16:7", Role::Connect, "a host and a port"),
        ("127.0.0.1", Role::Connect, "a host and a port"),
        ("localhost:7", Role::Follow, "not an IP address"),
    ] {
        let error = resolved(location, role).unwrap_err();
        assert!(error.to_string().contains(cause), "{location}: {error}");
    }
}

fn wildcard(all: &[Interface], any: &str, ipv6_only: bool) -> String {
    joined(behind_wildcard(all, any.parse().unwrap(), ipv6_only))
}

#[test]
fn wildcard_stands_for_the_working_addresses_with_the_default_route_first() {
    let node = node();
    assert_eq!(wildcard(&node, "0.0.0.0", false), "10.5.0.7 10.4.0.7 10.4.0.8 10.4.0.9");
    assert_eq!(wildcard(&node, "::", false), "10.5.0.7 fd00:4::7 10.4.0.7 10.4.0.8 10.4.0.9");
    assert_eq!(wildcard(&node, "::", true), "fd00:4::7");
}

#[test]
fn wildcard_falls_back_one_scope_at_a_time_and_names_the_flaw() {
    let steps = [
        ("1 br-ex 10.0.0.1", None),
        ("2 eth0 169.254.0.1", None),
        ("3 eth1 10.1.0.1 idle", Some("on eth1, whose link is down")),
        (
            "4 br-0123456789ab 172.18.0.1",
            Some("on br-0123456789ab, a bridge for this host's guests"),
        ),
        ("5 lo 127.0.0.1", Some("a loopback address")),
    ];
    for (from, (best, expected)) in steps.into_iter().enumerate() {
        let all = host(&steps.map(|(line, _)| line)[from..]);
        let ip = best.split(' ').nth(2).unwrap();
        assert_eq!(wildcard(&all, "0.0.0.0", false), ip);
        assert_eq!(flaw(&all, ip.parse().unwrap()).as_deref(), expected);
    }
}

#[test]
fn bridge_that_has_the_default_route_is_not_private() {
    let all = host(&["1 eth0 10.0.0.1", "2 virbr1 10.1.0.1 default"]);
    assert_eq!(wildcard(&all, "0.0.0.0", false), "10.1.0.1 10.0.0.1");
}

#[test]
fn default_routes_are_found_in_both_of_the_kernels_tables() {
    let zero = "0".repeat(32);
    let ipv6 = |len, name| {
        format!("{zero} {len} {zero} 00 {zero} 00000400 00000001 00000000 00000003 {name}")
    };
    let lines = [
        "Iface\tDestination\tGateway \tFlags\tRefCnt\tUse\tMetric\tMask\t\tMTU\tWindow\tIRTT",
        "eth0\t00000000\t0100000A\t0003\t0\t0\t0\t00000000\t0\t0\t0",
        "tun0\t00000000\t00000000\t0001\t0\t0\t0\t00000080\t0\t0\t0",
        &ipv6("00", "eth1"),
        &ipv6("40", "eth2"),
        &ipv6("00", "lo"),
    ];
    assert_eq!(joined(lines.into_iter().filter_map(default_route)), "eth0 eth1");
}
