//! The public calls: views, sharding, bad input, and ranks that disagree or vanish.

use std::{
    thread,
    time::{Duration, Instant},
};

use burn::{
    module::{Param, ParamId},
    tensor::{Bool, DType, Device, Int, Tensor},
};
use comm_core::{Collectives, CommError, Communicator, Limits, conformance::on_each_rank};

use super::{array::Array, case::Machine};
use crate::{
    Attention, Error, Layout, Result, RingAttention, Scores, SelfAttentionConfig, Sequence,
    Strategy, Workload,
    kernel::Precision,
    processor::{Host, Processor},
};

fn alone(sequence: Sequence) -> Result<Attention> {
    Machine::with_ranks(1).rings()[0].prepare(sequence)
}

fn random(shape: [usize; 4]) -> Tensor<4> {
    Array::random(shape, DType::F32, 3).tensor(DType::F32)
}

#[test]
fn views_give_the_bits_of_copies() {
    let attention = alone(Sequence::new(9).causal()).unwrap();
    let views = [
        random([2, 9, 3, 8]).swap_dims(1, 2),
        random([2, 3, 8, 9]).swap_dims(2, 3),
        random([2, 3, 12, 10]).narrow(2, 2, 9).narrow(3, 1, 8),
        random([4, 3, 9, 8]).narrow(0, 1, 2),
        random([2, 3, 9, 8]).flip([2]),
        random([2, 1, 9, 8]).expand([2, 3, 9, 8]),
    ];
    for view in views {
        let copy = Array::of(view.clone()).tensor(DType::F32);
        let [of_view, of_copy] =
            [view, copy].map(|x| Array::of(attention.forward(x.clone(), x.clone(), x).unwrap()));
        assert_eq!(of_view.bits(), of_copy.bits());
    }
}

#[test]
fn contiguous_tensors_are_not_copied() {
    let whole = random([4, 3, 9, 8]);
    let [all, again, part] = [whole.clone(), whole.clone(), whole.narrow(0, 1, 2)]
        .map(|x| Host.rows("x", x.into_dispatch(), Precision::F32).unwrap());
    assert_eq!([again.memory.as_ptr(), part.memory.as_ptr()], [all.memory.as_ptr(); 2]);
    assert_eq!(part.offset, 3 * 9 * 8 * 4);
}

#[test]
fn any_kind_of_tensor_shards_by_position_and_gathers_back() {
    let check = |(ring, layout): (RingAttention, Layout)| {
        let attention = ring.prepare(Sequence::new(2).queries(7).layout(layout)).unwrap();
        let ids = Tensor::<1, Int>::arange(0..7, &Device::flex());
        let own = attention.shard(ids.clone(), 0).unwrap();
        let positions: Vec<_> = own.to_data().iter::<i64>().map(|id| id as usize).collect();
        assert_eq!(positions, attention.positions());
        assert_eq!(attention.gather(own, 0).unwrap().to_data(), ids.to_data());

        let flags = Tensor::<2, Bool>::from_data([[true, false], [false, false]], &Device::flex());
        let own = attention.shard_keys(flags.clone(), 1).unwrap();
        assert_eq!(own.dims(), [2, attention.key_positions().len()]);
        assert_eq!(attention.gather_keys(own, 1).unwrap().to_data(), flags.to_data());

        let even = ids.remainder_scalar(2).equal_elem(0);
        let own = attention.shard(even.clone(), 0).unwrap();
        assert_eq!(attention.gather(own, 0).unwrap().to_data(), even.to_data());
    };
    for layout in Layout::FIXED {
        let rings = Machine::with_ranks(3).rings().into_iter();
        on_each_rank(rings.map(|ring| (ring, layout)).collect(), check);
    }
}

#[track_caller]
pub(super) fn refused<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    match result {
        Err(Error::InvalidInput(message)) => assert!(message.contains(text), "{message}"),
        other => panic!("{other:?} is not a refusal with {text:?}"),
    }
}

#[test]
fn bad_options_are_refused_by_name() {
    let eight = || Sequence::new(8);
    let ranges =
        |count, range: std::ops::Range<usize>| eight().key_ranges(vec![vec![range; count]]);
    let (high, low) = (5, 2);
    for (sequence, text) in [
        (Sequence::new(usize::MAX), "past the limit of 268435456"),
        (eight().documents([0, 5, 3, 8]), "cu_seqlens[2] falls from 5 to 3"),
        (eight().documents([0, 9]), "cu_seqlens ends at 9, past the 8 queries"),
        (eight().queries(9).documents([0, 9]), "cu_seqlens ends at 9, past the 8 keys"),
        (eight().documents([]), "cu_seqlens is empty"),
        (eight().key_documents([0, 8]), "cu_seqlens_k is given without cu_seqlens"),
        (eight().documents([0, 8]).key_documents([0, 4, 8]), "cu_seqlens_k has 3 boundaries"),
        (eight().documents([0, 8]).query_offset([0]), "query_offset cannot be given with"),
        (eight().key_lengths([8, 9]), "key_lengths[1] is 9, past the 8 keys"),
        (eight().key_lengths([8, 8]).query_offset([0]), "query_offset is for a batch of 1"),
        (eight().workload(Workload::new(8, 4).kv_heads(3)), "3 heads, which does not divide"),
        (eight().workload(Workload::new(8, 4).dtype(DType::F64)), "the workload is f64"),
        (ranges(7, 0..8), "key_ranges has 7 ranges for 8 queries"),
        (ranges(8, 0..9), "key_ranges[0][0] is 0..9"),
        (ranges(8, high..low), "key_ranges[0][0] is 5..2"),
    ] {
        refused(alone(sequence), text);
    }
}

#[test]
fn bad_tensors_are_refused_by_name_and_end_nothing() {
    let attention = alone(Sequence::new(5).key_lengths([5, 4])).unwrap();
    let good = [2, 8, 5, 4];
    for (shapes, text) in [
        (
            [good, [2, 3, 5, 4], [2, 3, 5, 4]],
            "k has 3 heads, which does not divide the 8 heads of q",
        ),
        ([good, good, [2, 4, 5, 4]], "v has 4 heads, but k has 8"),
        ([good, good, [1, 8, 5, 4]], "v has a batch of 1, but q has one of 2"),
        ([good, good, [2, 8, 6, 4]], "v has 6 tokens, but k has 5"),
        ([good, [2, 8, 5, 3], good], "k has a head size of 3, but q has one of 4"),
        ([good, good, [2, 8, 5, 1025]], "v has a head size of 1025"),
        ([[2, 8, 6, 4], good, good], "q has 6 tokens on axis 2, but rank 0 holds 5"),
        ([[1, 8, 5, 4]; 3], "key_lengths is for a batch of 2, but q has a batch of 1"),
    ] {
        let [q, k, v] = shapes.map(random);
        refused(attention.forward(q, k, v), text);
    }
    let x = || random(good);
    refused(attention.forward(x(), x().cast(DType::F16), x()), "k is f16, but q is f32");
    refused(attention.forward(x().cast(DType::F64), x(), x()), "q is f64, not f32, f16 or bf16");
    refused(attention.forward_with(x(), x(), x(), &Scores::new().scale(f32::NAN)), "scale is NaN");
    let with = |scores: Scores| attention.forward_with(x(), x(), x(), &scores);
    refused(with(Scores::new().softcap(0.0)), "the softcap is 0");
    refused(with(Scores::new().dropout(1.0)), "dropout is 1");
    refused(with(Scores::new().alibi([0.5])), "alibi_slopes has 1 slopes for the 8 heads");
    refused(with(Scores::new().sinks(random([1, 1, 1, 3]).flatten(0, 3))), "sinks has 3 logits");
    refused(
        with(Scores::new().bias(x())),
        "bias has shape [2, 8, 5, 4], which does not broadcast to [2, 8, 5, 5]",
    );
    refused(with(Scores::new().visible(x().greater_elem(0))), "visible has shape [2, 8, 5, 4]");
    refused(attention.shard(x(), 4), "has no axis 4");
    refused(attention.shard(x(), 1), "does not hold the 5 tokens");
    refused(attention.gather(x(), 1), "does not hold the 5 tokens");
    assert_eq!(attention.forward(x(), x(), x()).unwrap().dims(), good);
}

#[test]
fn pass_q_refuses_gradients_on_every_rank_and_ends_nothing() {
    on_each_rank(Machine::with_ranks(3).rings(), |ring| {
        let attention = ring.prepare(Sequence::new(6).strategy(Strategy::PassQ)).unwrap();
        let x = random([1, 2, 2, 4]);
        let tracked = x.clone().autodiff().require_grad();
        let text = "the pass-q strategy is for inference and has no gradients";
        refused(attention.forward(tracked.clone(), tracked.clone(), tracked), text);
        assert_eq!(attention.forward(x.clone(), x.clone(), x).unwrap().dims(), [1, 2, 2, 4]);
    });
}

/// Each rank's error, where rank 2 of 4 departs from the plain call.
fn errors_if_one_rank(odd: fn(Sequence, &mut [usize; 4], &mut Scores) -> Sequence) -> Vec<Error> {
    on_each_rank(Machine::with_ranks(4).rings(), move |ring| {
        // The window is so short that no rank needs another's keys.
        let (mut sequence, mut shape, mut scores) =
            (Sequence::new(8).window(0), [1, 2, 2, 4], Scores::new());
        if ring.rank() == 2 {
            sequence = odd(sequence, &mut shape, &mut scores);
        }
        let x = random(shape);
        ring.prepare(sequence).unwrap().forward_with(x.clone(), x.clone(), x, &scores).unwrap_err()
    })
}

#[test]
fn ranks_that_disagree_all_see_both_sides() {
    let all_show = |errors: Vec<Error>, sides: [&str; 2]| {
        for error in errors {
            assert!(matches!(error, Error::Comm(CommError::Mismatch { .. })), "{error}");
            assert!(sides.iter().all(|side| error.to_string().contains(side)), "{error}");
        }
    };
    all_show(errors_if_one_rank(|s, _, _| s.causal()), ["8 keys, causal", "8 keys, window"]);
    all_show(errors_if_one_rank(|s, _, _| s.layout(Layout::Striped)), ["striped", "contiguous"]);
    all_show(
        errors_if_one_rank(|s, _, _| s.documents([0, 8])),
        ["cu_seqlens #", "right 0, contiguous"],
    );
    all_show(errors_if_one_rank(|s, _, _| s.strategy(Strategy::Ulysses)), ["ulysses)", "ring)"]);
    let more_heads = errors_if_one_rank(|sequence, shape, _| {
        shape[1] = 3;
        sequence
    });
    all_show(more_heads, ["3 heads of 4", "2 heads of 4"]);
    let scaled = errors_if_one_rank(|sequence, _, scores| {
        *scores = Scores::new().scale(0.25);
        sequence
    });
    all_show(scaled, ["scale 0.25", "scale 0.5"]);
    let dropping = errors_if_one_rank(|sequence, _, scores| {
        *scores = Scores::new().dropout(0.5).seed(3);
        sequence
    });
    all_show(dropping, ["dropout 0.5 with seed 3", "scale 0.5 ("]);
}

#[test]
fn bad_input_on_one_rank_leaves_none_waiting() {
    let errors = errors_if_one_rank(|sequence, shape, _| {
        shape[2] = 8;
        sequence
    });
    for (rank, error) in errors.iter().enumerate() {
        let text = if rank == 2 { "rank 2 holds 2 of the 8" } else { "a call with invalid input" };
        assert!(error.to_string().contains(text), "{error}");
    }
}

#[test]
fn a_rank_that_fails_before_the_agreement_ends_the_job_and_says_why() {
    for failure in [Error::Device, Error::Exhausted] {
        for failing in [2..3, 0..4] {
            on_each_rank(Machine::with_ranks(4).rings(), move |ring| {
                let (attention, x) =
                    (ring.prepare(Sequence::new(8)).unwrap(), random([1, 1, 2, 4]));
                if failing.contains(&ring.rank()) {
                    ring.ring.refuse(failure("the cause".into()));
                }
                let error = attention.forward(x.clone(), x.clone(), x).unwrap_err();
                assert!(error.to_string().contains("the cause"), "{error}");
            });
        }
    }
}

#[test]
fn a_panic_that_is_caught_above_a_call_ends_the_job() {
    let rings = on_each_rank(Machine::with_ranks(2).rings(), |ring| {
        let rank = ring.rank();
        // The weights are drawn on first use, which is within the call.
        let draw = move |device: &Device, _| {
            assert_eq!(rank, 0, "on purpose");
            Tensor::ones([2, 2], device)
        };
        let mut layer = SelfAttentionConfig::new(2, 1).init(&Device::flex()).unwrap();
        layer.key.weight =
            Param::uninitialized(ParamId::new(), draw, Device::flex(), false, [2, 2].into());
        let attention = ring.prepare(Sequence::new(2)).unwrap();
        let call = || layer.forward(Tensor::ones([1, 1, 2], &Device::flex()), &attention);
        match std::panic::catch_unwind(std::panic::AssertUnwindSafe(call)) {
            Ok(outcome) => {
                let error = outcome.unwrap_err();
                assert!(
                    matches!(error, Error::Comm(CommError::Aborted { peer: 1, .. })),
                    "{error}"
                );
            }
            Err(_) => assert_eq!(rank, 1),
        }
        // The rank that panicked stays in the job.
        ring
    });
    assert!(rings.iter().all(|ring| ring.barrier().is_err()));
}

#[test]
fn a_rank_waits_past_the_deadline_only_for_one_that_computes() {
    let mut limits = Limits::default();
    limits.deadline = Duration::from_secs(1);
    for computes in [true, false] {
        let rings = RingAttention::builder().limits(limits).build_local(2).unwrap();
        let outcomes = on_each_rank(rings, move |ring| {
            let own = ring.split(ring.rank() as u64, 0).unwrap();
            let own = RingAttention::builder().communicator(&own).build().unwrap();
            let (attention, x) = (own.prepare(Sequence::new(64)).unwrap(), random([1, 1, 64, 8]));
            let start = Instant::now();
            while ring.rank() == 1 && start.elapsed() < 3 * limits.deadline {
                if computes {
                    attention.forward(x.clone(), x.clone(), x.clone()).unwrap();
                }
                thread::sleep(Duration::from_millis(10));
            }
            ring.barrier()
        });
        assert_eq!(outcomes[0].is_ok(), computes, "{outcomes:?}");
    }
}
