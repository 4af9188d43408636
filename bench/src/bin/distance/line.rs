//! A link with a delay, for kernels that have no `netem`: two TUN devices, and a queue each way.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::sync::mpsc;
use std::thread;
use std::time::{Duration, Instant};

use petasos_bench::Result;
use petasos_bench::service::until_input_closes;
use petasos_namespaces::Host;

const NEAR: &str = "10.0.0.1";
pub const FAR: &str = "10.0.0.2";
const DEVICES: [&str; 2] = ["near", "far"];
/// Long packets leave the processors to the contenders.
const MTU: usize = 65_000;

fn open(name: &str) -> io::Result<File> {
    let device = File::options().read(true).write(true).open("/dev/net/tun")?;
    // SAFETY: zeros are a valid request, and this command takes one.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
        request.ifr_ifru.ifru_flags = (libc::IFF_TUN | libc::IFF_NO_PI) as _;
        libc::ioctl(device.as_raw_fd(), libc::TUNSETIFF, &mut request)
    };
    if result == 0 { Ok(device) } else { Err(io::Error::last_os_error()) }
}

fn forward(mut from: File, mut to: File, delay: Duration) {
    let (queue, due) = mpsc::channel::<(Instant, Vec<u8>)>();
    thread::spawn(move || {
        let mut packet = vec![0; MTU];
        while let Ok(len) = from.read(&mut packet) {
            let _ = queue.send((Instant::now() + delay, packet[..len].to_vec()));
        }
    });
    thread::spawn(move || {
        for (time, packet) in due {
            thread::sleep(time.saturating_duration_since(Instant::now()));
            // A device that is not up yet drops it.
            let _ = to.write(&packet);
        }
    });
}

/// Makes both ends in this namespace, prints a line, and forwards until its input closes.
pub fn run(delay_ms: u64) -> Result<()> {
    let ([near_end, far_end], delay) = (DEVICES.map(open), Duration::from_millis(delay_ms));
    let (near_end, far_end) = (near_end?, far_end?);
    forward(near_end.try_clone()?, far_end.try_clone()?, delay);
    forward(far_end, near_end, delay);
    println!();
    Ok(until_input_closes())
}

pub fn bring_up(near: &Host, far: &Host) -> Result<()> {
    near.run(&format!("ip link set {} netns {}", DEVICES[1], far.id()))?;
    for ((host, ip), device) in [(near, NEAR), (far, FAR)].into_iter().zip(DEVICES) {
        host.run(&format!("ip address add {ip}/24 dev {device}"))?;
        host.run(&format!("ip link set {device} mtu {MTU} txqueuelen 10000 up"))?;
    }
    Ok(())
}
