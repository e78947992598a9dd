//! The conformance suite on loopback, and the program that every backend must run.
#![cfg(test)]

use comm_core::{CommResult, Communicator, Group, Limits, TensorData, conformance::on_each_rank};
use comm_tcp::TcpComm;

fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
    let comms = TcpComm::builder().limits(limits).loopback(ranks).unwrap();
    comms.iter().map(|comm| comm.group().clone()).collect()
}

comm_core::conformance_suite!(groups);

mod with_encryption_off {
    use super::*;

    fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
        let comms = TcpComm::builder().plaintext().limits(limits).loopback(ranks).unwrap();
        comms.iter().map(|comm| comm.group().clone()).collect()
    }

    comm_core::conformance_suite!(groups);
}

#[test]
fn ranks_that_leave_together_blame_nobody() {
    fn step(comm: &dyn Communicator, data: &TensorData) -> CommResult<TensorData> {
        comm.send(data)?;
        let received = comm.recv()?;
        comm.barrier()?;
        comm.send_recv(&received)
    }
    for round in 0..40 {
        let ranks = 2 + round % 8;
        let own = |comm: Group| step(&comm, &TensorData::from([comm.rank() as i64])).unwrap();
        for (rank, got) in on_each_rank(groups(ranks, Limits::default()), own).iter().enumerate() {
            assert_eq!(*got, TensorData::from([((rank + 2 * ranks - 2) % ranks) as i64]));
        }
    }
}
