//! The conformance suite, and what is special to threads.
#![cfg(test)]

use std::error::Error;

use comm_core::{
    Batch, CommError, Communicator, Group, Limits, Message, TensorData, conformance::on_each_rank,
};
use comm_shm::SharedMemoryGroup;

fn groups(ranks: usize, limits: Limits) -> Vec<Group> {
    let comms = SharedMemoryGroup::with_limits(ranks, limits).unwrap().into_comms();
    comms.iter().map(|comm| comm.group().clone()).collect()
}

comm_core::conformance_suite!(groups);
comm_core::conformance_suite!(progress: groups);

#[test]
fn a_payload_that_is_handed_over_is_not_copied() {
    let comms = groups(2, Limits::default());

    let tensor = TensorData::new(vec![1.0f32; 1000], [10, 100]);
    let address = tensor.as_bytes().as_ptr();
    comms[0].isend(1, tensor).wait().unwrap();
    assert_eq!(comms[1].recv().unwrap().as_bytes().as_ptr(), address);

    let values = vec![1u16; 1000];
    let address = values.as_ptr();
    let request = comms[1].post(Batch::new().recv(0, 0));
    comms[0].post(Batch::new().send(1, Message::from_vec(values))).wait().unwrap();
    let received: Vec<u16> = request.wait().unwrap().remove(0).into_vec().unwrap();
    assert_eq!(received.as_ptr(), address);
}

#[test]
fn a_group_of_no_ranks_or_too_many_is_refused() {
    for ranks in [0, usize::MAX] {
        assert!(matches!(SharedMemoryGroup::new(ranks), Err(CommError::InvalidConfig(_))));
    }
}

#[test]
fn a_closure_on_every_rank_gives_the_results_or_the_first_real_error() {
    type Outcome<T> = Result<T, Box<dyn Error + Send + Sync>>;
    let run = |devices: &'static [&str]| {
        let work = |comm: &comm_shm::SharedMemoryComm, device: &&str| -> Outcome<_> {
            match *device {
                "broken" => Err("no such device")?,
                "cursed" => std::panic::resume_unwind(Box::new("boo")),
                _ => comm.barrier()?,
            }
            Ok(format!("{} on {device}", comm.rank()))
        };
        let watched = move |()| SharedMemoryGroup::run(devices, work).map_err(|e| e.to_string());
        on_each_rank(vec![()], watched).remove(0)
    };
    assert_eq!(run(&["a", "b"]).unwrap(), ["0 on a", "1 on b"]);
    assert_eq!(run(&["a", "b", "broken", "c"]).unwrap_err(), "no such device");
    assert_eq!(run(&["a", "cursed", "b"]).unwrap_err(), "rank 1 gave up: it panicked: boo");
    assert!(run(&[]).unwrap_err().contains("1 to 4096 ranks, not 0"));
}
