//! Which of an engine's cores a packet is for, when they share a port.
//!
//! A peer repeats two numbers of ours without looking at them: the cookie, and then our slot. Both
//! carry a core's number, its *lane*, so peers of any release lead their packets to the right core.

use super::packet::{Body, CONNECT, End, Packet};

pub(super) const SLOT_BITS: u32 = 20;
const COOKIE_LANE: u64 = (1 << (32 - SLOT_BITS)) - 1;

#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub index: usize,
    pub count: usize,
}

impl Lane {
    pub const ONLY: Self = Self { index: 0, count: 1 };

    /// What the wire calls a slot of this core's.
    pub fn label(self, slot: usize) -> u32 {
        (self.index << SLOT_BITS | slot) as u32
    }

    /// The lane of a packet, which came to us unless it is one of ours that was `refused`. The first
    /// answers for those that do not exist.
    pub fn of(self, packet: &Packet<'_>, refused: bool) -> usize {
        let lane = match packet.body {
            _ if refused => packet.from.slot >> SLOT_BITS,
            Body::Connect { cookie, .. } => (cookie & COOKIE_LANE) as u32,
            _ => packet.to.slot >> SLOT_BITS,
        };
        Some(lane as usize).filter(|lane| *lane < self.count).unwrap_or(0)
    }
}

/// The slot of one of our ends.
#[inline]
pub(super) fn slot(end: End) -> usize {
    end.slot as usize % (1 << SLOT_BITS)
}

/// A cookie for `lane`, made of a hash.
pub(super) fn cookie(hash: u64, lane: usize) -> u64 {
    hash & !COOKIE_LANE | lane as u64
}

/// [`Lane::of`] in classic BPF, for the kernel to pick among `count` sockets.
pub(crate) fn program(count: usize) -> [libc::sock_filter; 18] {
    use libc::{BPF_ABS, BPF_ALU, BPF_B, BPF_JMP, BPF_LD, BPF_MISC, BPF_RET};
    let jump = |code: u32, k, jt, jf| libc::sock_filter { code: code as u16, jt, jf, k };
    let step = |code, k| jump(code, k, 0, 0);
    let byte = |at| step(BPF_LD | BPF_B | BPF_ABS, at);
    let compute = |operation, k| step(BPF_ALU | operation, k);
    let keep = step(BPF_MISC | libc::BPF_TAX, 0);
    [
        byte(3),
        jump(BPF_JMP | libc::BPF_JEQ, CONNECT.into(), 0, 7),
        // The lowest twelve bits of the cookie.
        byte(28),
        keep,
        byte(29),
        compute(libc::BPF_AND, 0xf),
        compute(libc::BPF_LSH, 8),
        compute(libc::BPF_OR | libc::BPF_X, 0),
        step(BPF_JMP | libc::BPF_JA, 6),
        // The highest twelve of the receiver's slot.
        byte(6),
        compute(libc::BPF_RSH, 4),
        keep,
        byte(7),
        compute(libc::BPF_LSH, 4),
        compute(libc::BPF_OR | libc::BPF_X, 0),
        jump(BPF_JMP | libc::BPF_JGE, count as u32, 1, 0),
        step(BPF_RET | libc::BPF_A, 0),
        step(BPF_RET, 0),
    ]
}
