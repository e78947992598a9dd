//! Bad input, and ranks that disagree or vanish.

use std::{
    thread,
    time::{Duration, Instant},
};

use comm_core::{Collectives, CommError, Communicator, Limits, testing::on_each_rank};

use super::{
    array::Array,
    case::Machine,
    placed::{Order, Placed},
};
use crate::{
    Attention, ElementType, Error, Forward, HostBuffer, Inputs, Layout, Outcome, Rank, Result,
    ScoreOptions, Sequence, Side, Strategy, Wanted, Workload,
};

pub(super) fn alone(sequence: Sequence) -> Result<Attention> {
    Machine::with_ranks(1).members()[0].prepare(sequence)
}

/// A call whose inputs are all ones.
pub(super) struct Ones {
    pub(super) inputs: Inputs<([usize; 4], ElementType)>,
    pub(super) scores: ScoreOptions,
    pub(super) wanted: Wanted,
}

impl Ones {
    pub(super) fn new(shape: [usize; 4]) -> Self {
        let input = (shape, ElementType::F32);
        Self {
            inputs: Inputs::new(input, input, input),
            scores: ScoreOptions::default(),
            wanted: Wanted::NONE,
        }
    }

    pub(super) fn forward(&self, attention: &Attention) -> Result<Outcome<HostBuffer>> {
        let cpu = attention.rank().cpu();
        let ones = |(shape, dtype)| {
            Placed::new(cpu, &Array::zeros(shape).map(|_| 1.0), dtype, Order::Contiguous)
        };
        let (([batch, heads, queries, _], dtype), ([.., columns], _)) =
            (self.inputs.q, self.inputs.v);
        let mut out = ones(([batch, heads, queries, columns], dtype));
        let mut lse = ones(([batch, heads, queries, 1], ElementType::F32));
        let inputs = self.inputs.map(ones);
        let forward =
            Forward::new(cpu, inputs.as_ref().map(Placed::view), out.view_mut(), lse.view_mut());
        attention.forward(Forward { scores: self.scores.clone(), wanted: self.wanted, ..forward })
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
        (eight().workload(Workload::new(8, 4).dtype(ElementType::F64)), "the workload is f64"),
        (eight().chunks(0), "chunks must have at least one token"),
        (eight().left_padding([9]), "left_padding[0] is 9, past the 8 keys"),
        (eight().bidirectional(vec![vec![0..4, 3..5]]), "bidirectional[0][1] is 3..5"),
        (eight().position_ids([[0, 1, 2]]), "position_ids has 3 ids, but there are 8 queries"),
        (eight().position_ids([[0; 8]; 2]).key_lengths([8]), "position_ids is for a batch of 2"),
        (eight().token_ranks([0; 7]), "token_ranks has 7 tokens"),
        (eight().token_ranks([1; 8]), "token_ranks[0] is 1, but there are 1 ranks"),
        (eight().layout(Layout::Assigned), "needs token_ranks"),
        (ranges(7, 0..8), "key_ranges has 7 ranges for 8 queries"),
        (ranges(8, 0..9), "key_ranges[0][0] is 0..9"),
        (ranges(8, high..low), "key_ranges[0][0] is 5..2"),
    ] {
        refused(alone(sequence), text);
    }
}

#[test]
fn bad_inputs_are_refused_by_name_and_end_nothing() {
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
        let [q, k, v] = shapes.map(|shape| (shape, ElementType::F32));
        refused(Ones { inputs: Inputs::new(q, k, v), ..Ones::new(good) }.forward(&attention), text);
    }
    let with = |change: fn(&mut Ones)| {
        let mut call = Ones::new(good);
        change(&mut call);
        call.forward(&attention)
    };
    refused(with(|call| call.inputs.k.1 = ElementType::F16), "k is f16, but q is f32");
    refused(with(|call| call.inputs.q.1 = ElementType::I32), "q is i32, not f32, f16 or bf16");
    refused(with(|call| call.scores.scale = Some(f32::NAN)), "scale is NaN");
    refused(with(|call| call.scores.softcap = Some(0.0)), "the softcap is 0");
    refused(with(|call| call.scores.dropout = 1.0), "dropout is 1");
    refused(
        with(|call| call.scores.alibi_slopes = Some(vec![0.5])),
        "alibi_slopes has 1 slopes for the 8 heads",
    );
    refused(with(|call| call.scores.sinks = Some(vec![0.0; 3])), "sinks has 3 logits");
    refused(
        with(|call| call.inputs.bias = Some(call.inputs.q)),
        "bias has shape [2, 8, 5, 4], which does not broadcast to [2, 8, 5, 5]",
    );
    refused(
        with(|call| call.inputs.visible = Some((call.inputs.q.0, ElementType::Bool))),
        "visible has shape [2, 8, 5, 4]",
    );
    refused(with(|call| call.wanted.bias = true), "bias");
    refused(attention.slices(Side::Queries, &good, 4), "has no axis 4");
    refused(attention.slices(Side::Queries, &good, 1), "does not hold the 5 tokens");
    let gather = |axis| attention.gather(Side::Queries, &[0; 3], ElementType::U8, &good, axis);
    refused(gather(1), "does not hold the 5 tokens");
    refused(gather(2), "3 bytes are not a tensor of u8 [2, 8, 5, 4]");
    with(|_| ()).unwrap();
}

#[test]
fn pass_q_refuses_gradients_on_every_rank_and_ends_nothing() {
    on_each_rank(Machine::with_ranks(3).members(), |rank| {
        let attention = rank.prepare(Sequence::new(6).strategy(Strategy::PassQ)).unwrap();
        let call = |wanted| Ones { wanted, ..Ones::new([1, 2, 2, 4]) }.forward(&attention);
        refused(call(Wanted::QKV), "the pass-q strategy is for inference and has no gradients");
        call(Wanted::NONE).unwrap();
    });
}

/// Each rank's error, where rank 2 of 4 departs from the plain call.
fn errors_if_one_rank(odd: fn(Sequence, &mut Ones) -> Sequence) -> Vec<Error> {
    on_each_rank(Machine::with_ranks(4).members(), move |rank| {
        // The window is so short that no rank needs another's keys.
        let (mut sequence, mut call) = (Sequence::new(8).window(0), Ones::new([1, 2, 2, 4]));
        if rank.rank() == 2 {
            sequence = odd(sequence, &mut call);
        }
        call.forward(&rank.prepare(sequence).unwrap()).unwrap_err()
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
    all_show(errors_if_one_rank(|s, _| s.causal()), ["8 keys, causal", "8 keys, window"]);
    all_show(errors_if_one_rank(|s, _| s.layout(Layout::Striped)), ["striped", "contiguous"]);
    all_show(
        errors_if_one_rank(|s, _| s.documents([0, 8])),
        ["cu_seqlens #", "right 0, contiguous"],
    );
    all_show(errors_if_one_rank(|s, _| s.strategy(Strategy::Ulysses)), ["ulysses)", "ring)"]);
    all_show(
        errors_if_one_rank(|s, _| s.first_tokens(1)),
        ["first_tokens 1", "right 0, contiguous"],
    );
    all_show(
        errors_if_one_rank(|s, _| s.token_ranks([0, 1, 2, 3, 0, 1, 2, 3])),
        ["assigned #", "contiguous"],
    );
    let more_heads = errors_if_one_rank(|sequence, call| {
        *call = Ones::new([1, 3, 2, 4]);
        sequence
    });
    all_show(more_heads, ["3 heads of 4", "2 heads of 4"]);
    let scaled = errors_if_one_rank(|sequence, call| {
        call.scores.scale = Some(0.25);
        sequence
    });
    all_show(scaled, ["scale 0.25", "scale 0.5"]);
    let dropping = errors_if_one_rank(|sequence, call| {
        (call.scores.dropout, call.scores.seed) = (0.5, Some(3));
        sequence
    });
    all_show(dropping, ["dropout 0.5 with seed 3", "scale 0.5 ("]);
    let training = errors_if_one_rank(|sequence, call| {
        call.wanted.v = true;
        sequence
    });
    all_show(training, ["gradients for [v]", "scale 0.5 ("]);
}

#[test]
fn bad_input_on_one_rank_leaves_none_waiting() {
    let errors = errors_if_one_rank(|sequence, call| {
        *call = Ones::new([1, 2, 8, 4]);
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
            on_each_rank(Machine::with_ranks(4).members(), move |rank| {
                let attention = rank.prepare(Sequence::new(8)).unwrap();
                if failing.contains(&rank.rank()) {
                    rank.refuse(failure("the cause".into()));
                }
                let error = Ones::new([1, 1, 2, 4]).forward(&attention).unwrap_err();
                assert!(error.to_string().contains("the cause"), "{error}");
            });
        }
    }
}

#[test]
fn a_rank_waits_past_the_deadline_only_for_one_that_computes() {
    let mut limits = Limits::default();
    limits.deadline = Duration::from_secs(1);
    for computes in [true, false] {
        let members = Rank::builder().limits(limits).build_local(2).unwrap();
        let outcomes = on_each_rank(members, move |rank| {
            let own = rank.split(rank.rank() as u64, 0).unwrap();
            let own = Rank::builder().communicator(&own).build().unwrap();
            let attention = own.prepare(Sequence::new(64)).unwrap();
            let start = Instant::now();
            while rank.rank() == 1 && start.elapsed() < 3 * limits.deadline {
                if computes {
                    Ones::new([1, 1, 64, 8]).forward(&attention).unwrap();
                }
                thread::sleep(Duration::from_millis(10));
            }
            rank.barrier()
        });
        assert_eq!(outcomes[0].is_ok(), computes, "{outcomes:?}");
    }
}
