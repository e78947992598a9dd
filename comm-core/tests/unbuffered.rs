//! The collectives on a transport that buffers nothing, and that transport's own strictness.

use std::time::Duration;

use comm_core::{
    Batch, CommError, Communicator, Group, Limits, Message,
    conformance::{DeviceMemory, device::Devices, on_each_rank, unbuffered_groups},
};

comm_core::conformance_suite!(collectives: unbuffered_groups::<Vec<u8>>);

#[test]
fn an_exchange_in_two_batches_deadlocks_as_it_would_on_nccl() {
    let mut limits = Limits::default();
    limits.deadline = Duration::from_millis(100);
    let results = on_each_rank(unbuffered_groups::<Vec<u8>>(2, limits), |comm| {
        let peer = 1 - comm.rank();
        let _send = comm.post(Batch::new().send(peer, Message::from_vec(vec![1u8])));
        comm.post(Batch::new().recv(peer, 0)).wait()
    });
    assert!(results.iter().all(|result| matches!(result, Err(CommError::Timeout { .. }))));
}

struct Hidden;

impl Devices for Hidden {
    type Memory = DeviceMemory<Vec<u8>>;

    fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
        unbuffered_groups::<Vec<u8>>(ranks, limits)
    }

    fn upload(_: usize, bytes: Vec<u8>) -> Self::Memory {
        DeviceMemory(bytes)
    }

    fn download(memory: Self::Memory) -> Vec<u8> {
        memory.0
    }
}

comm_core::conformance_suite!(device: Hidden);

#[test]
fn it_claims_only_the_device_memory_that_it_can_move() {
    let group = unbuffered_groups::<Vec<u8>>(1, Limits::default()).remove(0);
    assert!(group.carries(&vec![0u8]) && group.carries(&DeviceMemory(vec![0u8])));
    assert!(!group.carries(&DeviceMemory(vec![0u32])));
}
