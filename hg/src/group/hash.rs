//! The rank of a key. Stored data depends on it, so it never changes.

use crate::rpc::fnv1a;

/// Lamping and Veach's jump consistent hash of the key's 64-bit FNV-1a hash.
pub(super) fn rank(key: &[u8], size: u32) -> u32 {
    let (mut state, mut rank, mut next) = (fnv1a(key), 0, 0);
    while next < u64::from(size) {
        rank = next;
        state = state.wrapping_mul(2_862_933_555_777_941_757).wrapping_add(1);
        next = ((rank + 1) as f64 * ((1_u64 << 31) as f64 / ((state >> 33) + 1) as f64)) as u64;
    }
    rank as u32
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranks_are_the_same_in_every_release() {
        let golden: [(&[u8], _); 5] = [
            (b"", [0, 1, 13, 266, 401597]),
            (b"a", [0, 2, 12, 163, 365207]),
            (b"colour", [0, 2, 12, 908, 844355]),
            (b"step-17/rank-3", [0, 1, 11, 448, 214126]),
            (b"\0\xff", [0, 1, 15, 421, 604201]),
        ];
        for (key, ranks) in golden {
            assert_eq!([1, 3, 16, 1024, 1 << 20].map(|size| rank(key, size)), ranks);
        }
    }

    #[test]
    fn keys_spread_evenly_and_move_only_to_a_new_member() {
        let mut counts = [0; 11];
        for key in (0..11_000).map(|number| format!("step-{number}")) {
            let (before, after) = (rank(key.as_bytes(), 10), rank(key.as_bytes(), 11));
            assert!(after == before || after == 10);
            counts[after as usize] += 1;
        }
        assert!(counts.iter().all(|count| (880..1120).contains(count)), "{counts:?}");
    }
}
