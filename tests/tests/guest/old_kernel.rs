//! A kernel before Linux 5.1, which cannot seal a file against future writes.

use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_JSET, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter};
use petasos::Engine;

use crate::{LEN, alone, holdings, move_pool_memory};

/// Has that seal fail as it does there, in this thread and those that it starts.
fn refuse_the_seal() {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let load = |offset| step(BPF_LD | BPF_W | BPF_ABS, offset, 0);
    let argument =
        |index: u32| load(16 + 8 * index + if cfg!(target_endian = "big") { 4 } else { 0 });
    let mut steps = [
        load(0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_fcntl as u32, 5),
        argument(1),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::F_ADD_SEALS as u32, 3),
        argument(2),
        step(BPF_JMP | BPF_JSET | BPF_K, libc::F_SEAL_FUTURE_WRITE as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EINVAL as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let program = libc::sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    // SAFETY: the kernel copies the program, which lives until then.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program) };
    assert_eq!(result, 0);
}

#[test]
fn pools_work_without_the_seal_and_no_peer_gets_their_memory() {
    alone(|| {
        refuse_the_seal();
        for at in ["shm://", "gni+shm://"] {
            let owner = Engine::builder().listen(at).build().unwrap();
            let pool = owner.pool(2, LEN).unwrap();
            move_pool_memory(&owner, &pool);
            assert!(!holdings().contains("memfd:petasos-pool"));
        }
    });
}
