//! The typed calls, NCCL's collectives and subgroups, and what is refused.
#![cfg(test)]
#![cfg(target_os = "linux")]
#![allow(unsafe_code)]

mod fixture;

use std::sync::Arc;

use comm_core::{
    Batch, CommError, CommResult, Communicator, Descriptor, ElementType, Landing, Limits, Message,
    Reduction, conformance::on_each_rank,
};
use comm_nccl::{DeviceBuffer, DeviceElement, NcclComm};
use comm_shm::SharedMemoryGroup;
use fixture::{
    comms, download,
    processes::{self, Rank, WATCHDOG},
    upload,
};
use half::{bf16, f16};

fn on_ranks<T: Send + 'static>(
    ranks: usize,
    work: fn(NcclComm) -> CommResult<T>,
) -> Vec<Result<T, String>> {
    on_each_rank(comms(ranks, Limits::default()), move |comm| work(comm).map_err(|e| e.to_string()))
}

fn every_call<T: DeviceElement>(comm: &NcclComm, number: fn(u8) -> T) -> CommResult<()> {
    let (rank, peer) = (comm.rank(), 1 - comm.rank());
    let on_device = |values: [u8; 4]| upload(comm.context(), &values.map(number));
    let own = || on_device([[1, 2, 3, 4], [7, 6, 5, 2]][rank]);
    let check =
        |got, expected: [u8; 4]| assert!(download(&got) == expected.map(number), "{}", T::TYPE);

    let received =
        comm.calls().send(peer, own()).recv(peer, on_device([0; 4])).end().wait()?.remove(0);
    check(received, [[7, 6, 5, 2], [1, 2, 3, 4]][rank]);
    match rank {
        0 => comm.isend_device(1, own()).wait()?,
        _ => check(comm.irecv_device(0, own()).wait()?, [1, 2, 3, 4]),
    }
    check(comm.broadcast_device(own(), 1).wait()?, [7, 6, 5, 2]);
    check(comm.all_gather_device(own()).wait()?, [1, 2, 5, 2]);
    check(comm.all_reduce_device(own(), Reduction::Sum).wait()?, [8, 8, 8, 6]);
    check(comm.all_reduce_device(own(), Reduction::Min).wait()?, [1, 2, 3, 2]);
    check(comm.reduce_device(own(), Reduction::Max, 0).wait()?, [[7, 6, 5, 4], [7, 6, 5, 2]][rank]);
    check(
        comm.reduce_scatter_device(own(), Reduction::Product).wait()?,
        [[7, 12, 3, 4], [7, 6, 15, 8]][rank],
    );
    if T::TYPE.to_string().contains('f') {
        check(comm.all_reduce_device(own(), Reduction::Mean).wait()?, [4, 4, 4, 3]);
    }
    Ok(())
}

#[test]
fn memory_from_another_allocator_travels_and_keeps_its_owner() {
    use comm_nccl::cudarc::driver::{CudaSlice, DevicePtr};
    let outcomes = on_ranks(2, |comm| {
        let foreign = |values: [u8; 4]| {
            let slice = upload(comm.context(), &values);
            let stream = slice.stream().clone();
            let address = slice.device_ptr(&stream).0;
            // SAFETY: the slice owns the memory, and only the transfer uses it.
            unsafe { DeviceBuffer::foreign(stream, address, 4, slice) }
        };
        let (peer, own) = (1 - comm.rank(), foreign([[1, 2, 3, 4], [5, 6, 7, 8]][comm.rank()]));
        assert!(comm.group().carries(&own));
        let (two, middle) = (Descriptor::new(ElementType::U8, [2])?, 1..3);
        let batch = Batch::new()
            .send(peer, Message::new(two.clone(), Arc::new(own), [0..1, 3..4])?)
            .recv_into(peer, Landing::new(two, foreign([0; 4]), [middle])?);
        let landed = comm.post(batch).wait()?.remove(0).into_memory::<DeviceBuffer>().unwrap();
        Ok(download(landed.owner::<CudaSlice<u8>>().unwrap()))
    });
    assert_eq!(outcomes, [Ok(vec![0, 5, 8, 0]), Ok(vec![0, 1, 4, 0])]);
}

#[test]
fn every_call_works_for_every_type() {
    let outcomes = on_ranks(2, |comm| {
        every_call(&comm, |n| n).and(every_call(&comm, |n| n as i8))?;
        every_call(&comm, u32::from).and(every_call(&comm, i32::from))?;
        every_call(&comm, u64::from).and(every_call(&comm, i64::from))?;
        every_call(&comm, f16::from).and(every_call(&comm, bf16::from))?;
        every_call(&comm, f32::from).and(every_call(&comm, f64::from))?;
        let copied = comm.all_gather_device(upload(comm.context(), &[300 + comm.rank() as u16; 2]));
        Ok(download(&copied.wait()?))
    });
    assert_eq!(outcomes, [Ok(vec![300, 301]), Ok(vec![300, 301])]);
}

#[test]
#[ignore = "the other tests run it, as a process of its own"]
fn rank_on_the_first_card() {
    let Some(side) = processes::join(2, WATCHDOG) else { return };
    let outcome = fixture::builder().device(0).over(&side).and_then(|comm| {
        every_call(&comm, |n| n).and(every_call(&comm, bf16::from))?;
        every_call(&comm, f32::from).and(many_spans(&comm))
    });
    processes::say(outcome.map_or_else(|error| error.to_string(), |()| "done".into()));
}

/// What two processes say when they try to share a card.
fn share_a_card(fault: &str) -> [String; 2] {
    let ranks = processes::job([(); 2].map(|()| {
        let mut command = processes::own_test("rank_on_the_first_card");
        command.env("NCCL_MULTI_RANK_GPU_ENABLE", "1").env("STAND_IN", fault);
        command
    }));
    ranks.each_ref().map(Rank::says)
}

#[test]
fn two_processes_may_share_a_card() {
    assert_eq!(share_a_card(""), ["done"; 2]);
}

/// Exchanges every other byte of a buffer, and receives them in pairs.
fn many_spans(comm: &NcclComm) -> CommResult<()> {
    const BYTES: usize = 4000;
    let values = |rank: usize| Vec::from_iter((0..2 * BYTES).map(|at| (at % 251 + rank) as u8));
    let buffer = |values: &[u8]| DeviceBuffer::new(upload(comm.context(), values));
    let (peer, descriptor) = (1 - comm.rank(), Descriptor::new(ElementType::U8, [BYTES])?);
    let spans = |length| (0..2 * BYTES).step_by(2 * length).map(move |at| at..at + length);
    let message =
        Message::new(descriptor.clone(), Arc::new(buffer(&values(comm.rank()))), spans(1));
    let landing = Landing::new(descriptor, buffer(&[0; 2 * BYTES]), spans(2));
    let landed = comm.post(Batch::new().send(peer, message?).recv_into(peer, landing?)).wait()?;
    let landed = landed.into_iter().find_map(Message::into_memory::<DeviceBuffer>);
    let landed = landed.and_then(Arc::into_inner).and_then(DeviceBuffer::into_slice::<u8>);
    let expected =
        values(peer).chunks(4).flat_map(|four| [four[0], four[2], 0, 0]).collect::<Vec<_>>();
    assert!(download(&landed.unwrap()) == expected);
    Ok(())
}

#[test]
fn subgroups_have_collectives_and_transfers_of_their_own() {
    let outcomes = on_ranks(3, |job| {
        let own = || upload(job.context(), &[1u32 << job.rank()]);
        let part = job.subgroup(job.rank() as u64 % 2, -(job.rank() as i64))?;
        let again = part.subgroup(0, 0)?;
        let peer = part.world_size() - 1 - part.rank();
        let results = [
            part.broadcast_device(own(), 0).wait()?,
            again.all_reduce_device(own(), Reduction::Sum).wait()?,
            part.calls().send(peer, own()).recv(peer, own()).end().wait()?.remove(0),
            job.all_reduce_device(own(), Reduction::Sum).wait()?,
        ];
        Ok(results.map(|result| download(&result)[0]))
    });
    assert_eq!(outcomes, [Ok([4, 5, 4, 7]), Ok([2, 2, 2, 7]), Ok([4, 5, 1, 7])]);
}

#[test]
fn calls_that_differ_or_cannot_work_fail_on_every_rank() {
    type Call = fn(NcclComm) -> CommResult<()>;
    let calls: [(Call, &str); 7] = [
        (
            |c| {
                c.all_reduce_device(upload(c.context(), &vec![0f32; 1 + c.rank()]), Reduction::Sum)
                    .wait()
                    .map(drop)
            },
            "of 2 f32 in device memory",
        ),
        (|c| c.broadcast_device(upload(c.context(), &[0u8]), 2).wait().map(drop), "no rank 2"),
        (
            |c| c.all_gather_device(upload(c.context(), &[0u8; 3])).wait().map(drop),
            "3 values are not 2 equal blocks",
        ),
        (
            |c| c.all_reduce_device(upload(c.context(), &[0u8]), Reduction::Mean).wait().map(drop),
            "no Mean of u8",
        ),
        (
            |c| c.isend_device(c.rank(), upload(c.context(), &[0u8])).wait(),
            "in one batch with its receive",
        ),
        (
            |c| {
                if c.rank() == 0 {
                    c.isend_device(1, upload(c.context(), &[0u8])).wait()
                } else {
                    Err(CommError::InvalidConfig("left".into()))
                }
            },
            "left",
        ),
        // NCCL would hand each group the other's message.
        (
            |c| {
                let mut groups = [c.subgroup(0, 0)?, c.subgroup(0, 0)?];
                groups.rotate_left(c.rank());
                let start = |g: &NcclComm| match (g.calls(), upload(g.context(), &[0u8])) {
                    (calls, buffer) if c.rank() == 0 => calls.send(1, buffer).end(),
                    (calls, buffer) => calls.recv(0, buffer).end(),
                };
                groups
                    .each_ref()
                    .map(start)
                    .into_iter()
                    .try_for_each(|request| request.wait().map(drop))
            },
            "of all their groups",
        ),
    ];
    for (call, text) in calls {
        for outcome in on_ranks(2, call) {
            assert!(
                outcome.as_ref().is_err_and(|error| error.contains(text)),
                "{text}: {outcome:?}"
            );
        }
    }
}

mod on_stand_ins {
    use std::any::Any;

    use comm_core::{
        Collectives, Group, Memory,
        transport::{Side, Transfer, Transport},
    };

    use super::*;

    #[test]
    fn sharing_a_card_is_refused_where_nccl_is_too_old_for_it() {
        for error in share_a_card("version-2.28") {
            assert!(
                error.ends_with("needs NCCL 2.30.0 or later, and rank 0 has 2.28.9"),
                "{error}"
            );
        }
    }

    #[test]
    fn ranks_that_pose_as_two_hosts_may_share_a_card_in_any_release() {
        let ranks = processes::job(["first", "second"].map(|host| {
            let mut command = processes::own_test("rank_on_the_first_card");
            command.env("NCCL_HOSTID", host).env("STAND_IN", "version-2.28");
            command
        }));
        assert_eq!(ranks.each_ref().map(Rank::says), ["done"; 2]);
    }

    #[test]
    fn a_message_of_many_spans_is_one_call_of_nccl() {
        assert_eq!(on_ranks(2, |comm| many_spans(&comm)), [Ok(()), Ok(())]);
        let mut calls = 0;
        // SAFETY: that is its type.
        let largest = unsafe {
            fixture::loaded().unwrap().get::<extern "C" fn(&mut usize)>("standInLargestGroup")
        };
        largest.unwrap()(&mut calls);
        // No test here has more than a send and a receive in a batch.
        assert_eq!(calls, 2);
    }

    #[test]
    fn on_demand_nccl_starts_for_the_groups_that_ask_and_on_the_gpus_of_their_buffers() {
        on_each_rank(SharedMemoryGroup::new(4).unwrap().into_comms(), |side| {
            let (job, gpu) = (fixture::builder().on_demand(&side), 7 - side.rank());
            let buffer = |value: u8| DeviceBuffer::new(upload(&fixture::context(gpu), &[value]));
            let pair = job.split(job.rank() as u64 / 2, 0).unwrap();
            assert!(pair.prepare_to_carry(&vec![0u8]).unwrap());
            assert_eq!((job.backend(), job.carries(&buffer(0))), ("threads", false));

            for group in [pair.duplicate(), pair].into_iter().filter(|_| job.rank() >= 2) {
                assert!(group.prepare_to_carry(&buffer(0)).unwrap());
                let (peer, one) =
                    (1 - group.rank(), Descriptor::new(ElementType::U8, [1]).unwrap());
                let all = || std::iter::once(0..1);
                let message =
                    Message::new(one.clone(), Arc::new(buffer(gpu as u8)), all()).unwrap();
                let landing = Landing::new(one, buffer(0), all()).unwrap();
                let batch = Batch::new().send(peer, message).recv_into(peer, landing);
                let landed = group.post(batch).wait().unwrap().remove(0).into_memory();
                let landed =
                    landed.and_then(Arc::into_inner).and_then(DeviceBuffer::into_slice::<u8>);
                assert_eq!(download(&landed.unwrap()), [9 - gpu as u8]);
            }
            job.barrier().unwrap();
            assert_eq!(job.carries(&buffer(0)), job.rank() >= 2);
        });
    }

    /// A transport over another, which swaps each message for one whose buffer has shrunk.
    struct Shrinking(Side);

    impl Transport for Shrinking {
        fn name(&self) -> &'static str {
            "shrinking"
        }

        fn rank(&self) -> usize {
            0
        }

        fn world_size(&self) -> usize {
            1
        }

        fn post(&self, mut batch: Vec<Transfer>) {
            for transfer in &mut batch {
                if let Transfer::Send(send) = transfer {
                    send.message = shrunk().filled();
                }
            }
            self.0.transport().post(batch);
        }

        fn abort(&self, error: CommError) {
            self.0.transport().abort(error);
        }

        fn failure(&self) -> Option<CommError> {
            self.0.transport().failure()
        }

        fn carries(&self, _: &dyn Memory) -> bool {
            true
        }
    }

    fn four_bytes() -> Landing {
        let buffer = DeviceBuffer::new(upload(&fixture::context(0), &[0u8; 4]));
        Landing::new(Descriptor::new(ElementType::U8, [4]).unwrap(), buffer, std::iter::once(0..4))
            .unwrap()
    }

    fn shrunk() -> Landing {
        let mut landing = four_bytes();
        *(landing.target().0 as &mut dyn Any).downcast_mut().unwrap() =
            DeviceBuffer::new(upload(&fixture::context(0), &[0u8]));
        landing
    }

    #[test]
    fn a_smaller_buffer_that_is_swapped_into_a_landing_never_reaches_nccl() {
        on_each_rank(comms(1, Limits::default()), |comm| {
            let refusal = |group: &Group, landing| {
                let batch = Batch::new().send(0, four_bytes().filled()).recv_into(0, landing);
                group.post(batch).wait().unwrap_err().to_string()
            };
            let error = refusal(comm.group(), shrunk());
            assert!(error.contains("need 4 bytes, not 1"), "{error}");
            let side = Side::new(comm.group());
            let error = refusal(&side.cover(Shrinking(side.clone())), four_bytes());
            assert!(error.contains("0..4 is not within its 1 bytes"), "{error}");
        });
    }

    #[test]
    fn a_transfer_waits_for_the_work_that_fills_its_buffer() {
        let outcomes = on_ranks(2, |comm| {
            // Another handle on the device, whose work cudarc does not track.
            let context = fixture::context(comm.rank());
            // SAFETY: only the transfer uses the buffer on another stream, which is what is tested.
            unsafe { context.disable_event_tracking() };
            let stream = context.new_stream().unwrap();
            let mut own = stream.clone_htod(&[0u8]).unwrap();
            // SAFETY: that is its type, and the stream is alive.
            unsafe {
                let delay =
                    fixture::loaded().unwrap().get::<extern "C" fn(usize, u64)>("standInDelay");
                delay.unwrap()(stream.cu_stream() as usize, 200);
            }
            stream.memcpy_htod(&[9], &mut own).unwrap();
            Ok(download(&comm.all_reduce_device(own, Reduction::Sum).wait()?))
        });
        assert_eq!(outcomes, [Ok(vec![18]), Ok(vec![18])]);
    }

    #[test]
    fn a_buffer_on_the_wrong_device_is_refused_and_ends_nothing() {
        let outcomes = on_ranks(1, |comm| {
            let foreign = || upload(&fixture::context(3), &[0u8]);
            let error = comm.irecv_device(0, foreign()).wait().unwrap_err().to_string();
            assert!(error.contains("GPU 3") && error.contains("GPU 0"), "{error}");
            let (memory, all) = (Arc::new(DeviceBuffer::new(foreign())), 0..1);
            let message = Message::new(Descriptor::new(ElementType::U8, [1])?, memory, [all])?;
            assert!(comm.post(Batch::new().send(0, message)).wait().is_err());
            comm.barrier()
        });
        assert_eq!(outcomes, [Ok(())]);
    }

    #[test]
    fn a_rank_that_cannot_start_is_named_on_all_and_the_side_channel_lives_on() {
        on_each_rank(SharedMemoryGroup::new(2).unwrap().into_comms(), |side| {
            let (sound, text) = (
                fixture::builder,
                [
                    "rank 1 cannot start NCCL: NCCL does not load",
                    "no GPU 8",
                    "the same GPU",
                    "has no ncclGetVersion",
                ],
            );
            let odd = [
                sound().library("/no/libnccl.so.2"),
                sound().device(8),
                sound().device(0),
                sound().library("libm.so.6"),
            ];
            for (odd, text) in odd.into_iter().zip(text) {
                let error = if side.rank() == 1 { odd } else { sound() }.over(&side).unwrap_err();
                assert!(
                    matches!(&error, CommError::InvalidConfig(why) if why.contains(text)),
                    "{error}"
                );
            }
            side.barrier().unwrap();
        });
    }
}
