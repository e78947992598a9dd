//! Forecasts, against what ranks really do.

use comm_core::Communicator;
use proptest::prelude::*;

use super::{
    api::refused,
    case::{Case, Machine, Run},
    random::{cases, machines},
    seeded,
};
use crate::{
    ElementType, Forecast, Layout, Rates, Sequence, Side,
    Strategy::{PassQ, Ring},
    Workload,
};

/// Runs the case, and returns the forecast once it has proved right.
fn forecast_and_run(mut case: Case, machine: Machine) -> Forecast {
    let ([batch, heads, _, head_dim], [_, kv_heads, _, value_dim]) = (case.q.shape, case.v.shape);
    let workload = Workload::new(heads, head_dim).batch(batch).kv_heads(kv_heads);
    let workload = workload.value_dim(value_dim).dtype(case.dtype);
    let passes = 1 + u64::from(case.training.is_some());
    case.sequence.workload = Some(if passes == 2 { workload.backward() } else { workload });

    let members = machine.members();
    let forecast = case.sequence.forecast(&members[0].group().hosts(), Rates::CPU).unwrap();
    assert_eq!(members[0].prepare(case.sequence.clone()).unwrap().layout(), forecast.layout);
    assert_eq!(forecast.ranks.len(), machine.ranks);
    let runs = case.run_on(members, |rank| rank.cpu().clone());
    for (Run { strategy, stats: did, .. }, rank) in runs.into_iter().zip(&forecast.ranks) {
        assert_eq!(
            (strategy, did.pairs, did.bytes_sent),
            (forecast.strategy, passes * rank.pairs, rank.bytes_sent)
        );
    }
    forecast
}

proptest! {
    #![proptest_config(seeded(250))]

    #[test]
    fn each_rank_computes_and_sends_exactly_what_was_forecast(mut case in cases(), machine in machines()) {
        (case.options.bias, case.options.visible) = (None, None);
        case.training.iter_mut().for_each(|training| training.wanted = [true; 5]);
        let forecast = forecast_and_run(case, machine);
        prop_assert!(forecast.seconds.is_finite() && forecast.seconds >= 0.0);
        prop_assert!(!forecast.svg().contains("NaN") && !forecast.svg().contains("inf"));
    }
}

proptest! {
    #![proptest_config(seeded(80))]

    #[test]
    fn assigned_shards_of_any_lengths_are_right_and_as_forecast(
        mut case in cases().prop_filter("not square", |case| case.sequence.queries == case.sequence.keys),
        machine in machines(),
        (run, owners) in (1..60usize, proptest::collection::vec(0..8usize, 1..12)),
    ) {
        let owner = |token: usize| owners[token / run % owners.len()] % machine.ranks;
        case.sequence = case.sequence.clone().token_ranks(Vec::from_iter((0..case.sequence.keys).map(owner)));
        let last = machine.members().pop().unwrap().prepare(case.sequence.clone()).unwrap();
        let own = (0..case.sequence.keys).filter(|&token| owner(token) == machine.ranks - 1);
        prop_assert_eq!(last.positions(Side::Keys), Vec::from_iter(own));
        case.assert_right(&case.run(machine.members()));

        (case.options.bias, case.options.visible) = (None, None);
        case.training.iter_mut().for_each(|training| training.wanted = [true; 5]);
        forecast_and_run(case, machine);
    }
}

fn sent(forecast: &Forecast) -> u64 {
    forecast.ranks.iter().map(|rank| rank.bytes_sent).sum()
}

#[test]
fn a_window_under_contiguous_sends_the_least_possible() {
    const SHARD: usize = 100;
    for (first, window, strategy) in [
        (0, 10, Ring),
        (4, 10, Ring),
        (4, 250, Ring),
        (0, 250, Ring),
        (4, 250, crate::Strategy::AllGather),
    ] {
        let sequence = Sequence::new(8 * SHARD).causal().window(window).first_tokens(first);
        let sequence = sequence.layout(Layout::Contiguous).strategy(strategy);
        let case = Case::random(sequence, [1, 2, 1, 4, 4], ElementType::F32, 1);
        // Each rank must get the keys that its first query sees and that it lacks.
        let rows: usize = (0..8).map(|rank| (first + window).min(rank * SHARD)).sum();
        assert_eq!(
            sent(&forecast_and_run(case, Machine::with_ranks(8))),
            rows as u64 * (4 + 4) * 4
        );
    }
}

#[test]
fn pass_q_sends_the_same_for_any_number_of_keys() {
    for keys in [5, 5000] {
        let sequence = Sequence::new(keys).queries(1).strategy(PassQ);
        let case = Case::random(sequence, [1, 4, 2, 8, 8], ElementType::F32, 1);
        // The query reaches four other ranks, and each answers with two statistics and the sums.
        assert_eq!(sent(&forecast_and_run(case, Machine::with_ranks(5))), 4 * 4 * (8 + 2 + 8) * 4);
    }
}

#[test]
fn bad_rates_and_rank_counts_are_refused() {
    let forecast = |ranks, rates| Sequence::new(8).forecast(&vec![0; ranks], rates);
    refused(forecast(0, Rates::CPU), "at least one rank");
    refused(forecast(5000, Rates::CPU), "5000 ranks are past the limit of 4096");
    refused(forecast(2, Rates { flops: 0.0, ..Rates::CPU }), "flops is 0");
    refused(forecast(2, Rates { host_latency: f64::NAN, ..Rates::CPU }), "host_latency is NaN");
}
