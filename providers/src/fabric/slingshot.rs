//! What Slingshot's provider needs: the choice of a card, its key, and regions that really close.

use std::ffi::c_int;
use std::path::Path;
use std::{env, fs};

use petasos_na::{Error, ErrorKind, Result};

use super::ofi::{Domain, Info};
use super::{FabricConfig, names};

pub(super) const PROVIDER: &str = "cxi";

/// Where the provider's own commands begin.
const COMMANDS: c_int = -(0xccc << 16);
const SET_MR_MATCH_EVENTS: c_int = COMMANDS + 3;
const SET_OPTIMIZED_MRS: c_int = COMMANDS + 5;
const SET_PROV_KEY_CACHE: c_int = COMMANDS + 7;

/// Sets up a domain that has nothing open yet, so that closing a region shuts peers out. Returns
/// whether that worked, which on any other provider it does not.
pub(super) fn make_revocable(domain: &Domain, info: &Info) -> bool {
    // A cached key outlives its region, an optimized region's key is soon given to another, and
    // with match events closing waits for the accesses that have begun.
    let switches =
        [(SET_PROV_KEY_CACHE, false), (SET_OPTIMIZED_MRS, false), (SET_MR_MATCH_EVENTS, true)];
    info.provider_name() == PROVIDER
        && switches
            .into_iter()
            // SAFETY: to this provider each of them takes a `bool`.
            .try_for_each(|(command, on)| unsafe { domain.switch(command, on) })
            .inspect_err(|errno| {
                petasos_na::log!(warn, %errno, "this cxi cannot revoke, so pushes go in messages");
            })
            .is_ok()
}

/// `config`, with one of the `offered` domains, and with the key that its `vni_index` stands for.
pub(super) fn complete(config: &FabricConfig, mut offered: Vec<String>) -> Result<FabricConfig> {
    let job = Job::from_environment();
    if offered.iter().any(|card| job.devices.contains(card)) {
        offered.retain(|card| job.devices.contains(card));
    }
    let (cpu, turn) = (rustix::thread::sched_getcpu(), std::process::id() as usize);
    let domain = nearest(Path::new("/sys"), offered, cpu, turn);
    let auth_key = match (&config.auth_key, config.vni_index, &domain) {
        (None, Some(index), Some(card)) => Some(job.key(card, index)?),
        (given, ..) => given.clone(),
    };
    Ok(FabricConfig { domain, auth_key, ..config.clone() })
}

/// One of the cards on the NUMA node of `cpu`, or else of all. Processes spread by their `turn`.
fn nearest(sys: &Path, mut cards: Vec<String>, cpu: usize, turn: usize) -> Option<String> {
    let is_near = |card: &String| {
        fs::read_to_string(sys.join(format!("class/cxi/{card}/device/numa_node"))).is_ok_and(
            |node| sys.join(format!("devices/system/cpu/cpu{cpu}/node{}", node.trim())).exists(),
        )
    };
    cards.sort();
    cards.dedup();
    if cards.iter().any(is_near) {
        cards.retain(is_near);
    }
    Some(cards.swap_remove(turn.checked_rem(cards.len())?))
}

/// What the launcher has allowed: a service on each device, and the networks that they may use.
struct Job {
    devices: Vec<String>,
    services: Vec<String>,
    networks: Vec<String>,
}

impl Job {
    fn from_environment() -> Self {
        let [devices, services, networks] = ["DEVICES", "SVC_IDS", "VNIS"].map(|name| {
            let list = env::var(format!("SLINGSHOT_{name}")).unwrap_or_default();
            list.split(',').map(|item| item.trim().to_owned()).collect()
        });
        Self { devices, services, networks }
    }

    /// A `cxi_auth_key`, in hexadecimal.
    fn key(&self, card: &str, index: usize) -> Result<String> {
        let lacking = |what: String| {
            let cure = "The job's launcher sets that; under Slurm, try \"srun --network=job_vni\"";
            Error::new(ErrorKind::InvalidInput, format!("vni_index is {index}, but {what}. {cure}"))
        };
        let network = self.networks.get(index).and_then(|vni| vni.parse::<u16>().ok());
        let network = network.ok_or_else(|| lacking("SLINGSHOT_VNIS has no such entry".into()))?;
        let service = self.devices.iter().zip(&self.services).find(|(device, _)| *device == card);
        let service = service.and_then(|(_, id)| id.parse::<u32>().ok());
        let service =
            service.ok_or_else(|| lacking(format!("SLINGSHOT_SVC_IDS has nothing for {card}")))?;
        Ok(names::to_hex(&[&service.to_ne_bytes()[..], &network.to_ne_bytes(), &[0; 2]].concat()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn processes_share_the_cards_of_their_own_node_or_else_all() {
        let sys = tempfile::tempdir().unwrap();
        fs::create_dir_all(sys.path().join("devices/system/cpu/cpu7/node1")).unwrap();
        let cards = ["cxi0", "cxi1", "cxi2", "cxi2"].map(String::from);
        for (card, node) in cards.iter().zip(["0\n", "1\n", "1\n"]) {
            let device = sys.path().join(format!("class/cxi/{card}/device"));
            fs::create_dir_all(&device).unwrap();
            fs::write(device.join("numa_node"), node).unwrap();
        }
        let picks = |cpu| [0, 1, 2].map(|turn| nearest(sys.path(), cards.to_vec(), cpu, turn));
        assert_eq!(picks(7).map(Option::unwrap), ["cxi1", "cxi2", "cxi1"]);
        assert_eq!(picks(8).map(Option::unwrap), ["cxi0", "cxi1", "cxi2"]);
    }
}
