//! Decoding from a cache, against the causal forward pass over the whole sequence.

use comm_core::{Collectives, CommError, Communicator, Reduction, testing::on_each_rank};
use proptest::{collection::vec, option::weighted, prelude::*, sample::select};

use super::{
    api::{Ones, refused},
    array::Array,
    case::{Case, Machine},
    placed::{Order, Placed},
    random::machines,
    reference, seeded,
};
use crate::{
    Attention, CacheConfig, Device, ElementType, Error, Forward, HostBuffer, Inputs, Outcome, Rank,
    Result, Sequence, Side,
    Strategy::{self as Way, AllGather, PassQ, Ring},
    Wanted,
    device::cpu::Isa,
};

#[derive(Clone, Debug)]
pub(super) enum Action {
    Append(Vec<usize>),
    /// Appends so many tokens of NaN to every entry, and truncates them away.
    Draft(usize),
    /// Starts an entry again.
    Reset(usize),
}

/// Each layer's case is the whole of what can be appended.
pub(super) fn decode<D: Device>(
    layers: Vec<Case>,
    config: CacheConfig,
    actions: Vec<Action>,
    machine: Machine,
    device: fn(&Rank) -> D,
) {
    let exact: Vec<_> = layers.iter().map(|case| reference::solve(case).exact).collect();
    let batch = layers[0].q.shape[0];
    on_each_rank(machine.members(), move |rank| {
        let device = device(&rank);
        let mut cache = rank.cache(config.clone().batch(batch)).unwrap();
        for action in &actions {
            let mut before = cache.lengths().to_vec();
            let (counts, real) = match action {
                Action::Append(counts) => (counts.clone(), counts.clone()),
                Action::Draft(count) => (vec![*count; batch], vec![0; batch]),
                Action::Reset(entry) => {
                    before[entry % batch] = 0;
                    cache.truncate(&before).unwrap();
                    continue;
                }
            };
            let attention = cache.append_each(&counts).unwrap();
            let ends: Vec<_> =
                before.iter().zip(&real).map(|(start, count)| start + count).collect();
            // This rank's rows, which are NaN where they are not real.
            let rows = |whole: &Array| {
                let [_, heads, _, columns] = whole.shape;
                let mut own =
                    Array::zeros([batch, heads, attention.own_tokens(Side::Queries), columns]);
                for at @ [entry, head, row] in own.indices() {
                    match attention.positions_in(entry).unwrap()[row] {
                        token if token < ends[entry] => {
                            own.row_mut(at).copy_from_slice(whole.row([entry, head, token]));
                        }
                        _ => own.row_mut(at).fill(f64::NAN),
                    }
                }
                own
            };
            for (case, exact) in layers.iter().zip(&exact) {
                let [q, k, v] = [(&case.q, 0), (&case.k, 1), (&case.v, 2)].map(|(x, input)| {
                    Placed::new(&device, &rows(x), case.dtype, case.orders[input])
                });
                let blank =
                    |like, dtype| Placed::blank(&device, rows(like).shape, dtype, case.orders[3]);
                let (mut out, mut lse) =
                    (blank(&exact.out, case.dtype), blank(&exact.lse, ElementType::F32));
                let inputs = Inputs::new(q.view(), k.view(), v.view());
                let forward = Forward::new(&device, inputs, out.view_mut(), lse.view_mut());
                attention.forward(Forward { scores: case.scores(), ..forward }).unwrap();
                let results = [out.read(), lse.read()];
                let wanted = [(&exact.out, case.dtype), (&exact.lse, ElementType::F32)];
                for (mut got, (exact, dtype)) in results.into_iter().zip(wanted) {
                    let mut exact = rows(exact);
                    for pair in
                        got.values.iter_mut().zip(&mut exact.values).filter(|(_, x)| x.is_nan())
                    {
                        (*pair.0, *pair.1) = (0.0, 0.0);
                    }
                    got.assert_near(&exact, dtype, &format!("after {before:?}, {action:?}"));
                }
            }
            if real != counts {
                cache.truncate(&ends).unwrap();
            }
            assert_eq!(cache.lengths(), ends);
        }
    });
}

fn cpu(rank: &Rank) -> crate::Cpu {
    rank.cpu().clone()
}

#[test]
fn token_by_token_equals_the_causal_forward_pass() {
    for dtype in [ElementType::F32, ElementType::F16, ElementType::BF16] {
        for (ranks, strategy) in (1..=5).flat_map(|ranks| [(ranks, Way::Auto), (ranks, PassQ)]) {
            let layer =
                |seed| Case::random(Sequence::new(45).causal(), [2, 4, 2, 24, 16], dtype, seed);
            let config = CacheConfig::new(2).strategy(strategy);
            let actions = vec![Action::Append(vec![1; 2]); 45];
            decode(vec![layer(1), layer(2)], config, actions, Machine::with_ranks(ranks), cpu);
        }
    }
}

fn actions(batch: usize) -> impl Strategy<Value = Vec<Action>> {
    let count = || select(&[1, 1, 1, 2, 3, 7, 40][..]);
    let ragged = (vec(weighted(0.8, count()), batch - 1), count(), 0..batch);
    let action = prop_oneof![
        4 => count().prop_map(move |count| Action::Append(vec![count; batch])),
        3 => ragged.prop_map(|(others, count, entry)| {
            let mut counts: Vec<_> = others.into_iter().map(Option::unwrap_or_default).collect();
            counts.insert(entry, count);
            Action::Append(counts)
        }),
        2 => count().prop_map(Action::Draft),
        1 => (0..batch).prop_map(Action::Reset),
    ];
    vec(action, 1..=8)
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn any_chunks_lengths_windows_and_truncations_equal_it_too(
        (batch, actions) in (1..=3usize).prop_flat_map(|batch| (Just(batch), actions(batch))),
        window in weighted(0.5, select(&[0, 1, 5, 30][..])),
        strategy in select(&[Way::Auto, Ring, AllGather, PassQ][..]),
        options in any::<bool>(),
        dtype in select(&[ElementType::F32, ElementType::F16, ElementType::BF16][..]),
        machine in machines(),
        orders in [(); 4].map(|()| select(&Order::ALL[..])).boxed(),
    ) {
        let most = |action: &Action| match action {
            Action::Append(counts) => counts.iter().copied().max().unwrap(),
            _ => 0,
        };
        let sequence = Sequence::new(actions.iter().map(most).sum()).causal();
        let sequence = Sequence { window_left: window, ..sequence };
        let mut layers = [[batch, 4, 2, 9, 5], [batch, 1, 1, 16, 16]]
            .map(|sizes| Case { orders, ..Case::random(sequence.clone(), sizes, dtype, 5) });
        if options {
            let options = &mut layers[0].options;
            (options.softcap, options.slopes) = (Some(3.0), Some(vec![0.5, 0.1, 0.02, 0.0]));
            options.sinks = Some(Array::random([1, 1, 1, 4], ElementType::F32, 2));
        }
        let config = window.into_iter().fold(CacheConfig::new(2), CacheConfig::window);
        decode(layers.into(), config.strategy(strategy), actions, machine, cpu);
    }
}

#[test]
fn a_long_cache_gives_the_right_values_and_the_same_bits_on_any_threads() {
    for (dtype, queries, group) in
        [(ElementType::F32, 1, 7), (ElementType::F16, 2, 1), (ElementType::BF16, 7, 3)]
    {
        let sequence = Sequence::new(7000).queries(queries).causal().window(6500);
        let case = Case::random(sequence, [1, 2 * group, 2, 44, 76], dtype, 4);
        for isa in Isa::available() {
            let run =
                |threads| case.run(Machine { isa, threads, ..Machine::with_ranks(1) }.members());
            let results = run(1);
            case.assert_right(&results);
            assert_eq!(run(3).bits(), results.bits());
        }
    }
}

/// A layer's call on ones, with two heads of `size`.
fn call(attention: &Attention, batch: usize, size: usize) -> Result<Outcome<HostBuffer>> {
    Ones::new([batch, 2, attention.own_tokens(Side::Queries), size]).forward(attention)
}

#[test]
fn shards_stay_even_and_a_step_sends_the_same_at_any_length() {
    on_each_rank(Machine::with_ranks(3).members(), |rank| {
        let mut cache = rank.cache(CacheConfig::new(1).strategy(PassQ)).unwrap();
        for chunk in [3001, 1, 2, 4000] {
            call(&cache.append(chunk).unwrap(), 1, 8).unwrap();
            let before = rank.stats();
            call(&cache.append(1).unwrap(), 1, 8).unwrap();
            // The one query sees every key, so a rank's pairs count the keys that it holds.
            let (held, all) =
                ((rank.stats().pairs - before.pairs) as usize / 2, cache.lengths()[0]);
            assert!((all / 3..=all.div_ceil(3)).contains(&held), "{held} of {all}");
            let mut sent = [rank.stats().bytes_sent - before.bytes_sent];
            rank.all_reduce(&mut sent, Reduction::Sum).unwrap();
            assert_eq!(sent, [2u64 * 2 * (8 + 2 + 8) * 4]);
        }
    });
}

#[test]
fn auto_moves_the_keys_for_a_prompt_and_the_query_for_a_token() {
    on_each_rank(Machine::with_ranks(2).members(), |rank| {
        let mut cache = rank.cache(CacheConfig::new(1)).unwrap();
        let steps = [2000, 1].map(|tokens| call(&cache.append(tokens).unwrap(), 1, 64).unwrap());
        assert_eq!(steps.map(|output| output.strategy), [Ring, PassQ]);
    });
}

#[test]
fn misuse_is_refused_by_name_and_ends_nothing() {
    let rank = &Machine::with_ranks(1).members()[0];
    refused(rank.cache(CacheConfig::new(0)), "0 layers");
    refused(rank.cache(CacheConfig::new(1).batch(usize::MAX)), "batch entries, not 1 to");
    refused(rank.cache(CacheConfig::new(1).strategy(Way::Ulysses)), "would copy the whole cache");

    let mut cache = rank.cache(CacheConfig::new(2).window(3).rollback(0)).unwrap();
    refused(cache.append(0), "at least one token");
    refused(cache.append(usize::MAX), "past the limit");
    refused(cache.append_each(&[1, 1]), "2 counts of tokens, but the cache has a batch of 1");
    let first = cache.append(10).unwrap();
    refused(first.positions_in(1), "no entry 1");
    refused(call(&first, 2, 8), "q has a batch of 2, but the cache's step has one of 1");
    let trained = Ones { wanted: Wanted::QKV, ..Ones::new([1, 2, 10, 8]) };
    refused(trained.forward(&first), "a cache is for inference");
    call(&first, 1, 8).unwrap();
    refused(cache.append(1), "only 1 of the cache's 2 layers");
    refused(cache.truncate(&[4]), "all layers have only 0");
    call(&first, 1, 4).unwrap();
    refused(call(&first, 1, 8), "all 2 layers of the cache have had their call");

    let second = cache.append(2).unwrap();
    refused(call(&first, 1, 8), "the cache has changed");
    refused(
        call(&second, 1, 4),
        "k has 2 heads of 4 in f32, but layer 0 of the cache has 2 heads of 8",
    );
    refused(cache.truncate(&[9]), "the window has dropped the keys before 7");
    cache.truncate(&[10]).unwrap();
    refused(call(&second, 1, 8), "the cache has changed");
    assert_eq!(cache.append(1).unwrap().positions(Side::Queries), [10]);
}

#[test]
fn ranks_whose_caches_differ_all_see_both_sides() {
    let errors = on_each_rank(Machine::with_ranks(3).members(), |rank| {
        let mut cache = rank.cache(CacheConfig::new(1)).unwrap();
        call(&cache.append(6).unwrap(), 1, 8).unwrap();
        cache.truncate(&[if rank.rank() == 1 { 4 } else { 6 }]).unwrap();
        call(&cache.append(1).unwrap(), 1, 8).unwrap_err()
    });
    for error in errors {
        assert!(matches!(error, Error::Comm(CommError::Mismatch { .. })), "{error}");
        assert!(
            ["5 keys", "7 keys"].iter().all(|side| error.to_string().contains(side)),
            "{error}"
        );
    }
}
