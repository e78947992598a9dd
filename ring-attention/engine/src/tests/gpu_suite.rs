//! The tests that every kind of GPU must pass.
//!
//! Each head size, dtype and set of options is a kernel to compile, so the cases are few.

use comm_core::testing::on_each_rank;
use proptest::prelude::*;

use super::{
    array::Array,
    cache::{Action, decode},
    case::{Case, Machine, Options, Results},
    edges::means,
    numbers,
    random::{cases, machines},
    reference, seeded,
    server::{Server, Setup},
};
use crate::{CacheConfig, Device, ElementType, Layout, Pattern, Rank, Sequence, Strategy};

/// A kind of GPU.
pub(super) struct Suite<D> {
    pub(super) open: fn(&Rank) -> D,
    /// Dtypes and head sizes that take different paths through its kernels. The last is in f32.
    pub(super) kernels: [(ElementType, usize); 3],
}

/// Declares the tests of a [`Suite`], each with some attributes.
macro_rules! declare {
    ($suite:ident $(, $attribute:meta)?) => {
        $crate::tests::gpu_suite::declare!($suite, [test $(, $attribute)?]:
            random_jobs_match_plain_attention
            sharp_and_tied_logits_have_the_right_gradients
            ties_offsets_hidden_nan_and_limits_give_the_known_results
            huge_values_and_tiny_gradients_are_as_exact_as_others
            every_sweep_sees_the_scores_of_the_forward_pass
            every_option_works_under_every_strategy
            scores_that_keep_rising_scale_the_sums
            wide_heads_of_odd_sizes_work_in_sixteen_bits
            a_pattern_and_the_same_dense_mask_hide_whole_tiles
            a_decode_step_splits_the_keys
            a_cache_decodes_on_the_device
            pages_forks_trees_and_8_bits_serve_on_the_device
            what_a_hidden_key_holds_changes_no_bit
            extreme_scores_and_sizes_work
        );
    };
    ($suite:ident, $attributes:tt: $($name:ident)+) => {
        $($crate::tests::gpu_suite::declare!($suite.$name, $attributes);)+
    };
    ($suite:ident.$name:ident, [$($attribute:meta),+]) => {
        $(#[$attribute])+
        fn $name() {
            $suite.$name();
        }
    };
}
pub(super) use declare;

pub(super) fn causal(tokens: usize, sizes: [usize; 5], dtype: ElementType) -> Case {
    Case::random(Sequence::new(tokens).causal().strategy(Strategy::Ring), sizes, dtype, 1)
}

/// Each key's scores are further from 0 than the last one's.
pub(super) fn rising(sizes: [usize; 5], dtype: ElementType) -> Case {
    let mut case = causal(100, sizes, dtype).trained();
    for at @ [.., key] in case.k.indices() {
        case.k.row_mut(at)[0] = key as f64;
    }
    case
}

/// For a batch of 2 with 4 heads.
pub(super) fn every_option(tokens: usize) -> Options {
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

impl<D: Device> Suite<D> {
    pub(super) fn run(&self, case: &Case, machine: Machine) -> Results {
        case.run_on(machine.members(), self.open).swap_remove(0).results
    }

    /// Matrix units take weights in the dtype of the inputs. A dtype that the device lacks becomes f32.
    pub(super) fn on_gpu(&self, case: Case) -> Case {
        let supported = (self.open)(&Machine::with_ranks(1).members()[0]).supports(case.dtype);
        let dtype = if supported { case.dtype } else { ElementType::F32 };
        Case { dtype, weights: dtype, ..case }
    }

    #[track_caller]
    pub(super) fn assert_right(&self, case: Case, machine: Machine) {
        let case = self.on_gpu(case);
        case.assert_right(&self.run(&case, machine));
    }

    pub(super) fn random_jobs_match_plain_attention(&self) {
        let config = ProptestConfig { max_shrink_iters: 0, ..seeded(8) };
        proptest!(config, |(case in cases(), machine in machines())| self.assert_right(case, machine));
    }

    pub(super) fn sharp_and_tied_logits_have_the_right_gradients(&self) {
        let config = ProptestConfig { max_shrink_iters: 0, ..seeded(4) };
        let cases = prop_oneof![numbers::sharp(), numbers::tied()];
        proptest!(config, |(case in cases, machine in machines())| self.assert_right(case, machine));
    }

    pub(super) fn ties_offsets_hidden_nan_and_limits_give_the_known_results(&self) {
        let all = [numbers::ties(), numbers::unrounded(), numbers::hidden_nan(), numbers::limits()];
        for known in all.into_iter().flatten() {
            for ranks in [1, 2] {
                known.assert_right(
                    self.run(&self.on_gpu(known.case.clone()), Machine::with_ranks(ranks)),
                );
            }
        }
    }

    pub(super) fn huge_values_and_tiny_gradients_are_as_exact_as_others(&self) {
        let mut case = self.on_gpu(causal(100, [1, 2, 1, 32, 32], ElementType::F32).trained());
        case.v = case.v.map(f64::abs);
        let run = |case: &Case| self.run(case, Machine::with_ranks(2));
        case.assert_right(&numbers::rescaled(&case, [2f64.powi(125), 2f64.powi(-80)], run));
    }

    /// Fewer queries than a square has rows, and a bias whose gradient is not rounded: each could tempt
    /// one sweep to make its scores in another way than the rest.
    pub(super) fn every_sweep_sees_the_scores_of_the_forward_pass(&self) {
        self.assert_right(numbers::one_hot(ElementType::F32), Machine::with_ranks(2));
        for queries in [2, 32] {
            let sequence = Sequence::new(40).queries(queries);
            let mut case = Case::random(sequence, [1, 1, 1, 16, 16], ElementType::F16, 1).trained();
            (case.options.scale, case.score_error) = (Some(3e7), Some(1e-6));
            case.options.bias = Some(Array::zeros([1, 1, queries, 40]));
            // The gradients of q and k, at this scale, would not fit f16 once they are rounded.
            case.training.as_mut().unwrap().wanted = [false, false, true, false, true];
            self.assert_right(case, Machine::with_ranks(1));
        }
    }

    pub(super) fn every_option_works_under_every_strategy(&self) {
        let options = every_option(75);
        for (dtype, strategies) in
            [(ElementType::F16, &Strategy::FIXED[..]), (ElementType::BF16, &[Strategy::Ring])]
        {
            for &strategy in strategies {
                let mut case =
                    Case { options: options.clone(), ..causal(75, [2, 4, 2, 20, 7], dtype) };
                case.sequence = case.sequence.strategy(strategy).layout(Layout::Zigzag);
                let case = if strategy == Strategy::PassQ { case } else { case.trained() };
                let machine = match strategy {
                    Strategy::Ring => Machine { chunk_bytes: 1, ..Machine::with_ranks(3) },
                    Strategy::Ulysses | Strategy::Hybrid => Machine::with_ranks(4),
                    _ => Machine::with_ranks(2),
                };
                self.assert_right(case, machine);
            }
        }
    }

    pub(super) fn scores_that_keep_rising_scale_the_sums(&self) {
        for (dtype, head) in self.kernels {
            self.assert_right(rising([1, 2, 1, head, head], dtype), Machine::with_ranks(1));
        }
    }

    /// Their sums fit the registers, and from 257 columns up do not.
    pub(super) fn wide_heads_of_odd_sizes_work_in_sixteen_bits(&self) {
        for [head, value] in [[126, 75], [264, 8]] {
            self.assert_right(
                rising([1, 2, 1, head, value], ElementType::F16),
                Machine::with_ranks(2),
            );
        }
    }

    pub(super) fn a_pattern_and_the_same_dense_mask_hide_whole_tiles(&self) {
        let blocks =
            Pattern::blocks(70, [vec![0, 3], vec![], vec![1, 4], vec![0, 2, 4], vec![4]]).unwrap();
        for (dtype, head) in [self.kernels[0], self.kernels[2]] {
            let sequence = Sequence::new(300).strategy(Strategy::Ring);
            let mut dense =
                Case::random(sequence.clone(), [1, 2, 1, head, head], dtype, 1).trained();
            dense.options.max_logits = true;
            let listed = Case { sequence: sequence.pattern(blocks.clone()), ..dense.clone() };
            let sees = |pair: usize| reference::sees(&listed.sequence, 0, pair / 300, pair % 300);
            let values = (0..300 * 300).map(|pair| f64::from(sees(pair))).collect();
            dense.options.visible = Some(Array { shape: [1, 1, 300, 300], values });
            self.assert_right(listed, Machine::with_ranks(2));
            self.assert_right(dense, Machine::with_ranks(1));
        }
        let step = Sequence::new(3000).queries(1).causal().window(1000).first_tokens(4);
        self.assert_right(
            Case::random(step, [1, 2, 1, 32, 32], ElementType::F32, 1),
            Machine::with_ranks(1),
        );
    }

    pub(super) fn a_decode_step_splits_the_keys(&self) {
        let mut case = causal(3000, [2, 2, 1, 32, 32], ElementType::F32);
        case = Case::random(
            case.sequence.queries(1).key_lengths([3000, 700]),
            [2, 2, 1, 32, 32],
            case.dtype,
            1,
        );
        self.assert_right(case.clone(), Machine::with_ranks(1));
        case.options.sinks = Some(Array::random([1, 1, 1, 2], ElementType::F32, 2));
        case.sequence = case.sequence.strategy(Strategy::PassQ);
        self.assert_right(case, Machine::with_ranks(2));
    }

    pub(super) fn a_cache_decodes_on_the_device(&self) {
        let layer = self.on_gpu(causal(40, [2, 2, 1, 32, 32], ElementType::F32));
        let steps = [[30, 19], [1, 1], [1, 0]].map(|counts| Action::Append(counts.into()));
        let actions = [&steps[..], &[Action::Draft(3)], &steps[1..]].concat();
        let config = CacheConfig::new(1);
        decode(vec![layer], config, actions, Machine::with_ranks(3), self.open);
    }

    /// Takes a cache through a server's random actions.
    pub(super) fn serve(&self, setup: Setup, ranks: usize) {
        let open = self.open;
        on_each_rank(Machine::with_ranks(ranks).members(), move |rank| {
            let mut server = Server::new(&rank, open(&rank), setup.clone());
            server.run(30);
            let done = &server.done;
            assert!(["copy", "fork", "keep"].iter().all(|it| done.contains_key(it)), "{done:?}");
        });
    }

    pub(super) fn pages_forks_trees_and_8_bits_serve_on_the_device(&self) {
        use crate::Quantization::{Fp8, Int8};
        for (ranks, quantization, columns) in
            [(2, None, 32), (2, Some(Int8), 32), (1, Some(Fp8), 6)]
        {
            let plain = Setup::plain(&[None, Some((10, 3))]);
            self.serve(
                Setup { quantization, columns: [columns; 2], positional: columns < 32, ..plain },
                ranks,
            );
        }
    }

    pub(super) fn what_a_hidden_key_holds_changes_no_bit(&self) {
        for (dtype, head) in self.kernels {
            let case = self.on_gpu(causal(100, [1, 2, 1, head, head], dtype).trained());
            let mut poisoned = case.clone();
            poisoned.k.row_mut([0, 0, 70]).fill(f64::NAN);
            poisoned.v.row_mut([0, 0, 41])[3] = f64::INFINITY;
            let [clean, again, got] =
                [&case, &case, &poisoned].map(|case| self.run(case, Machine::with_ranks(2)));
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

    pub(super) fn extreme_scores_and_sizes_work(&self) {
        let (lowest, highest) = (f64::from(f32::MIN), f64::from(f32::MAX));
        for logits in [[0.0, 200.0], [lowest, lowest], [lowest, highest], [highest, highest]] {
            let (q, k) = (Array::column(&[1.0]), Array::column(&logits));
            self.assert_right(
                Case { q, k, ..means(Sequence::new(2).queries(1)) },
                Machine::with_ranks(2),
            );
        }
        for sequence in [Sequence::new(0).queries(2), Sequence::new(2).queries(4).causal()] {
            self.assert_right(means(sequence).trained(), Machine::with_ranks(3));
        }
        for sizes in [[1, 2, 1, 1024, 1024], [0, 2, 1, 4, 4]] {
            self.assert_right(causal(20, sizes, ElementType::F32), Machine::with_ranks(2));
        }
    }
}
