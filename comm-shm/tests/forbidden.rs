//! The conformance suite where the system forbids reading another process's memory.
#![cfg(test)]
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

use comm_core::{Communicator, Group, Limits, conformance::on_each_rank};
use comm_shm::{SharedMemoryComm, SharedMemoryGroup};
use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W, sock_filter, sock_fprog};

/// Has `process_vm_readv` fail as it does under Yama, on this thread and those that it starts.
fn forbid_single_copy() {
    let step = |code: u32, k, jf| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut steps = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, libc::SYS_process_vm_readv as u32, 1),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32, 0),
        step(BPF_RET | BPF_K, libc::SECCOMP_RET_ALLOW, 0),
    ];
    let filter = sock_fprog { len: steps.len() as u16, filter: steps.as_mut_ptr() };
    rustix::thread::set_no_new_privs(true).unwrap();
    let mode = libc::c_ulong::from(libc::SECCOMP_MODE_FILTER);
    // SAFETY: the kernel copies the filter, which is alive.
    assert_eq!(unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &raw const filter) }, 0);
}

fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
    forbid_single_copy();
    let sides = SharedMemoryGroup::with_limits(ranks, limits).unwrap().into_comms();
    on_each_rank(sides, |side| SharedMemoryComm::over(&side).unwrap().group().clone())
}

comm_core::conformance_suite!(groups);
