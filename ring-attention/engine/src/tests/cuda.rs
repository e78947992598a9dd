//! The CUDA kernels for compute capability 8.0 and later, on a card or under `cargo xtask simulate`.
//!
//! Those in [`short`] are the ones that CI runs.

use proptest::{prelude::*, sample::select, strategy::Strategy as _};

use super::{
    array::Array,
    case::{Case, Machine, Results, Training},
    edges::means,
    gpu_suite::{Suite, causal, declare, every_option, rising},
    numbers,
    placed::Order,
    random::{assert_poison_stays_hidden_on, cases, machines},
    seeded,
    server::Setup,
};
use crate::{
    Cuda, ElementType,
    ElementType::{BF16, F16, F32},
    Pattern, Quantization, Rank, Sequence, Strategy,
};

const SUITE: Suite<Cuda> =
    Suite { open: |rank| tuned(rank, ""), kernels: [(BF16, 64), (F16, 20), (F32, 32)] };

declare!(SUITE, ignore = "needs an NVIDIA GPU or the simulator");

/// On a whole card, all these small jobs would split their sweeps.
fn tuned(rank: &Rank, tuning: &str) -> Cuda {
    rank.cuda(0).unwrap().with_tuning(&format!("hopper=0,multiprocessors=2,{tuning}")).unwrap()
}

/// Runs the case with some `tuning`, and returns its results once they are known to be right.
#[track_caller]
fn right_with(tuning: &str, case: &Case, ranks: usize) -> Results {
    let (case, tuning) = (SUITE.on_gpu(case.clone()), tuning.to_owned());
    let device = move |rank: &Rank| tuned(rank, &tuning);
    let results = case.run_on(Machine::with_ranks(ranks).members(), device).swap_remove(0).results;
    case.assert_right(&results);
    results
}

/// The job whose machine code `cargo xtask kernel-gate` judges. It has whole tiles, partial ones, and a
/// ragged end.
fn typical(head: usize) -> Case {
    causal(200, [1, 2, 1, head, head], BF16).trained()
}

fn serving(dtype: ElementType, quantization: Option<Quantization>, columns: [usize; 2]) -> Setup {
    Setup { dtype, weights: dtype, quantization, columns, ..Setup::plain(&[Some((40, 3))]) }
}

mod short {
    use super::*;

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn heads_of_64_are_right() {
        right_with("", &typical(64), 1);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn heads_of_128_are_right() {
        right_with("", &typical(128), 1);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn a_ring_merges_its_blocks_and_hides_what_is_not_finite() {
        let case = SUITE.on_gpu(typical(64));
        right_with("", &case, 2);
        let run = |case: &Case| SUITE.run(case, Machine::with_ranks(2));
        assert_poison_stays_hidden_on(&case, 170, f64::INFINITY, run);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn every_option_works_in_f32_with_odd_heads() {
        let case = Case { options: every_option(40), ..causal(40, [2, 4, 2, 5, 7], F32) };
        let sequence = case.sequence.clone().window(9).first_tokens(2);
        right_with("", &Case { sequence, ..case }.trained(), 1);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn decoding_splits_the_keys_and_merges_across_ranks() {
        let step = Sequence::new(1300).queries(2).causal().key_lengths([1300, 70]);
        let mut case = Case::random(step.strategy(Strategy::PassQ), [2, 4, 1, 32, 32], F16, 1);
        case.options.sinks = Some(Array::random([1, 1, 1, 4], F32, 2));
        right_with("multiprocessors=100", &case, 2);
    }

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn packed_steps_read_pages_of_8_bit_rows() {
        SUITE.serve(serving(F16, Some(Quantization::Int8), [32, 32]), 1);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn pages_serve_in_sixteen_bits() {
    SUITE.serve(Setup { positional: true, ..serving(BF16, None, [64, 64]) }, 2);
    SUITE.serve(serving(BF16, Some(Quantization::Fp8), [21, 264]), 1);
    let small = Suite { open: |rank| tuned(rank, "shared_memory=1024"), ..SUITE };
    small.serve(serving(F16, Some(Quantization::Int8), [12, 8]), 1);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn every_tile_size_of_the_sweep_is_right() {
    let case = causal(200, [1, 2, 1, 64, 64], BF16).trained();
    for tuning in [
        "mma_forward_warps=8,mma_forward_warp_rows=16,mma_backward_warps=4,mma_backward_stages=1",
        "mma_forward_keys=128,mma_backward_queries=64",
        "mma_forward_warps=1,mma_forward_keys=16,mma_backward_warps=1,mma_backward_queries=16",
    ] {
        right_with(tuning, &case, 1);
    }
    let step = Case::random(Sequence::new(700).queries(1), [1, 2, 1, 64, 64], BF16, 1);
    for tuning in ["mma_decode_warps=8", "mma_decode_warps=1,mma_decode_warp_keys=64"] {
        right_with(tuning, &step, 1);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_few_long_sweeps_are_split_to_fill_the_card() {
    let sequence = Sequence::new(1500).queries(70).causal().strategy(Strategy::Ring);
    let case = Case::random(sequence, [1, 2, 1, 16, 16], BF16, 1).trained();
    right_with("multiprocessors=100", &case, 2);
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn tiles_that_cannot_be_are_refused_by_name() {
    let case = causal(200, [1, 1, 1, 256, 256], F32);
    for (tuning, cause) in [
        (
            "mma_forward_keys=48",
            "mma_forward_keys is 48, but must be a power of two from 16 to 128",
        ),
        ("mma_forward_keys=128,mma_forward_warps=8", "bytes of shared memory"),
    ] {
        let rank = Machine::with_ranks(1).members().remove(0);
        let attention = rank.prepare(case.sequence.clone()).unwrap();
        let error = case.shard(&tuned(&rank, tuning), &attention).forward().unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

/// The limits are those of compute capability 8.6, and one so small that no tile fits.
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn any_head_fits_any_shared_memory() {
    for (sizes, dtype) in [([128, 128], BF16), ([576, 512], BF16), ([1024, 1024], F32)] {
        let case = causal(40, [1, 2, 1, sizes[0], sizes[1]], dtype).trained();
        right_with("shared_memory=101376", &case, 2);
    }
    for dtype in [F16, F32] {
        let case = SUITE.on_gpu(rising([1, 1, 1, 72, 35], dtype));
        right_with("shared_memory=4096", &case, 1);
        let device = |rank: &Rank| tuned(rank, "shared_memory=4096");
        let run =
            |case: &Case| case.run_on(Machine::with_ranks(1).members(), device).remove(0).results;
        assert_poison_stays_hidden_on(&case, 70, f64::NAN, run);
    }
}

/// The simulator shuffles its blocks and warps anew for each launch. Small tiles give each sum many
/// writers, and sweeps that are long enough to be cut.
#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn sums_have_a_fixed_order_unless_that_is_given_up() {
    const SMALL: &str = "multiprocessors=100,mma_backward_warps=2,mma_backward_queries=16";
    let blocks = Pattern::blocks(60, (0..5).map(|row| vec![row / 2, 4 - row % 2])).unwrap();
    let all = Sequence::new(300).strategy(Strategy::Ring);
    for sequence in
        [all.clone().causal(), all.clone().causal().window(50).first_tokens(3), all.pattern(blocks)]
    {
        let case = SUITE.on_gpu(Case::random(sequence, [1, 4, 1, 16, 16], F32, 1).trained());
        assert!(right_with(SMALL, &case, 1).bits() == right_with(SMALL, &case, 1).bits());
        let device = |rank: &Rank| tuned(rank, SMALL).with_deterministic(false);
        case.assert_right(&case.run_on(Machine::with_ranks(1).members(), device)[0].results);
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_order_of_memory_changes_no_bit() {
    for (dtype, head) in SUITE.kernels {
        let case = causal(100, [2, 2, 1, head, head], dtype).trained();
        let plain = right_with("", &case, 2).bits();
        for order in Order::ALL {
            let case = Case { orders: [order; 4], ..case.clone() };
            assert!(
                SUITE.run(&case, Machine::with_ranks(2)).bits() == plain,
                "{dtype} in {order:?}"
            );
        }
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn a_hidden_key_changes_no_bit_of_a_random_job() {
    let config = ProptestConfig { max_shrink_iters: 0, ..seeded(6) };
    let cases = cases().prop_filter("no keys", |case| case.sequence.keys > 0);
    let poisons = select(&[f64::NAN, f64::INFINITY][..]);
    proptest!(config, |(case in cases, machine in machines(), key: usize, poison in poisons)| {
        let key = key % case.sequence.keys;
        assert_poison_stays_hidden_on(&case, key, poison, |case| SUITE.run(case, machine));
    });
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn sums_of_huge_values_do_not_overflow_in_bf16() {
    let mut case = SUITE.on_gpu(typical(64));
    case.v = case.v.map(f64::abs);
    let run = |case: &Case| SUITE.run(case, Machine::with_ranks(1));
    case.assert_right(&numbers::rescaled(&case, [2f64.powi(125), 2f64.powi(-40)], run));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn in_f32_a_key_with_all_the_weight_passes_gradients_to_its_value_alone() {
    let got = right_with("", &numbers::one_hot(F32), 2);
    assert!(got.gradients[..2].iter().flatten().flat_map(|x| &x.values).all(|&x| x == 0.0));
}

#[test]
#[ignore = "needs an NVIDIA GPU or the simulator"]
fn the_gradient_of_a_bias_that_many_queries_share_does_not_drift() {
    const QUERIES: usize = 1 << 15;
    let mut case = means(Sequence::new(3).queries(QUERIES));
    let grad_out = Some(Array::column(&vec![1.0; QUERIES]));
    case.training =
        Some(Training { grad_out, grad_lse: None, wanted: [false, false, false, false, true] });
    case.options.bias = Some(Array::zeros([1, 1, 1, 3]));
    let got = SUITE.run(&case, Machine::with_ranks(1)).gradients[4].take().unwrap();
    let mean = Array::column(&got.values).map(|x| x / QUERIES as f64);
    mean.assert_near(&Array::column(&[-1.0 / 3.0, 0.0, 1.0 / 3.0]), ElementType::F32, "grad_bias");
}
