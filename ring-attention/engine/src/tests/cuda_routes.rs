//! How blocks travel between NVIDIA GPUs, on the simulator: it has a card for each rank, ends the
//! process if no event orders two streams, and can be told to hold a stream up.
#![allow(unsafe_code)]

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    thread,
    time::Duration,
};

use comm_core::{CommError, Communicator, Group, Limits, testing::on_each_rank};
use comm_nccl::{
    NcclComm,
    cudarc::driver::{CudaContext, CudaStream, sys},
};

use super::case::{Case, Machine};
use crate::{Cuda, ElementType, Error, Layout, Rank, Sequence, Strategy};

/// The groups of a job over TCP, and of the same job over NCCL.
fn routes(ranks: usize, limits: Limits) -> [Vec<Group>; 2] {
    let sides = comm_tcp::TcpComm::builder().limits(limits).loopback(ranks).unwrap();
    let tcp = Vec::from_iter(sides.iter().map(|side| side.group().clone()));
    let nccl = tcp.iter().map(|side| NcclComm::builder().on_demand(side)).collect();
    [tcp, nccl]
}

fn case(sequence: Sequence) -> Case {
    let case = Case::random(sequence, [1, 4, 2, 16, 16], ElementType::BF16, 1);
    Case { weights: ElementType::BF16, ..case }.trained()
}

/// A rank's GPU, on a stream that the test can hold up.
struct Slow {
    cuda: Cuda,
    stream: Arc<CudaStream>,
}

impl Slow {
    fn new(rank: &Rank) -> Self {
        let stream = CudaContext::new(rank.rank()).unwrap().new_stream().unwrap();
        std::mem::forget(stream.clone());
        // SAFETY: the stream is of the primary context, and is never destroyed.
        let cuda = unsafe { rank.cuda(rank.rank()).unwrap().with_stream(stream.cu_stream() as _) };
        assert!(cuda.is_direct());
        // The simulator's new memory is NaN, which would pass for a block that has been spoilt.
        let plain = cuda.clone();
        Self { cuda: cuda.with_allocator(move |bytes| plain.zeros(&[bytes], 1)), stream }
    }

    /// Queues other work, which ends when `release` is set to 1.
    fn hold_up(&self, release: &'static AtomicU32) {
        // SAFETY: that is its type.
        let hold = unsafe { sys::culib().get::<extern "C" fn(usize, &AtomicU32)>("standInHold") };
        hold.unwrap()(self.stream.cu_stream() as _, release);
    }
}

#[test]
#[ignore = "needs `cargo xtask simulate`"]
fn nccl_gives_the_bits_of_the_staged_route() {
    let causal = Sequence::new(70).causal().layout(Layout::Zigzag);
    for (strategy, ranks) in [
        (Strategy::Ring, 2),
        // A rank passes on blocks and gradients, in part.
        (Strategy::Ring, 4),
        (Strategy::AllGather, 3),
        (Strategy::Ulysses, 2),
        (Strategy::Hybrid, 4),
        (Strategy::PassQ, 2),
    ] {
        let mut case = case(causal.clone().strategy(strategy));
        case.training.take_if(|_| strategy == Strategy::PassQ);
        let machine = Machine { chunk_bytes: 1, ..Machine::with_ranks(ranks) };
        let [tcp, nccl] = routes(ranks, Limits::default());
        let [staged, direct] = [(tcp.clone(), false), (nccl, true)].map(|(groups, is_direct)| {
            let card = move |rank: &Rank| {
                let cuda = rank.cuda(rank.rank()).unwrap();
                assert_eq!(cuda.is_direct(), is_direct);
                cuda
            };
            case.run_on(machine.members_of(groups), card).swap_remove(0).results
        });
        case.assert_right(&direct);
        assert!(direct.bits() == staged.bits(), "{strategy} on {ranks} ranks");
    }
}

#[test]
#[ignore = "needs `cargo xtask simulate`"]
fn over_nccl_a_call_returns_before_its_device_starts_and_leaving_waits_for_it() {
    let [_, groups] = routes(3, Limits::default());
    let outputs = on_each_rank(Machine::with_ranks(3).members_of(groups), |rank| {
        let (case, gpu) = (case(Sequence::new(70).strategy(Strategy::Ring)), Slow::new(&rank));
        let attention = rank.prepare(case.sequence.clone()).unwrap();
        let [mut first, mut second] = [(); 2].map(|()| case.shard(&gpu.cuda, &attention));
        first.forward().unwrap();
        let expected = first.out.read();
        rank.barrier().unwrap();

        // A call that waited for the device would hang here.
        let release: &AtomicU32 = Box::leak(Box::default());
        gpu.hold_up(release);
        second.forward().unwrap();
        thread::spawn(move || {
            thread::sleep(Duration::from_millis(500));
            release.store(1, Relaxed);
        });
        rank.close().unwrap();
        [expected.values, second.out.read().values]
    });
    outputs.iter().for_each(|[expected, got]| assert_eq!(got, expected));
}

/// Has rank 1 do some `harm` after a call that its device has not begun. Returns the error of rank 0's
/// next call.
fn after_a_late_failure(deadline: Duration, harm: fn(&Rank)) -> Error {
    let release: &AtomicU32 = Box::leak(Box::default());
    let mut limits = Limits::default();
    limits.deadline = deadline;
    let case = case(Sequence::new(70).strategy(Strategy::Ring));
    // The kernels are compiled under the usual deadline.
    let [_, groups] = routes(2, Limits::default());
    case.run_on(Machine::with_ranks(2).members_of(groups), |rank| Slow::new(rank).cuda);

    let [_, groups] = routes(2, limits);
    let mut errors = on_each_rank(Machine::with_ranks(2).members_of(groups), move |rank| {
        let (gpu, attention) = (Slow::new(&rank), rank.prepare(case.sequence.clone()).unwrap());
        let mut shard = case.shard(&gpu.cuda, &attention);
        if rank.rank() == 1 {
            gpu.hold_up(release);
        }
        shard.forward().unwrap();
        rank.barrier().unwrap();
        if rank.rank() == 1 {
            harm(&rank);
            return gpu.cuda.synchronize().err();
        }
        let out = shard.out.read();
        release.store(1, Relaxed);
        assert!(out.values.iter().all(|value| value.is_nan()));
        shard.forward().err()
    });
    errors.swap_remove(0).unwrap()
}

#[test]
#[ignore = "needs `cargo xtask simulate`"]
fn a_rank_that_fails_or_sticks_after_the_call_gives_nan_and_then_an_error() {
    let error = after_a_late_failure(Duration::from_secs(60), |rank| rank.abort("on purpose"));
    assert!(error.to_string().contains("on purpose"), "{error}");
    let error = after_a_late_failure(Duration::from_secs(5), |_| ());
    assert!(matches!(error, Error::Comm(CommError::Timeout { .. })), "{error}");
    assert!(error.to_string().contains("for NCCL to finish a transfer"), "{error}");
}
