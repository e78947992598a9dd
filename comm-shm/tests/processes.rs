//! The conformance suite over shared memory. The ranks are threads here, which is also what their
//! side channel is; the program's tests run them as processes.
#![cfg(test)]
#![cfg(target_os = "linux")]

use std::{fs, os::unix::fs::MetadataExt};

use comm_core::{Collectives, Communicator, Group, Limits, Slices, conformance::on_each_rank};
use comm_shm::{SharedMemoryComm, SharedMemoryGroup};

fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
    let sides = SharedMemoryGroup::with_limits(ranks, limits).unwrap().into_comms();
    on_each_rank(sides, |side| SharedMemoryComm::over(&side).unwrap().group().clone())
}

comm_core::conformance_suite!(groups);
comm_core::conformance_suite!(progress: groups);

#[test]
fn the_memory_has_no_name_and_is_for_this_user_alone() {
    let ranks = groups(2, Limits::default());
    assert_eq!(ranks[0].backend(), "shm");
    let files = fs::read_dir("/proc/self/fd").unwrap().flatten().map(|entry| entry.path());
    let is_ours =
        |path: &_| fs::read_link(path).is_ok_and(|to| to.starts_with("/memfd:comm-shm (deleted)"));
    let facts: Vec<_> = files.filter(is_ours).filter_map(|path| fs::metadata(path).ok()).collect();
    let facts = facts.iter().filter(|facts| facts.is_file() && facts.len() > 0);
    assert!(
        facts
            .inspect(|facts| assert_eq!((facts.nlink(), facts.mode() & 0o777), (0, 0o600)))
            .count()
            >= 2
    );
}

#[test]
fn a_subgroup_can_be_the_side_channel() {
    let received = on_each_rank(SharedMemoryGroup::new(5).unwrap().into_comms(), |job| {
        let side = job.split(job.rank() as u64 % 2, -(job.rank() as i64)).unwrap();
        let comm = SharedMemoryComm::over(&side).unwrap();
        let (rank, ranks, mut from) = (comm.rank(), comm.world_size(), [0]);
        let (next, previous) = ((rank + 1) % ranks, (rank + ranks - 1) % ranks);
        comm.send_recv_slices(next, &[job.rank() as u8], previous, &mut from).unwrap();
        (from[0], comm.group().backend())
    });
    assert_eq!(received, [2, 3, 4, 1, 0].map(|from| (from, "shm")));
}
