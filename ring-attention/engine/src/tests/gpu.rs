//! The GPU kernels, on the default device: a card, or a software driver.
//!
//! Each head size, dtype and set of options is a kernel to compile, so the cases are few.

use std::sync::atomic::Ordering;

use comm_core::{Communicator, testing::on_each_rank};
use cubecl_environment::stream::StreamId;
use proptest::prelude::*;

use super::{
    array::Array,
    cache::{Action, decode},
    case::{Case, Machine, Options, Results},
    edges::means,
    numbers,
    placed::Order,
    random::{cases, machines},
    reference, seeded,
    server::{Server, Setup},
};
use crate::{
    CacheConfig, Device, ElementType, Gpu, Layout, Pattern, Rank, Rates, Sequence, Strategy,
    Workload, device::cubecl::PLANE,
};

/// Dtypes and head sizes. On lavapipe, they keep their sums in fragments, in shared memory, and in plain
/// registers.
const KERNELS: [(ElementType, usize); 3] =
    [(ElementType::F16, 16), (ElementType::F16, 32), (ElementType::F32, 32)];

fn gpu(rank: &Rank) -> Gpu {
    rank.gpu(&cubecl::Device::Wgpu(Default::default())).unwrap()
}

fn run(case: &Case, machine: Machine) -> Results {
    case.run_on(machine.members(), gpu).swap_remove(0).results
}

/// Matrix units take weights in the dtype of the inputs. A dtype that the device lacks becomes f32.
fn on_gpu(case: Case) -> Case {
    let supported = gpu(&Machine::with_ranks(1).members()[0]).supports(case.dtype);
    let dtype = if supported { case.dtype } else { ElementType::F32 };
    Case { dtype, weights: dtype, ..case }
}

#[track_caller]
fn assert_right(case: Case, machine: Machine) {
    let case = on_gpu(case);
    case.assert_right(&run(&case, machine));
}

fn causal(tokens: usize, sizes: [usize; 5], dtype: ElementType) -> Case {
    Case::random(Sequence::new(tokens).causal().strategy(Strategy::Ring), sizes, dtype, 1)
}

/// Each key's scores are further from 0 than the last one's.
fn rising(sizes: [usize; 5], dtype: ElementType) -> Case {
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
            known.assert_right(run(&on_gpu(known.case.clone()), Machine::with_ranks(ranks)));
        }
    }
}

#[test]
fn huge_values_and_tiny_gradients_are_as_exact_as_others() {
    let mut case = on_gpu(causal(100, [1, 2, 1, 32, 32], ElementType::F32).trained());
    case.v = case.v.map(f64::abs);
    let run = |case: &Case| run(case, Machine::with_ranks(2));
    case.assert_right(&numbers::rescaled(&case, [2f64.powi(125), 2f64.powi(-80)], run));
}

/// Fewer queries than a square has rows, and a bias whose gradient is not rounded: each could tempt
/// one sweep to make its scores in another way than the rest.
#[test]
fn every_sweep_sees_the_scores_of_the_forward_pass() {
    assert_right(numbers::one_hot(ElementType::F32), Machine::with_ranks(2));
    for queries in [2, 32] {
        let sequence = Sequence::new(40).queries(queries);
        let mut case = Case::random(sequence, [1, 1, 1, 16, 16], ElementType::F16, 1).trained();
        (case.options.scale, case.score_error) = (Some(3e7), Some(1e-6));
        case.options.bias = Some(Array::zeros([1, 1, queries, 40]));
        // The gradients of q and k, at this scale, would not fit f16 once they are rounded.
        case.training.as_mut().unwrap().wanted = [false, false, true, false, true];
        assert_right(case, Machine::with_ranks(1));
    }
}

#[test]
fn calls_are_planned_with_the_rates_of_their_device() {
    on_each_rank(Machine::with_ranks(2).members(), |rank| {
        // A CPU hides the ring's traffic behind its work. A GPU has too little work for that.
        let sequence = Sequence::new(1024).queries(512).layout(Layout::Contiguous);
        let expected = sequence.clone().workload(Workload::new(8, 32));
        let on_cpu = expected.forecast(&rank.group().hosts(), Rates::CPU).unwrap().strategy;
        let strategy = |rank: &Rank| {
            let case = Case::random(sequence.clone(), [1, 8, 8, 32, 32], ElementType::F32, 1);
            let attention = rank.prepare(sequence.clone()).unwrap();
            case.shard(&gpu(rank), &attention).forward().unwrap().strategy
        };
        assert_eq!((on_cpu, strategy(&rank)), (Strategy::Ring, Strategy::PassQ));
        assert_eq!(strategy(&rank.with_rates(Rates::CPU).unwrap()), Strategy::Ring);
    });
}

/// For a batch of 2 with 4 heads.
fn every_option(tokens: usize) -> Options {
    let dense = |shape, seed| Array::random(shape, ElementType::F32, seed);
    Options {
        softcap: Some(5.0),
        slopes: Some(vec![0.1, 0.2, 0.05, 0.3, 0.0, 0.4, 0.2, 0.1]),
        sinks: Some(dense([1, 1, 1, 4], 1)),
        bias: Some(dense([1, 4, 1, tokens], 2)),
        visible: Some(dense([2, 1, tokens, tokens], 3).map(|x| f64::from(x > -1.0))),
        dropout: 0.3,
        scale: None,
        max_logits: true,
    }
}

/// It is as small as it can be, for drivers that are slow to compile.
#[test]
fn each_kernel_compiles_with_every_option() {
    let case = Case { options: every_option(4), ..causal(4, [2, 4, 4, 4, 4], ElementType::F16) };
    let case = Case { sequence: case.sequence.clone().window(0).first_tokens(1), ..case };
    assert_right(case.trained(), Machine::with_ranks(2));
}

#[test]
fn every_option_works_under_every_strategy() {
    let options = every_option(75);
    for (dtype, strategies) in
        [(ElementType::F16, &Strategy::FIXED[..]), (ElementType::BF16, &[Strategy::Ring])]
    {
        for &strategy in strategies {
            let mut case = Case { options: options.clone(), ..causal(75, [2, 4, 2, 20, 7], dtype) };
            case.sequence = case.sequence.strategy(strategy).layout(Layout::Zigzag);
            let case = if strategy == Strategy::PassQ { case } else { case.trained() };
            let machine = match strategy {
                Strategy::Ring => Machine { chunk_bytes: 1, ..Machine::with_ranks(3) },
                Strategy::Ulysses | Strategy::Hybrid => Machine::with_ranks(4),
                _ => Machine::with_ranks(2),
            };
            assert_right(case, machine);
        }
    }
}

#[test]
fn sixteen_bit_inputs_use_the_matrix_units() {
    let rank = Machine::with_ranks(1).members().remove(0);
    for (dtype, kernel) in [(ElementType::F16, "cmma"), (ElementType::F32, "tiles")] {
        let case = on_gpu(causal(100, [1, 2, 1, 16, 16], dtype));
        let attention = rank.prepare(case.sequence.clone()).unwrap();
        let output = case.shard(&gpu(&rank), &attention).forward().unwrap();
        assert_eq!(output.kernel, kernel);
    }

    // The second weight, e^-2^-13, is 1 in f16. Only weights that are rounded so make these cancel.
    let mut case = on_gpu(Case { dtype: ElementType::F16, ..means(Sequence::new(2).queries(32)) });
    case.q.values.fill(1.0);
    (case.k.values[1], case.v) = (-(2f64.powi(-13)), Array::column(&[1024.0, -1024.0]));
    assert_eq!(reference::solve(&case).exact.out.values[0] as f32, 0.0625);
    assert_eq!(run(&case, Machine::with_ranks(1)).out.values, [0.0; 32]);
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
        assert_right(rising([1, 2, 1, head, value], ElementType::F16), Machine::with_ranks(2));
    }
}

#[test]
fn planes_wider_than_a_square_share_its_rows() {
    for plane in [16, 32] {
        PLANE.store(plane, Ordering::Relaxed);
        assert_right(rising([1, 2, 1, 20, 8], ElementType::F16), Machine::with_ranks(1));
    }
    PLANE.store(0, Ordering::Relaxed);
}

#[test]
fn sweeps_skip_the_gaps_of_a_pattern_and_the_empty_tiles_of_a_dense_mask() {
    let blocks =
        Pattern::blocks(70, [vec![0, 3], vec![], vec![1, 4], vec![0, 2, 4], vec![4]]).unwrap();
    for (dtype, head) in [KERNELS[0], KERNELS[2]] {
        let sequence = Sequence::new(300).strategy(Strategy::Ring);
        let mut dense = Case::random(sequence.clone(), [1, 2, 1, head, head], dtype, 1).trained();
        dense.options.max_logits = true;
        let listed = Case { sequence: sequence.pattern(blocks.clone()), ..dense.clone() };
        let sees = |pair: usize| reference::sees(&listed.sequence, 0, pair / 300, pair % 300);
        let values = (0..300 * 300).map(|pair| f64::from(sees(pair))).collect();
        dense.options.visible = Some(Array { shape: [1, 1, 300, 300], values });
        assert_right(listed, Machine::with_ranks(2));
        assert_right(dense, Machine::with_ranks(1));
    }
    let step = Sequence::new(3000).queries(1).causal().window(1000).first_tokens(4);
    assert_right(
        Case::random(step, [1, 2, 1, 32, 32], ElementType::F32, 1),
        Machine::with_ranks(1),
    );
}

#[test]
fn a_decode_step_splits_the_keys() {
    let mut case = causal(3000, [2, 2, 1, 32, 32], ElementType::F32);
    case = Case::random(
        case.sequence.queries(1).key_lengths([3000, 700]),
        [2, 2, 1, 32, 32],
        case.dtype,
        1,
    );
    assert_right(case.clone(), Machine::with_ranks(1));
    case.options.sinks = Some(Array::random([1, 1, 1, 2], ElementType::F32, 2));
    case.sequence = case.sequence.strategy(Strategy::PassQ);
    assert_right(case, Machine::with_ranks(2));
}

#[test]
fn a_cache_decodes_on_the_device() {
    let layer = on_gpu(causal(40, [2, 2, 1, 32, 32], ElementType::F32));
    let steps = [[30, 19], [1, 1], [1, 0]].map(|counts| Action::Append(counts.into()));
    let actions = [&steps[..], &[Action::Draft(3)], &steps[1..]].concat();
    let config = CacheConfig::new(1);
    decode(vec![layer], config, actions, Machine::with_ranks(3), gpu);
}

#[test]
fn pages_forks_trees_and_8_bits_serve_on_the_device() {
    use crate::Quantization::{Fp8, Int8};
    for (ranks, quantization, columns) in [(2, None, 32), (2, Some(Int8), 32), (1, Some(Fp8), 6)] {
        let setup = Setup::plain(&[None, Some((10, 3))]);
        let setup =
            Setup { quantization, columns: [columns; 2], positional: columns < 32, ..setup };
        on_each_rank(Machine::with_ranks(ranks).members(), move |rank| {
            let mut server = Server::new(&rank, gpu(&rank), setup.clone());
            server.run(30);
            assert!(
                ["copy", "fork", "keep"].iter().all(|it| server.done.contains_key(it)),
                "{:?}",
                server.done
            );
        });
    }
}

#[test]
fn what_a_hidden_key_holds_changes_no_bit() {
    for (dtype, head) in KERNELS {
        let case = on_gpu(causal(100, [1, 2, 1, head, head], dtype).trained());
        let mut poisoned = case.clone();
        poisoned.k.row_mut([0, 0, 70]).fill(f64::NAN);
        poisoned.v.row_mut([0, 0, 41])[3] = f64::INFINITY;
        let [clean, again, got] =
            [&case, &case, &poisoned].map(|case| run(case, Machine::with_ranks(2)));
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
        assert_right(causal(20, sizes, ElementType::F32), Machine::with_ranks(2));
    }
}

#[test]
fn neither_the_order_of_memory_nor_the_stream_changes_a_bit() {
    for (dtype, head) in KERNELS {
        let case = on_gpu(causal(100, [2, 2, 1, head, head], dtype).trained());
        let plain = run(&case, Machine::with_ranks(2)).bits();
        for order in Order::ALL {
            let case = Case { orders: [order; 4], ..case.clone() };
            let other =
                |rank: &Rank| gpu(rank).with_stream(StreamId { value: 1000 + rank.rank() as u64 });
            let got = case.run_on(Machine::with_ranks(2).members(), other).swap_remove(0);
            assert!(got.results.bits() == plain, "{dtype} in {order:?}");
        }
    }
}
