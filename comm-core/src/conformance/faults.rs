//! Cases for mistakes, panics and ranks that leave.
#![allow(missing_docs)]

use std::{
    any::Any,
    panic,
    sync::{Arc, Barrier},
    thread,
    time::Duration,
};

use super::{DeviceMemory, Factory, messages::block_on, on_each_rank, succeed};
use crate::{
    Batch, CommError, CommResult, Communicator, Descriptor, ElementType, Group, Landing, Limits,
    Message, Slices, TensorData,
};

fn number(value: usize) -> TensorData {
    TensorData::from([value as i64])
}

/// Runs `body` on every rank, each of which must fail, and returns the errors.
fn errors(
    ranks: Vec<Group>,
    body: impl Fn(Group) -> CommResult<()> + Clone + Send + 'static,
) -> Vec<CommError> {
    on_each_rank(ranks, body).into_iter().map(|r| r.expect_err("no rank may succeed")).collect()
}

pub fn bad_arguments_are_refused_and_end_nothing(factory: Factory) {
    succeed(factory(2, Limits { message: 1000, ..Limits::default() }), |comm| {
        let refusal = |batch| comm.post(batch).wait().expect_err("a bad batch").to_string();
        assert!(refusal(Batch::new().recv(2, 0)).contains("no rank 2 in a group of 2"));
        let large = Message::from_vec(vec![0u8; 1001]);
        assert!(refusal(Batch::new().send(0, large)).contains("the limit is 1000"));
        let (foreign, all) = (Arc::new(DeviceMemory(vec![0u8; 4])), 0..4);
        let foreign = Message::new(Descriptor::new(ElementType::U8, [4])?, foreign, [all])?;
        assert!(refusal(Batch::new().send(0, foreign)).contains("cannot reach the memory"));
        let mut shrunk = Landing::from_vec(vec![0u8; 4]);
        (shrunk.target().0 as &mut dyn Any).downcast_mut::<Vec<u8>>().expect("its type").pop();
        assert!(refusal(Batch::new().recv_into(0, shrunk)).contains("need 4 bytes, not 3"));

        assert_eq!(comm.send_recv(&number(7))?, number(7));
        Ok(())
    });
}

pub fn a_wrong_tag_type_or_shape_fails_every_rank(factory: Factory) {
    let wrong = [
        (Message::from_vec(vec![0f32; 4]).tagged(2), "f32 [4] with tag 2"),
        (Message::from_vec(vec![0i32; 4]).tagged(1), "i32 [4] with tag 1"),
        (Message::from_vec(vec![0f32; 3]).tagged(1), "f32 [3] with tag 1"),
        (Message::from_vec(vec![0f32; 1 << 20]).tagged(1), "f32 [1048576] with tag 1"),
    ];
    for (message, side) in wrong {
        let all = errors(factory(3, Limits::default()), move |comm| {
            let expected = Descriptor::new(ElementType::F32, [4])?.tagged(1);
            let batch = match comm.rank() {
                0 => Batch::new().send(1, message.clone()),
                1 => Batch::new().recv_into(0, Landing::allocate(expected)?),
                _ => Batch::new(),
            };
            comm.post(batch).wait()?;
            comm.barrier()
        });
        for error in all {
            let both = format!("rank 1 expected f32 [4] with tag 1, but rank 0 gave {side}");
            assert_eq!(error.to_string(), both);
        }
    }
}

pub fn a_slice_of_the_wrong_length_or_type_fails_every_rank(factory: Factory) {
    type Send = fn(&Group) -> CommResult<()>;
    let wrong: [(Send, &str); 3] = [
        (|comm| comm.send_slice(1, &[0f32; 3]), "f32 [3]"),
        (|comm| comm.send_slice(1, &[0u32; 4]), "u32 [4]"),
        (|comm| comm.send_recv_slices(1, &vec![0f32; 1 << 20], 1, &mut [0.0]), "f32 [1048576]"),
    ];
    for (send, side) in wrong {
        let all = errors(factory(3, Limits::default()), move |comm| {
            // Rank 2 waits on a rank that is not at fault, and must still get its buffer back.
            if comm.rank() == 0 {
                send(&comm)?
            } else {
                comm.recv_slice(comm.rank() - 1, &mut [0f32; 4])?
            }
            comm.barrier()
        });
        for error in all.iter().map(CommError::to_string) {
            assert!(error.contains("expected f32 [4]") && error.contains(side), "{error}");
        }
    }
}

pub fn a_panic_reaches_ranks_that_wait_on_others(factory: Factory) {
    let results = on_each_rank(factory(8, Limits::default()), |comm| {
        if comm.rank() != 5 {
            // Everyone waits for rank 0, which waits for rank 1.
            return comm.recv_from(usize::from(comm.rank() == 0)).err();
        }
        let fall = panic::AssertUnwindSafe(move || {
            let _held = comm;
            panic::resume_unwind(Box::new("on purpose"))
        });
        panic::catch_unwind::<_, ()>(fall).expect_err("it panics");
        None
    });
    let texts: Vec<_> = results.iter().flatten().map(CommError::to_string).collect();
    assert_eq!(texts, ["rank 5 gave up: it panicked"; 7]);
}

pub fn the_first_error_repeats(factory: Factory) {
    on_each_rank(factory(3, Limits::default()), |comm| {
        if comm.rank() == 1 {
            comm.abort("no disk");
        }
        let first = comm.barrier();
        comm.abort("a later reason");
        let later = [comm.send(&number(0)), comm.recv().map(drop), comm.barrier(), comm.check()];
        for result in later.into_iter().chain([first]) {
            assert_eq!(result.expect_err("it failed").to_string(), "rank 1 gave up: no disk");
        }
    });
}

pub fn a_message_outlives_its_sender(factory: Factory) {
    let gone = Arc::new(Barrier::new(2));
    succeed(factory(2, Limits::default()), move |comm| {
        let tensors = [number(1), TensorData::new(vec![7u8; 16 << 20], [16 << 20]), number(2)];
        if comm.rank() == 0 {
            let sent = tensors.iter().try_for_each(|tensor| comm.send(tensor));
            drop(comm);
            gone.wait();
            return sent;
        }
        gone.wait();
        for tensor in tensors {
            assert!(comm.recv()? == tensor);
        }
        Ok(())
    });
}

pub fn waiting_on_a_rank_that_left_is_an_error(factory: Factory) {
    let limits = Limits { buffering: 0, ..Limits::default() };
    // Rank 3 leaves before, or during, a receive from it or a send to it.
    for (late, sending) in [(0, false), (3, false), (0, true), (3, true)] {
        let done = Arc::new(Barrier::new(7));
        let results = on_each_rank(factory(8, limits), move |comm| {
            if comm.rank() == late {
                thread::sleep(Duration::from_millis(100));
            }
            let result = match comm.rank() {
                3 => return None,
                0 if sending => comm.send_to(3, &TensorData::new(vec![0u8; 8 << 20], [8 << 20])),
                0 => comm.recv_from(3).map(drop),
                _ => Ok(()),
            };
            done.wait();
            result.err()
        });
        let error = &results[0];
        assert!(matches!(error, Some(CommError::Disconnected { peer: 3, .. })), "{error:?}");
    }
}

pub fn the_rest_go_on_when_ranks_leave(factory: Factory) {
    // Ranks 3 and 6 are no power of two apart, so their first links are all to ranks that leave.
    let gone = Arc::new(Barrier::new(8));
    succeed(factory(8, Limits::default()), move |comm| {
        let comm = [3, 6].contains(&comm.rank()).then_some(comm);
        gone.wait();
        let Some(comm) = comm else { return Ok(()) };
        let peer = 9 - comm.rank();
        comm.send_to(peer, &number(comm.rank()))?;
        assert_eq!(comm.recv_from(peer)?, number(peer));
        if comm.rank() == 6 {
            comm.recv_from(3)?;
            comm.abort("the end");
        } else {
            comm.send_to(6, &number(0))?;
            let error = comm.recv_from(3).expect_err("rank 6 aborts");
            assert_eq!(error.to_string(), "rank 6 gave up: the end");
        }
        Ok(())
    });
}

pub fn the_deadline_says_who_waits_for_what(factory: Factory) {
    let limits = Limits { deadline: Duration::from_millis(1500), ..Limits::default() };
    for awaited in [false, true] {
        let all = errors(factory(2, limits), move |comm| {
            let request = comm.irecv(1 - comm.rank());
            if awaited { block_on(request) } else { request.wait() }.map(drop)
        });
        for error in all {
            let CommError::Timeout { peer, detail } = error else { panic!("{error}") };
            let wait = format!("rank {} waited 1.5 s for rank {peer} to send", 1 - peer);
            assert!(detail.starts_with(&wait), "{detail}");
        }
    }
    let done = Arc::new(Barrier::new(2));
    let errors = on_each_rank(factory(2, limits), move |comm| {
        let error = (comm.rank() == 0).then(|| comm.barrier().expect_err("it waits alone"));
        done.wait();
        error.map(|error| error.to_string())
    });
    let wait = "rank 0 waited 1.5 s for rank 1 to send its part of a barrier";
    assert!(errors[0].as_ref().is_some_and(|text| text.starts_with(wait)), "{errors:?}");
}
