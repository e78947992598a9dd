//! The collectives on a transport that buffers nothing, and that transport's own strictness.

use std::time::Duration;

use comm_core::{
    Batch, CommError, Communicator, Limits, Message,
    conformance::{on_each_rank, unbuffered_groups},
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

impl comm_core::conformance::device::Devices for Hidden {
    type Memory = comm_core::conformance::DeviceMemory<Vec<u8>>;

    fn groups(ranks: usize, limits: comm_core::Limits) -> Vec<comm_core::Group> {
        unbuffered_groups::<Vec<u8>>(ranks, limits)
    }

    fn upload(_: usize, bytes: Vec<u8>) -> Self::Memory {
        comm_core::conformance::DeviceMemory(bytes)
    }

    fn download(memory: Self::Memory) -> Vec<u8> {
        memory.0
    }
}

comm_core::conformance_suite!(device: Hidden);
