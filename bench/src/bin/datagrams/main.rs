//! Measures `udp://` between two network namespaces: under loss, with many senders, and with many
//! idle peers. It exits with status 1 if a target is missed.

mod roles;

use std::process::ExitCode;
use std::time::Duration;

use petasos_bench::process::{Server, numbers};
use petasos_bench::{Result, service};
use petasos_namespaces::Host;

const SENDERS: u32 = 32;
const IDLE_PEERS: u32 = 10_000;

fn main() -> Result<ExitCode> {
    let args: Vec<String> = std::env::args().skip(1).collect();
    match args.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => {
            let hosts = Host::pair()?;
            let met = [loss(&hosts)?, fairness(&hosts)?, idleness(&hosts[1])?];
            return Ok(if met == [true; 3] { ExitCode::SUCCESS } else { ExitCode::FAILURE });
        }
        ["serve", addr] => service::serve(addr, 128, roles::TRANSFER_BYTES)?,
        ["send", addr, senders, seconds] => {
            roles::send(addr, senders.parse()?, Duration::from_secs(seconds.parse()?))?;
        }
        ["idle", port, pid] => roles::idle(port, pid.parse()?, IDLE_PEERS)?,
        _ => return Err("this benchmark takes no arguments".into()),
    }
    Ok(ExitCode::SUCCESS)
}

fn loss(hosts: &[Host; 2]) -> Result<bool> {
    println!("Pulls of 1 MiB, in MiB/s. Target: udp keeps 25% at 1% loss each way.");
    let mut met = true;
    for (offload, what) in [(false, "single packets"), (true, "offloaded runs")] {
        for scheme in ["udp", "tcp"] {
            let measure = |percent| -> Result<f64> {
                for host in hosts {
                    host.set_offload(offload)?;
                    host.set_loss(percent)?;
                }
                Ok(pull(hosts, scheme, 1, 2)?[0])
            };
            let (lossy, clean) = (measure(1)?, measure(0)?);
            let kept = 100.0 * lossy / clean;
            println!("  {scheme}, {what}: {clean:5.0} without loss, {lossy:5.0} with ({kept:.0}%)");
            met &= scheme == "tcp" || kept >= 25.0;
        }
    }
    Ok(verdict(met))
}

fn fairness(hosts: &[Host; 2]) -> Result<bool> {
    println!("{SENDERS} senders into one receiver. Target: each gets 50% of a fair share.");
    let measure = |what| -> Result<bool> {
        let rates = pull(hosts, "udp", SENDERS, 5)?;
        let total: f64 = rates.iter().sum();
        let share = |rate: f64| 100.0 * rate * f64::from(SENDERS) / total;
        let least = share(rates.iter().copied().fold(total, f64::min));
        let most = share(rates.iter().copied().fold(0.0, f64::max));
        println!("  {what}: {total:.0} MiB/s in all, shares from {least:.0}% to {most:.0}%");
        Ok(least >= 50.0)
    };
    let free = measure("as fast as the host goes")?;
    // Here congestion control decides the shares, and not the scheduler.
    hosts[0].set_offload(false)?;
    hosts[1].run("nft add rule inet link in iif wire limit rate over 150 mbytes/second drop")?;
    Ok(verdict(measure("policed to 150 MiB/s")? && free))
}

fn idleness(host: &Host) -> Result<bool> {
    println!("{IDLE_PEERS} idle peers. Target: each costs the server under 4,096 bytes.");
    let server = serve(host, "udp://0.0.0.0:0")?;
    let port = server.addr.rsplit(':').next().unwrap_or_default();
    let figures = figures(host, ["idle", port, &server.pid().to_string()])?;
    let [bytes, alone, crowded] = figures[..] else { return Err("three figures were due".into()) };
    println!(
        "  {bytes:.0} bytes each; a call takes {alone:.1} µs alone, {crowded:.1} µs beside them"
    );
    Ok(verdict(bytes < 4096.0))
}

fn verdict(met: bool) -> bool {
    println!("  {}", if met { "met" } else { "MISSED" });
    met
}

/// The MiB/s of each sender.
fn pull([near, far]: &[Host; 2], scheme: &str, senders: u32, seconds: u32) -> Result<Vec<f64>> {
    let server = serve(far, &format!("{scheme}://{}:0", far.ip))?;
    figures(near, ["send", &server.addr, &senders.to_string(), &seconds.to_string()])
}

fn serve(host: &Host, at: &str) -> Result<Server> {
    Server::start(host.command(std::env::current_exe()?).args(["serve", at]))
}

fn figures<const N: usize>(host: &Host, role: [&str; N]) -> Result<Vec<f64>> {
    numbers(host.command(std::env::current_exe()?).args(role))
}
