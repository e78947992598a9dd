//! The conformance suite, on host and on device memory.
#![cfg(test)]
#![cfg(target_os = "linux")]

mod fixture;

use comm_core::{Communicator, Group, Limits, conformance::device::Devices};
use comm_nccl::DeviceBuffer;

struct Gpus;

impl Devices for Gpus {
    type Memory = DeviceBuffer;

    fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
        fixture::comms(ranks, limits).iter().map(|comm| comm.group().clone()).collect()
    }

    fn upload(rank: usize, bytes: Vec<u8>) -> DeviceBuffer {
        DeviceBuffer::new(fixture::upload(&fixture::context(rank), &bytes))
    }

    fn download(memory: DeviceBuffer) -> Vec<u8> {
        fixture::download(&memory.into_slice().unwrap())
    }
}

mod host {
    use super::*;

    comm_core::conformance_suite!(Gpus::groups);
    comm_core::conformance_suite!(progress: Gpus::groups);
}

comm_core::conformance_suite!(device: Gpus);
