//! Cases for memory that the host cannot read. None needs buffering.
#![allow(missing_docs)]

use std::{sync::Arc, thread, time::Duration};

use super::{
    messages::{block_on, pattern},
    on_each_rank, succeed,
};
use crate::{
    Batch, CommResult, Communicator, Descriptor, ElementType, Group, Landing, Limits, Memory,
    Message, group::Neighbours,
};

/// A backend for device memory, and the way in and out of that memory.
pub trait Devices: 'static {
    type Memory: Memory;

    /// As a [`Factory`](super::Factory).
    fn groups(ranks: usize, limits: Limits) -> Vec<Group>;
    /// Memory on the device of this `rank` of the job.
    fn upload(rank: usize, bytes: Vec<u8>) -> Self::Memory;
    fn download(memory: Self::Memory) -> Vec<u8>;
}

fn message<D: Devices>(rank: usize, descriptor: Descriptor, seed: usize) -> CommResult<Message> {
    let all = 0..descriptor.bytes();
    Message::new(descriptor, Arc::new(D::upload(rank, pattern(seed, all.end))), [all])
}

fn landing<D: Devices>(rank: usize, descriptor: Descriptor) -> CommResult<Landing> {
    let all = 0..descriptor.bytes();
    Landing::new(descriptor, D::upload(rank, vec![0; all.end]), [all])
}

fn contents<D: Devices>(message: Message) -> Vec<u8> {
    D::download(message.into_memory().and_then(Arc::into_inner).expect("the landing comes back"))
}

fn bytes(count: usize) -> Descriptor {
    Descriptor::of_bytes(count)
}

pub fn device_messages_of_every_type_go_round_the_ring<D: Devices>() {
    for ranks in [1, 2, 3] {
        succeed(D::groups(ranks, Limits::default()), |comm| {
            let rank = comm.rank();
            let Neighbours { next, previous } = comm.neighbours(1);
            for (element, rows) in ElementType::ALL.into_iter().zip([0, 1, 50_000].repeat(6)) {
                let descriptor = Descriptor::new(element, [rows, 3])?.tagged(4);
                let batch = Batch::new().send(next, message::<D>(rank, descriptor.clone(), rank)?);
                let request =
                    comm.post(batch.recv_into(previous, landing::<D>(rank, descriptor.clone())?));
                let received = contents::<D>(block_on(request)?.remove(0));
                assert!(received == pattern(previous, descriptor.bytes()));
            }
            Ok(())
        });
    }
}

pub fn device_spans_are_gathered_and_scattered<D: Devices>() {
    succeed(D::groups(2, Limits::default()), |comm| {
        let (rank, peer) = (comm.rank(), 1 - comm.rank());
        let source = Arc::new(D::upload(rank, pattern(rank, 100)));
        let message = Message::new(bytes(60), source.clone(), [5..25, 30..40, 70..100])?;
        let landing =
            Landing::new(bytes(60), D::upload(rank, vec![0; 64]), [1..31, 33..38, 39..64])?;
        let received =
            comm.post(Batch::new().recv_into(peer, landing).send(peer, message)).wait()?;
        assert_eq!(Arc::strong_count(&source), 1, "the sender gets its memory back");

        let theirs = pattern(peer, 100);
        let pieces =
            [&[0], &theirs[5..25], &theirs[30..40], &[0; 2], &theirs[70..75], &[0], &theirs[75..]];
        assert_eq!(
            received.into_iter().flat_map(contents::<D>).collect::<Vec<_>>(),
            pieces.concat()
        );
        Ok(())
    });
}

pub fn device_and_host_messages_keep_one_order_and_move_while_nobody_waits<D: Devices>() {
    succeed(D::groups(2, Limits::default()), |comm| {
        let (rank, peer) = (comm.rank(), 1 - comm.rank());
        let post = |seed: usize| {
            let batch = Batch::new().send(peer, message::<D>(rank, bytes(9), seed)?);
            let batch = batch.send(peer, Message::from_vec(pattern(seed + 1, 9)));
            Ok(comm.post(batch.recv_into(peer, landing::<D>(rank, bytes(9))?).recv(peer, 0)))
        };
        let requests = [0, 2, 4].map(post).into_iter().collect::<CommResult<Vec<_>>>()?;
        while !requests.iter().all(|request| request.is_finished()) {
            thread::sleep(Duration::from_millis(1));
        }
        for (request, seed) in requests.into_iter().zip([0, 2, 4]) {
            let mut received = request.wait()?;
            assert_eq!(received.remove(1).into_vec::<u8>()?, pattern(seed + 1, 9));
            assert_eq!(contents::<D>(received.remove(0)), pattern(seed, 9));
        }
        Ok(())
    });
}

pub fn a_device_message_of_the_wrong_tag_type_or_shape_fails_every_rank<D: Devices>() {
    let describe =
        |element, length: usize, tag| Descriptor::new(element, [length]).map(|d| d.tagged(tag));
    for wrong in [(ElementType::F32, 4, 2), (ElementType::I32, 4, 1), (ElementType::F32, 5, 1)] {
        let results = on_each_rank(D::groups(3, Limits::default()), move |comm| {
            let batch = match comm.rank() {
                0 => {
                    Batch::new().send(1, message::<D>(0, describe(wrong.0, wrong.1, wrong.2)?, 0)?)
                }
                1 => Batch::new().recv_into(0, landing::<D>(1, describe(ElementType::F32, 4, 1)?)?),
                _ => Batch::new(),
            };
            comm.post(batch).wait().and_then(|_| comm.barrier())
        });
        let side = format!("{} [{}] with tag {}", wrong.0, wrong.1, wrong.2);
        for result in results {
            let text = result.expect_err("no rank may succeed").to_string();
            assert_eq!(text, format!("rank 1 expected f32 [4] with tag 1, but rank 0 gave {side}"));
        }
    }
}

pub fn a_device_message_is_not_received_into_host_memory<D: Devices>() {
    let results = on_each_rank(D::groups(2, Limits::default()), |comm| {
        let batch = match comm.rank() {
            0 => Batch::new().send(1, message::<D>(0, bytes(4), 0)?),
            _ => Batch::new().recv(0, 0),
        };
        comm.post(batch).wait().map(drop)
    });
    for result in results {
        let text = result.expect_err("no rank may succeed").to_string();
        assert!(text.contains("device memory"), "{text}");
    }
}

pub fn device_sends_that_wait_on_each_other_end_at_the_deadline<D: Devices>() {
    let limits = Limits { deadline: Duration::from_secs(10), ..Limits::default() };
    let results = on_each_rank(D::groups(2, limits), |comm| {
        let send = Batch::new().send(1 - comm.rank(), message::<D>(comm.rank(), bytes(4), 0)?);
        comm.post(send).wait().map(drop)
    });
    for result in results {
        let text = result.expect_err("no rank may succeed").to_string();
        assert!(text.contains("waited 10 s for rank"), "{text}");
    }
}
