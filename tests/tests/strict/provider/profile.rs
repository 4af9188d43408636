//! How each provider differs, from the manual and source of libfabric 2.
//!
//! Send queues are far shorter than the real ones, so that they fill.

use std::ffi::{CStr, c_int};

use super::abi::*;

pub const VERSION: u32 = interface(2, 6);

pub const fn interface(major: u32, minor: u32) -> u32 {
    major << 16 | minor
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fabric {
    Verbs,
    Cxi,
    Efa,
    Opx,
}

pub struct Profile {
    pub fabric: Fabric,
    pub name: &'static CStr,
    pub domains: &'static [&'static CStr],
    pub endpoint: c_int,
    pub protocol: u32,
    pub address_format: u32,
    pub name_len: usize,
    pub capabilities: u64,
    /// The mode bits and the registration modes that a program must accept.
    pub mode: u64,
    pub mr_mode: c_int,
    /// A registration mode that it turns on if the program accepts it.
    pub optional_mr_mode: c_int,
    pub key_size: usize,
    pub inject: usize,
    pub max_message: usize,
    pub sends: usize,
    pub receives: usize,
    pub has_descriptor: bool,
    /// The first interface version with which the device serves reads. Before it, and where there
    /// is none, the owner does so when it is polled.
    pub device_rdma: Option<u32>,
}

const BASIC: c_int = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY;

pub const PROFILES: [Profile; 4] = [
    Profile {
        fabric: Fabric::Verbs,
        name: c"verbs",
        domains: &[c"mlx5_0"],
        endpoint: FI_EP_MSG,
        protocol: FI_PROTO_RDMA_CM_IB_RC,
        address_format: FI_SOCKADDR_IN,
        name_len: 16,
        capabilities: FI_MSG | FI_RMA,
        mode: FI_RX_CQ_DATA,
        mr_mode: BASIC | FI_MR_LOCAL,
        optional_mr_mode: 0,
        key_size: 4,
        inject: 256,
        max_message: 1 << 30,
        sends: 24,
        receives: 384,
        has_descriptor: true,
        device_rdma: Some(0),
    },
    Profile {
        fabric: Fabric::Cxi,
        name: c"cxi",
        domains: &[c"cxi0", c"cxi1"],
        endpoint: FI_EP_RDM,
        protocol: 24,
        address_format: 15,
        name_len: 8,
        capabilities: FI_MSG | FI_TAGGED | FI_RMA,
        mode: 0,
        mr_mode: FI_MR_ENDPOINT | FI_MR_ALLOCATED,
        optional_mr_mode: FI_MR_PROV_KEY,
        key_size: 8,
        inject: 192,
        max_message: u32::MAX as usize,
        sends: 12,
        receives: 32,
        has_descriptor: true,
        device_rdma: Some(0),
    },
    Profile {
        fabric: Fabric::Efa,
        name: c"efa",
        domains: &[c"rdmap0s6-rdm"],
        endpoint: FI_EP_RDM,
        protocol: 20,
        address_format: 12,
        name_len: 32,
        capabilities: FI_MSG | FI_TAGGED | FI_RMA,
        mode: 0,
        mr_mode: BASIC,
        optional_mr_mode: FI_MR_LOCAL,
        key_size: 4,
        inject: 4096,
        max_message: usize::MAX,
        sends: 12,
        receives: 32,
        // It has none while it uses shared memory within a host, as it does by default.
        has_descriptor: false,
        device_rdma: Some(interface(1, 18)),
    },
    Profile {
        fabric: Fabric::Opx,
        name: c"opx",
        domains: &[c"hfi1_0"],
        endpoint: FI_EP_RDM,
        protocol: 23,
        address_format: 14,
        name_len: 8,
        capabilities: FI_MSG | FI_TAGGED | FI_RMA,
        mode: FI_CONTEXT2,
        mr_mode: 0,
        optional_mr_mode: 0,
        key_size: 8,
        inject: 16,
        max_message: 1 << 31,
        sends: 12,
        receives: 32,
        has_descriptor: false,
        device_rdma: None,
    },
];

pub fn named(name: &CStr) -> Option<&'static Profile> {
    PROFILES.iter().find(|profile| profile.name == name)
}

/// The one service that the job may use on a cxi card.
pub fn service_of(card: &CStr) -> u32 {
    if card == c"cxi0" { 10 } else { 11 }
}
