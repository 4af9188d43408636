//! Tests on Soft-RoCE. `rxe1` and `rxe2` are those of `scripts/two-rdma-devices.sh`.

use rustix::process::{Resource, Rlimit, setrlimit};

use super::*;

const RC: &str = "verbs+rc://";
/// The addresses of a port with an RDMA MTU of 1024, and of one with 4096.
const NARROW: &str = "198.51.100.1";
const WIDE: &str = "198.51.100.2";

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn frames_arrive_whole_and_in_order_before_the_close() {
    for at in [RC, "verbs+ud://"] {
        stream_and_close(&mut connected(at).0);
    }
    stream_without_a_shared_queue(RC);
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn stalled_peers_leave_buffers_for_the_others() {
    stalled_peers_starve_no_one(RC);
}

/// Lends memory of sevens for `access`, proves that the grant works, has `spoil` change something,
/// and expects a transfer in `direction` to fail, to end that connection alone, and to move nothing.
fn refused(
    access: Access,
    direction: Direction,
    spoil: fn(&mut dyn Rma, Registration, &mut Grant),
) {
    let (mut theirs, mut ours) = (vec![7; 64 << 10], vec![7; 64 << 10]);
    let ([bystander, server], address) = connected(RC);
    let mut sides = [Side::client(&address), server, bystander];
    run(&mut sides, |sides| all_up(sides) && sides[1].log.ups.len() == 2);
    let direct = sides[0].direct().unwrap();
    assert_eq!((direct.fence, direct.put), (Fence::Revoke, true));
    let (registration, mut grant) = sides[1].lend(&mut theirs, access);
    let allowed = if access == Access::RemoteRead { Direction::Pull } else { Direction::Push };
    transfer(&mut sides, allowed, &mut ours, grant).unwrap();
    spoil(sides[1].provider.rma().unwrap(), registration, &mut grant);
    ours.fill(1);
    let error = transfer(&mut sides, direction, &mut ours, grant).unwrap_err();
    assert_eq!((error.kind(), error.vendor_code()), (ErrorKind::Fabric, Some(10)), "{error}");
    assert!(error.to_string().contains("of 65536 bytes failed: remote access error"), "{error}");
    assert!(theirs.iter().all(|&byte| byte == 7) && ours.iter().all(|&byte| byte == 1));
    for side in 0..2 {
        run(&mut sides, |sides| !sides[side].log.downs.is_empty());
        sides[side].provider.close(sides[side].conn());
    }
    sides[0].provider.connect(&address, Time::now()).unwrap();
    sides[2].send(b"still here").unwrap();
    run(&mut sides, |sides| {
        [sides[0].log.ups.len(), sides[1].log.ups.len(), sides[1].log.frames.len()] == [2, 3, 1]
    });
    assert_eq!(sides.each_ref().map(|side| side.log.downs.len()), [1, 1, 0]);
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn read_or_write_after_deregistering_fails() {
    // SAFETY: its one transfer has ended, and a fabric's grants need no recall.
    let deregister = |rma: &mut dyn Rma, lent, _: &mut Grant| unsafe { rma.deregister(lent) };
    // Not even the user can turn the cache on.
    if alone(&[("FI_MR_CACHE_MAX_COUNT", "1024")]) {
        refused(Access::RemoteRead, Direction::Pull, deregister);
        refused(Access::RemoteWrite, Direction::Push, deregister);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn memory_allows_only_the_access_that_it_was_lent_for() {
    refused(Access::RemoteRead, Direction::Push, |_, _, _| {});
    refused(Access::RemoteWrite, Direction::Pull, |_, _, _| {});
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn bad_key_or_range_ends_the_connection_once_on_both_sides() {
    refused(Access::RemoteRead, Direction::Pull, |_, _, grant| grant.key ^= 0x10_0000);
    refused(Access::RemoteWrite, Direction::Push, |_, _, grant| grant.address += 1);
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn cache_that_others_turned_on_rules_out_one_sided_access() {
    if alone(&[]) {
        // SAFETY: this is the function's signature, and it frees nothing that it is given.
        unsafe {
            let library = libc::dlopen(c"libfabric.so.1".as_ptr(), libc::RTLD_NOW);
            let list: unsafe extern "C" fn(&mut usize, &mut i32) -> i32 =
                std::mem::transmute(libc::dlsym(library, c"fi_getparams".as_ptr()));
            assert_eq!(list(&mut 0, &mut 0), 0);
        }
        assert_eq!(Side::server(RC).0.direct(), None);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn connection_from_the_wider_mtu_is_refused_with_both_values() {
    let (server, address) = Side::server(&format!("{RC}{NARROW}"));
    let mut sides = [Side::client(&address), server];
    run(&mut sides, |sides| !sides[0].log.downs.is_empty());
    let error = &sides[0].log.downs[0].1;
    assert!(error.to_string().contains("MTU is 4096 but the server's is 1024"), "{error}");
    assert!(error.kind() == ErrorKind::Fabric && sides[0].log.ups.is_empty());
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn other_mismatched_mtus_work_at_the_smaller() {
    for at in [format!("{RC}{WIDE}"), format!("verbs+ud://{WIDE}"), format!("verbs+ud://{NARROW}")]
    {
        stream_and_close(&mut connected(&at).0);
        let (mut sides, _) = connected(&at);
        sides.reverse();
        stream_and_close(&mut sides);
    }
}

#[test]
#[ignore = "needs Soft-RoCE: scripts/test-fabrics runs it"]
fn two_providers_fit_the_usual_lock_limit_and_a_low_one_is_named() {
    if alone(&[]) {
        let limit =
            |bytes| setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: None });
        // Root may lock any amount, so the devices are opened to an ordinary user.
        for node in std::fs::read_dir("/dev/infiniband").unwrap() {
            let anyone = std::os::unix::fs::PermissionsExt::from_mode(0o666);
            std::fs::set_permissions(node.unwrap().path(), anyone).unwrap();
        }
        limit(256 << 10).unwrap();
        // SAFETY: it takes any number.
        assert_eq!(unsafe { libc::seteuid(65534) }, 0);
        for at in [RC, "verbs+ud://"] {
            limit(256 << 10).unwrap();
            let error = Side::open(&endpoint(at), Role::Listen).err().unwrap();
            assert_eq!(error.kind(), ErrorKind::Exhausted, "{error}");
            assert!(
                error.to_string().contains("only 256 KiB of memory; raise that with \"ulimit -l\"")
            );
            limit(8 << 20).unwrap();
            stream_and_close(&mut connected(at).0);
        }
    }
}
