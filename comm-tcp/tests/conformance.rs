//! The conformance suite on loopback, and the program that every backend must run.
#![cfg(test)]

use comm_core::{
    Batch, CommResult, Communicator, Descriptor, ElementType, Group, Limits, Message, TensorData,
    conformance::on_each_rank,
};
use comm_tcp::TcpComm;

fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
    let comms = TcpComm::builder().limits(limits).loopback(ranks).unwrap();
    comms.iter().map(|comm| comm.group().clone()).collect()
}

comm_core::conformance_suite!(groups);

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

#[test]
#[ignore = "needs 5 GiB of memory"]
fn a_message_over_4_gib_arrives_whole() {
    const BYTES: usize = (4 << 30) + 3;
    const MARKS: [usize; 4] = [0, (1 << 31) + 1, 1 << 32, BYTES - 1];
    let comms = groups(2, Limits::default());
    let mut bytes = vec![0u8; BYTES];
    MARKS.iter().zip(1..).for_each(|(&at, mark)| bytes[at] = mark);
    let _send = comms[0].post(Batch::new().send(1, Message::from_vec(bytes)));

    let received = comms[1].post(Batch::new().recv(0, 0)).wait().unwrap().remove(0);
    assert_eq!(*received.descriptor(), Descriptor::new(ElementType::U8, [BYTES]).unwrap());
    let bytes = received.into_vec::<u8>().unwrap();
    assert_eq!(MARKS.map(|at| bytes[at]), [1, 2, 3, 4]);
}
