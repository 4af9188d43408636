//! Two hosts on one machine: network namespaces, joined by a link that can lose packets.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::unix::fs::MetadataExt;
use std::process::{Child, Command, Stdio};

/// A network namespace. It has no name, and so ends with this process, however that ends.
#[derive(Debug)]
pub struct Host {
    /// Keeps the namespace alive until its input closes.
    keeper: Child,
    /// Its address on the link, which is its interface `wire`.
    pub ip: &'static str,
}

impl Host {
    /// Two hosts, on a link with an MTU of 1,500. This needs util-linux, iproute2 and nftables, and
    /// either root or user namespaces.
    pub fn pair() -> io::Result<[Self; 2]> {
        let first = Self::first("10.0.0.1")?;
        let second = Self::new(first.command("unshare"), "10.0.0.2")?;
        first.run(&format!(
            "ip link add wire type veth peer name wire netns {}",
            second.keeper.id()
        ))?;
        for host in [&first, &second] {
            host.run(&format!("ip address add {}/24 dev wire", host.ip))?;
            host.run("ip link set wire up")?;
            host.run("ip link set lo up")?;
            host.run("nft add table inet link")?;
            host.run("nft add chain inet link in { type filter hook input priority 0 ; }")?;
        }
        Ok([first, second])
    }

    /// A host that has only loopback, so that nothing else reaches what listens there.
    pub fn isolated() -> io::Result<Self> {
        let host = Self::first("127.0.0.1")?;
        host.run("ip link set lo up")?;
        Ok(host)
    }

    fn first(ip: &'static str) -> io::Result<Self> {
        let mut unshare = Command::new("unshare");
        if !is_root() {
            unshare.arg("--map-root-user");
        }
        Self::new(unshare, ip)
    }

    fn new(mut unshare: Command, ip: &'static str) -> io::Result<Self> {
        unshare.args(["--net", "sh", "-c", "echo; exec cat"]);
        let keeper = unshare.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut host = Self { keeper, ip };
        match host.keeper.stdout.as_mut().map(|ready| ready.read_exact(&mut [0])) {
            Some(Ok(())) => Ok(host),
            _ => Err(io::Error::other("unshare could not make a network namespace")),
        }
    }

    /// The process by which `ip` names its namespace.
    pub fn id(&self) -> u32 {
        self.keeper.id()
    }

    /// A command that runs `program` on this host.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new("nsenter");
        command.args(["--target", &self.keeper.id().to_string(), "--net"]);
        if !is_root() {
            command.args(["--user", "--preserve-credentials"]);
        }
        command.arg(program);
        command
    }

    /// Runs a tool, given as words without quoting, and returns its output.
    pub fn run(&self, line: &str) -> io::Result<String> {
        let path = format!("PATH={}:/usr/sbin:/sbin", std::env::var("PATH").unwrap_or_default());
        let output = self.command("env").arg(path).args(line.split(' ')).output()?;
        if !output.status.success() {
            let cause = String::from_utf8_lossy(&output.stderr);
            return Err(io::Error::other(format!("\"{line}\" failed: {}", cause.trim())));
        }
        Ok(String::from_utf8_lossy(&output.stdout).into_owned())
    }

    /// Sets whether a run of packets that this host sends crosses the link as one, and is lost as
    /// one. It does at first.
    pub fn set_offload(&self, offload: bool) -> io::Result<()> {
        let segments = if offload { 65_535 } else { 1 };
        self.run(&format!("ip link set wire gso_max_segs {segments}")).map(drop)
    }

    /// Drops this share of the TCP and UDP packets that arrive here, at random.
    pub fn set_loss(&self, percent: u32) -> io::Result<()> {
        self.run("nft flush chain inet link in")?;
        // nftables refuses a comparison that always holds.
        let dice =
            if percent < 100 { format!(" numgen random mod 100 < {percent}") } else { "".into() };
        let chosen = format!("meta l4proto {{ tcp, udp }}{dice}");
        self.run(&format!("nft add rule inet link in {chosen} counter drop")).map(drop)
    }

    /// How many packets were dropped since [`set_loss`](Self::set_loss).
    pub fn lost(&self) -> io::Result<u64> {
        let rules = self.run("nft list chain inet link in")?;
        let count = rules.split_whitespace().skip_while(|word| *word != "packets").nth(1);
        count.and_then(|count| count.parse().ok()).ok_or_else(|| io::Error::other(rules.clone()))
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        // Waiting closes its input first.
        let _ = self.keeper.wait();
    }
}

fn is_root() -> bool {
    std::fs::metadata("/proc/self").is_ok_and(|process| process.uid() == 0)
}
