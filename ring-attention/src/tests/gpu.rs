//! The GPU kernels, on the default device: a card, or a software driver.
//!
//! Each head size, dtype and set of options is a kernel to compile, so the cases are few.

use std::sync::atomic::Ordering;

use burn::tensor::{DType, Device, Int, Tensor};
use comm_core::{CommError, Communicator, Group, conformance::on_each_rank};
use proptest::prelude::*;

use super::{
    api::refused,
    array::Array,
    cache::{Action, decode},
    case::{Case, Machine, Options},
    edges::means,
    numbers,
    random::{cases, machines},
    reference, seeded,
};
use crate::{
    CacheConfig, Error, Layout, Rates, RingAttention, Scores, SelfAttentionConfig, Sequence,
    Strategy, Workload,
    kernel::{Precision, gpu::PLANE},
    processor::{OnGpu, Processor},
};

/// Dtypes and head sizes. On lavapipe, they keep their sums in fragments, in shared memory, and in plain
/// registers.
const KERNELS: [(DType, usize); 3] = [(DType::F16, 16), (DType::F16, 32), (DType::F32, 32)];

fn device() -> Device {
    #[cfg(feature = "cuda")]
    return Device::cuda(0);
    #[cfg(not(feature = "cuda"))]
    return Device::wgpu(burn::tensor::DeviceKind::DefaultDevice);
}

fn processor() -> OnGpu {
    OnGpu::of(&device(), &Group::solo()).unwrap()
}

/// Matrix units take weights in the dtype of the inputs, unless those are widened.
fn on_gpu(case: Case) -> Case {
    let widened = processor().precision("q", case.dtype).unwrap() == Precision::F32;
    Case { device: device(), weights: if widened { DType::F32 } else { case.dtype }, ..case }
}

#[track_caller]
fn assert_right(case: Case, machine: Machine) {
    let case = on_gpu(case);
    case.assert_right(&case.run(machine.rings()));
    #[cfg(all(feature = "cuda", feature = "nccl"))]
    assert_right_over_nccl(&case, machine);
}

/// NCCL lets no two threads share a card, so it takes one for each rank.
#[cfg(all(feature = "cuda", feature = "nccl"))]
fn assert_right_over_nccl(case: &Case, machine: Machine) {
    let cards = comm_nccl::cudarc::driver::CudaContext::device_count().unwrap() as usize;
    let machine = Machine { ranks: machine.ranks.min(cards), ..machine };
    let sides = comm_tcp::TcpComm::builder().loopback(machine.ranks).unwrap();
    let tcp = Vec::from_iter(sides.iter().map(|side| side.group().clone()));
    let nccl = on_each_rank(tcp.clone(), |side| {
        let job = comm_nccl::NcclComm::builder().over(&side).unwrap().group().clone();
        assert!(
            OnGpu::of(&Device::cuda(job.rank()), &job)
                .unwrap()
                .words()
                .ends_with("from device to device")
        );
        job
    });
    let [staged, direct] = [tcp, nccl].map(|groups| {
        let devices = (0..machine.ranks).map(Device::cuda).collect();
        case.run_on_devices(devices, machine.rings_over(groups)).swap_remove(0).0
    });
    case.assert_right(&direct);
    assert!(direct.bits() == staged.bits(), "NCCL gives other bits than TCP");
}

fn causal(tokens: usize, sizes: [usize; 5], dtype: DType) -> Case {
    Case::random(Sequence::new(tokens).causal().strategy(Strategy::Ring), sizes, dtype, 1)
}

/// Each key's scores are further from 0 than the last one's.
fn rising(sizes: [usize; 5], dtype: DType) -> Case {
    let mut case = causal(100, sizes, dtype).trained();
    for at @ [.., key] in case.k.indices() {
        case.k.row_mut(at)[0] = key as f64;
    }
    case
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(8) })]

    #[test]
    fn random_jobs_match_plain_attention(case in cases(), machine in machines()) {
        assert_right(case, machine);
    }
}

proptest! {
    #![proptest_config(ProptestConfig { max_shrink_iters: 0, ..seeded(4) })]

    #[test]
    fn sharp_and_tied_logits_have_the_right_gradients(
        case in prop_oneof![numbers::sharp(), numbers::tied()],
        machine in machines(),
    ) {
        assert_right(case, machine);
    }
}

#[test]
fn ties_offsets_hidden_nan_and_limits_give_the_known_results() {
    let all = [numbers::ties(), numbers::unrounded(), numbers::hidden_nan(), numbers::limits()];
    for known in all.into_iter().flatten() {
        for ranks in [1, 2] {
            known.assert_right(on_gpu(known.case.clone()).run(Machine::with_ranks(ranks).rings()));
        }
    }
}

#[test]
fn huge_values_and_tiny_gradients_are_as_exact_as_others() {
    let mut case = on_gpu(causal(100, [1, 2, 1, 32, 32], DType::F32).trained());
    case.v = case.v.map(f64::abs);
    let run = |case: &Case| case.run(Machine::with_ranks(2).rings());
    case.assert_right(&numbers::rescaled(&case, [2f64.powi(125), 2f64.powi(-80)], run));
}

/// Fewer queries than a square has rows, and a bias whose gradient is not rounded: each could tempt
/// one sweep to make its scores in another way than the rest.
#[test]
fn every_sweep_sees_the_scores_of_the_forward_pass() {
    assert_right(numbers::one_hot(DType::F32), Machine::with_ranks(2));
    for queries in [2, 32] {
        let sequence = Sequence::new(40).queries(queries);
        let mut case = Case::random(sequence, [1, 1, 1, 16, 16], DType::F16, 1).trained();
        (case.options.scale, case.score_error) = (Some(3e7), Some(1e-6));
        case.options.bias = Some(Array::zeros([1, 1, queries, 40]));
        // The gradients of q and k, at this scale, would not fit f16 once they are rounded.
        case.training.as_mut().unwrap().wanted = [false, false, true, false, true];
        assert_right(case, Machine::with_ranks(1));
    }
}

#[test]
fn calls_are_planned_with_the_rates_of_their_device() {
    on_each_rank(Machine::with_ranks(2).rings(), |ring| {
        // A CPU hides the ring's traffic behind its work. A GPU has too little work for that.
        let sequence = Sequence::new(1024).queries(512).layout(Layout::Contiguous);
        let expected = sequence.clone().workload(Workload::new(8, 32));
        let on_cpu = expected.forecast(&ring.group().hosts(), Rates::CPU).unwrap().strategy;
        let strategy = |ring: &RingAttention| {
            let [q, k] = [256, 512].map(|tokens| Tensor::<4>::ones([1, 8, tokens, 32], &device()));
            let attention = ring.prepare(sequence.clone()).unwrap();
            attention.forward_with(q, k.clone(), k, &Scores::new()).unwrap().strategy
        };
        assert_eq!((on_cpu, strategy(&ring)), (Strategy::Ring, Strategy::PassQ));
        assert_eq!(strategy(&ring.with_rates(Rates::CPU).unwrap()), Strategy::Ring);
    });
}

/// For a batch of 2 with 4 heads.
fn every_option(tokens: usize) -> Options {
    let dense = |shape, seed| Array::random(shape, DType::F32, seed);
    Options {
        softcap: Some(5.0),
        slopes: Some(vec![0.1, 0.2, 0.05, 0.3, 0.0, 0.4, 0.2, 0.1]),
        sinks: Some(dense([1, 1, 1, 4], 1)),
        bias: Some(dense([1, 4, 1, tokens], 2)),
        visible: Some(dense([2, 1, tokens, tokens], 3).map(|x| f64::from(x > -1.0))),
        dropout: 0.3,
        scale: None,
    }
}

/// It is as small as it can be, for drivers that are slow to compile.
#[test]
fn each_kernel_compiles_with_every_option() {
    let case = Case { options: every_option(4), ..causal(4, [2, 4, 4, 4, 4], DType::F16) };
    assert_right(case.trained(), Machine::with_ranks(2));
}

#[test]
fn every_option_works_under_every_strategy() {
    let options = every_option(75);
    for (dtype, strategies) in
        [(DType::F16, &Strategy::FIXED[..]), (DType::BF16, &[Strategy::Ring])]
    {
        for &strategy in strategies {
            let mut case = Case { options: options.clone(), ..causal(75, [2, 4, 2, 20, 7], dtype) };
            case.sequence = case.sequence.strategy(strategy).layout(Layout::Zigzag);
            let case = if strategy == Strategy::PassQ { case } else { case.trained() };
            let machine = match strategy {
                Strategy::Ring => Machine { piece_bytes: 1, ..Machine::with_ranks(3) },
                Strategy::Ulysses | Strategy::Hybrid => Machine::with_ranks(4),
                _ => Machine::with_ranks(2),
            };
            assert_right(case, machine);
        }
    }
}

#[test]
fn sixteen_bit_inputs_use_the_matrix_units() {
    let ring = Machine::with_ranks(1).rings().remove(0);
    for (dtype, kernel) in [(DType::F16, "cmma"), (DType::F32, "tiles")] {
        let case = on_gpu(causal(100, [1, 2, 1, 16, 16], dtype));
        let shard = case.shard(&ring);
        let [q, k, v] = shard.qkv();
        let output = shard.attention.forward_with(q, k, v, &shard.scores).unwrap();
        assert_eq!(output.kernel, kernel);
    }

    // The second weight, e^-2^-13, is 1 in f16. Only weights that are rounded so make these cancel.
    let mut case = on_gpu(Case { dtype: DType::F16, ..means(Sequence::new(2).queries(32)) });
    case.q.values.fill(1.0);
    (case.k.values[1], case.v) = (-(2f64.powi(-13)), Array::column(&[1024.0, -1024.0]));
    assert_eq!(reference::solve(&case).exact.out.values[0] as f32, 0.0625);
    assert_eq!(case.run(Machine::with_ranks(1).rings()).out.values, [0.0; 32]);
}

#[test]
fn scores_that_keep_rising_scale_the_sums() {
    for (dtype, head) in KERNELS {
        assert_right(rising([1, 2, 1, head, head], dtype), Machine::with_ranks(1));
    }
}

/// A card's matrix units take them in registers, and in shared memory from 257 up.
#[test]
fn wide_heads_of_odd_sizes_work_in_sixteen_bits() {
    for [head, value] in [[126, 75], [264, 8]] {
        assert_right(rising([1, 2, 1, head, value], DType::F16), Machine::with_ranks(2));
    }
}

#[test]
fn planes_wider_than_a_square_share_its_rows() {
    for plane in [16, 32] {
        PLANE.store(plane, Ordering::Relaxed);
        assert_right(rising([1, 2, 1, 20, 8], DType::F16), Machine::with_ranks(1));
    }
    PLANE.store(0, Ordering::Relaxed);
}

#[test]
fn a_decode_step_splits_the_keys() {
    let mut case = causal(3000, [2, 2, 1, 32, 32], DType::F32);
    case = Case::random(
        case.sequence.queries(1).key_lengths([3000, 700]),
        [2, 2, 1, 32, 32],
        case.dtype,
        1,
    );
    assert_right(case.clone(), Machine::with_ranks(1));
    case.options.sinks = Some(Array::random([1, 1, 1, 2], DType::F32, 2));
    case.sequence = case.sequence.strategy(Strategy::PassQ);
    assert_right(case, Machine::with_ranks(2));
}

#[test]
fn a_cache_decodes_on_the_device() {
    let layer = on_gpu(causal(40, [2, 2, 1, 32, 32], DType::F32));
    let steps = [[30, 19], [1, 1], [1, 0]].map(|counts| Action::Append(counts.into()));
    let actions = [&steps[..], &[Action::Draft(3)], &steps[1..]].concat();
    let config = CacheConfig { first_page: 4, ..CacheConfig::new(1) };
    decode(vec![layer], config, actions, Machine::with_ranks(3));
}

#[test]
fn what_a_hidden_key_holds_changes_no_bit() {
    for (dtype, head) in KERNELS {
        let case = on_gpu(causal(100, [1, 2, 1, head, head], dtype).trained());
        let mut poisoned = case.clone();
        poisoned.k.row_mut([0, 0, 70]).fill(f64::NAN);
        poisoned.v.row_mut([0, 0, 41])[3] = f64::INFINITY;
        let [clean, again, got] =
            [&case, &case, &poisoned].map(|case| case.run(Machine::with_ranks(2).rings()));
        assert_eq!(again.bits(), clean.bits());
        let of_q = clean.gradients[0].iter().zip(&got.gradients[0]);
        for (clean, got) in of_q.chain([(&clean.out, &got.out)]) {
            for at @ [.., query] in clean.indices() {
                match query {
                    ..41 => assert_eq!(got.row(at), clean.row(at)),
                    _ => assert!(!got.row(at)[3].is_finite(), "{at:?}"),
                }
            }
        }
    }
}

#[test]
fn extreme_scores_and_sizes_work() {
    let (lowest, highest) = (f64::from(f32::MIN), f64::from(f32::MAX));
    for logits in [[0.0, 200.0], [lowest, lowest], [lowest, highest], [highest, highest]] {
        let (q, k) = (Array::column(&[1.0]), Array::column(&logits));
        assert_right(Case { q, k, ..means(Sequence::new(2).queries(1)) }, Machine::with_ranks(2));
    }
    for sequence in [Sequence::new(0).queries(2), Sequence::new(2).queries(4).causal()] {
        assert_right(means(sequence).trained(), Machine::with_ranks(3));
    }
    for sizes in [[1, 2, 1, 1024, 1024], [0, 2, 1, 4, 4]] {
        assert_right(causal(20, sizes, DType::F32), Machine::with_ranks(2));
    }
}

#[test]
fn views_give_what_copies_give() {
    let attention = Machine::with_ranks(1).rings()[0].prepare(Sequence::new(100).causal()).unwrap();
    let whole = Array::random([3, 100, 2, 32], DType::F32, 1).tensor(DType::F32);
    let attend = |whole: Tensor<4>| {
        let x = whole.narrow(0, 1, 1).swap_dims(1, 2);
        Array::of(
            attention.forward(x.clone(), x.clone().narrow(1, 1, 1), x.narrow(1, 0, 1)).unwrap(),
        )
    };
    attend(whole.clone().to_device(&device())).assert_near(&attend(whole), DType::F32, "out");
}

#[test]
fn tensors_of_every_kind_are_gathered_from_the_device() {
    on_each_rank(Machine::with_ranks(3).rings(), |ring| {
        // One rank has no token.
        let attention = ring.prepare(Sequence::new(2)).unwrap();
        let ints = attention.shard(Tensor::<1, Int>::from_data([5, 7], &device()), 0).unwrap();
        let floats = attention.gather(ints.clone().float(), 0).unwrap();
        let flags = attention.gather(ints.clone().greater_elem(6), 0).unwrap();
        let all = [attention.gather(ints, 0).unwrap(), floats.int(), flags.int()];
        let all = all.map(|tensor| Vec::from_iter(tensor.into_data().iter::<i64>()));
        assert_eq!(all, [[5, 7], [5, 7], [0, 1]]);
    });
}

#[test]
fn tensors_on_two_devices_are_refused() {
    let ring = Machine::with_ranks(1).rings().remove(0);
    let attention = ring.prepare(Sequence::new(1)).unwrap();
    let [cpu, gpu] = [Device::flex(), device()].map(|on| move || Tensor::<4>::ones([1; 4], &on));
    refused(attention.forward(cpu(), gpu(), cpu()), "k is on");
    refused(attention.forward(gpu(), gpu(), cpu()), "v is on");
    refused(attention.forward_with(gpu(), gpu(), gpu(), &Scores::new().bias(cpu())), "bias is on");
    let layer = SelfAttentionConfig::new(1, 1).init(&Device::flex()).unwrap();
    refused(layer.forward(gpu().squeeze_dim(0), &attention), "the query projection is on");
    refused(ring.mean_loss(gpu(), cpu().greater_elem(0)), "counted is on");

    let mut cache = ring.cache(CacheConfig::new(1)).unwrap();
    cache.append(1).unwrap().forward(cpu(), cpu(), cpu()).unwrap();
    refused(cache.append(1).unwrap().forward(gpu(), gpu(), gpu()), "layer 0 of the cache is on");
}

#[test]
fn ranks_on_different_kinds_of_device_are_told_so() {
    on_each_rank(Machine::with_ranks(2).rings(), |ring| {
        let x = Tensor::ones([1; 4], &[Device::flex(), device()][ring.rank()]);
        let error = ring.prepare(Sequence::new(2)).unwrap().forward(x.clone(), x.clone(), x);
        let error = error.unwrap_err();
        assert!(matches!(error, Error::Comm(CommError::Mismatch { .. })), "{error}");
        assert!(error.to_string().contains("on GPUs"), "{error}");
    });
}

#[test]
fn an_array_past_the_limit_is_refused_before_it_is_made() {
    let attention = Machine::with_ranks(1).rings()[0].prepare(Sequence::new(1 << 20)).unwrap();
    let x = Tensor::<4>::ones([1; 4], &device()).expand([1, 1, 1 << 20, 1024]);
    let error = attention.forward(x.clone(), x.clone(), x).unwrap_err();
    assert!(matches!(&error, Error::Exhausted(text) if text.contains("limit")), "{error}");
}
