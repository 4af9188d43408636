//! `udp://` between two network namespaces, over a link that loses packets.

use std::io::{BufRead, BufReader};
use std::process::{Child, Stdio};

use petasos_namespaces::Host;

const PETASOS: &str = env!("CARGO_BIN_EXE_petasos");

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

/// Two hosts that lose one packet in twenty.
fn lossy_hosts() -> [Host; 2] {
    let hosts = Host::pair().unwrap();
    for host in &hosts {
        host.set_offload(false).unwrap();
        host.set_loss(5).unwrap();
    }
    hosts
}

/// Runs `perf pull` and `perf push` with `--verify`, after `prepare` has seen the client's host.
fn transfers_are_exact(prepare: impl FnOnce(&Host)) {
    let [near, far] = lossy_hosts();
    prepare(&near);
    let mut serve = far.command(PETASOS);
    serve.args(["serve", &format!("udp://{}:0", far.ip)]).stdout(Stdio::piped());
    let mut server = Server(serve.spawn().unwrap());
    let addr = BufReader::new(server.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();

    for (test, receiver) in [("pull", &far), ("push", &near)] {
        let lost = receiver.lost().unwrap();
        let options = "--size 1MiB --inflight 4 --count 8 --verify --json".split(' ');
        let output =
            near.command(PETASOS).args(["perf", test, &addr]).args(options).output().unwrap();
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        let report: serde_json::Value = serde_json::from_slice(&output.stdout).unwrap();
        assert_eq!((report["ops"].as_u64(), report["errors"].as_u64()), (Some(8), Some(0)));
        // About 300 of its 6,000 packets are due to be lost.
        assert!(receiver.lost().unwrap() > lost + 100, "the link lost too little to test anything");
    }
}

#[test]
#[ignore = "needs network namespaces and nftables"]
fn pull_and_push_are_exact_at_five_percent_loss() {
    transfers_are_exact(|_| {});
}

#[test]
#[ignore = "needs network namespaces and nftables"]
fn hosts_with_different_mtus_use_the_smaller() {
    transfers_are_exact(|host| drop(host.run("ip link set wire mtu 1280").unwrap()));
}
