//! Sequences that join, fork, branch, move and leave.

use std::collections::BTreeMap;

use comm_core::{CommError, Communicator, testing::on_each_rank};
use proptest::{collection::vec, option::weighted, prelude::*, sample::select};

use super::{
    api::{Ones, refused},
    case::Machine,
    placed::Order,
    random::machines,
    seeded,
    server::{Server, Setup},
};
use crate::{
    Attention, Cache, CacheConfig, ElementType, Error, Forward, Inputs, Quantization, Rank, Result,
    SequenceId, Side,
    Strategy::{self as Way, AllGather, PassQ, Ring},
    Tokens, View, ViewMut, Window,
    device::cpu::Isa,
};

fn serve(setup: Setup, machine: Machine, actions: usize) -> BTreeMap<&'static str, usize> {
    let each = on_each_rank(machine.members(), move |rank| {
        let mut server = Server::new(&rank, rank.cpu().clone(), setup.clone());
        server.run(actions);
        server.done
    });
    assert!(each.iter().all(|done| *done == each[0]), "{each:?}");
    each[0].clone()
}

proptest! {
    #![proptest_config(seeded(60))]

    #[test]
    fn any_operations_give_attention_over_each_sequences_whole_past(
        windows in vec(weighted(0.6, (select(&[0, 3, 20, 70][..]), select(&[0, 0, 2, 40][..]))), 1..=3),
        rollback in select(&[0, 5, 64][..]),
        columns in select(&[[9, 5], [16, 16], [40, 24]][..]),
        dtype in select(&[ElementType::F32, ElementType::F16, ElementType::BF16][..]),
        order in select(&Order::ALL[..]),
        quantization in weighted(0.4, select(&[Quantization::Int8, Quantization::Fp8][..])),
        strategy in select(&[Way::Auto, Ring, AllGather, PassQ][..]),
        budget in weighted(0.4, 2_000..80_000usize),
        (positional, seed) in any::<(bool, u64)>(),
        machine in machines(),
    ) {
        let setup = Setup { windows, rollback, columns, dtype, weights: ElementType::F32, order, quantization, strategy, budget, positional, seed };
        serve(setup, machine, 40);
    }
}

#[test]
fn a_long_run_under_a_budget_meets_every_operation() {
    let setup = Setup::plain(&[None, Some((10, 3))]);
    let setup = Setup { budget: Some(90_000), columns: [8, 8], positional: true, ..setup };
    let done = serve(setup, Machine::with_ranks(2), 400);
    let all = ["abandon", "copy", "fork", "keep", "padded step", "refused", "shorten", "step"];
    assert!(done.keys().eq(all.iter().chain(&["too far back"])), "{done:?}");
}

#[test]
fn int8_rows_in_integers_err_no_more_than_weights_in_f16() {
    for (seed, columns) in (1..).zip([[32, 96], [16, 48], [128, 64]]) {
        let setup = Setup::plain(&[None, Some((20, 2))]);
        let (quantization, weights) = (Some(Quantization::Int8), ElementType::F16);
        let setup = Setup { quantization, weights, columns, seed, positional: seed == 1, ..setup };
        for isa in Isa::available().into_iter().filter(|isa| isa.name().starts_with("avx")) {
            serve(
                setup.clone(),
                Machine { isa, integers: true, ..Machine::with_ranks(seed as usize) },
                40,
            );
        }
    }
}

#[test]
fn the_largest_int8_codes_of_the_largest_head_overflow_no_integer() {
    for isa in Isa::available() {
        let rank =
            Machine { isa, integers: true, ..Machine::with_ranks(1) }.members().swap_remove(0);
        let mut cache = rank.cache(CacheConfig::new(1).quantize(Quantization::Int8)).unwrap();
        let (id, ones) = (cache.load(127).unwrap(), vec![1f32; 127 * 1024]);
        let [past, new] = [127, 1].map(|tokens| View::from_slice(&ones, [1, 1, tokens, 1024]));
        cache.write(rank.cpu(), id, 0, past, past).unwrap();
        let (mut out, mut lse) = ([0f32; 1024], [0f32]);
        let forward = Forward::new(
            rank.cpu(),
            Inputs::new(new, new, new),
            ViewMut::from_slice(&mut out, [1, 1, 1, 1024]),
            ViewMut::from_slice(&mut lse, [1; 4]),
        );
        cache.step([(id, 1)]).unwrap().forward(forward).unwrap();
        assert!((lse[0] - 32.0 - 128f32.ln()).abs() < 1e-4, "{isa:?}: {lse:?}");
        assert!(out.iter().all(|x| (x - 1.0).abs() < 1e-5), "{isa:?}: {}", out[0]);
    }
}

/// What a token takes in the layers of [`call`].
const ROW: usize = 2 * (8 + 8) * 4;

fn call(step: &Attention) -> Result<()> {
    Ones::new([1, 2, step.own_tokens(Side::Queries), 8]).forward(step).map(drop)
}

fn extend(cache: &mut Cache, tokens: &[(SequenceId, usize)]) {
    call(&cache.step(tokens.iter().copied()).unwrap()).unwrap();
}

fn alone() -> Rank {
    Machine::with_ranks(1).members().swap_remove(0)
}

#[test]
fn a_prefill_moves_its_keys_while_the_decodes_beside_it_move_their_queries() {
    let each = on_each_rank(Machine::with_ranks(2).members(), |rank| {
        let setup = Setup { columns: [8, 8], ..Setup::plain(&[None]) };
        Server::new(&rank, rank.cpu().clone(), setup)
            .mixed_step(2000, 300, || rank.stats().bytes_sent)
    });
    // The prefill's keys and values, and for each of two decodes and three drafts a query and a state.
    assert_eq!(each.iter().sum::<u64>(), (299 * ROW + 5 * 4 * (8 + 2 + 8) * 4) as u64);
}

#[test]
fn memory_follows_the_rows_and_forks_share_theirs() {
    on_each_rank(Machine::with_ranks(2).members(), |rank| {
        let mut cache = rank.cache(CacheConfig::new(1)).unwrap();
        let ids = [(); 16].map(|()| cache.add());
        extend(&mut cache, &ids.map(|id| (id, if id == ids[0] { 4160 } else { 64 })));
        let rows = (4160 + 15 * 64) / 2 * ROW;
        assert_eq!(cache.bytes(), rows);
        assert!((rows..=rows + rows / 4).contains(&cache.reserved_bytes()));

        ids[1..].iter().for_each(|&id| cache.remove(id).unwrap());
        cache.shorten(ids[0], 4150).unwrap();
        let (one, forks) = (cache.bytes(), [(); 16].map(|()| cache.fork(ids[0]).unwrap()));
        assert_eq!(cache.bytes(), one);
        extend(&mut cache, &forks.map(|id| (id, 1)));
        assert_eq!(cache.bytes(), one + 16 * 16 * ROW);

        // A pool that has become mostly empty shrinks at the next step.
        forks.into_iter().for_each(|id| cache.remove(id).unwrap());
        cache.shorten(ids[0], 10).unwrap();
        extend(&mut cache, &[(ids[0], 1)]);
        assert_eq!((cache.bytes(), cache.reserved_bytes()), (16 * ROW, 5 * 16 * ROW));
    });
}

#[test]
fn a_window_keeps_its_first_tokens_and_its_rollback_and_no_more() {
    let window = Some(Window::new(64).first_tokens(4));
    let mut cache = alone().cache(CacheConfig::new(1).windows([window]).rollback(32)).unwrap();
    let id = cache.add();
    for _ in 0..1000 {
        extend(&mut cache, &[(id, 1)]);
        assert!(cache.bytes() <= (16 + 64 + 32 + 16) * ROW);
    }
    refused(cache.shorten(id, 999 - 33), "the window has dropped the keys before 903");
    cache.shorten(id, 999 - 32).unwrap();
    assert_eq!(cache.read(id, 0).unwrap().k.shape(), [1, 2, 4 + 64, 8]);
    cache.shorten(id, 3).unwrap();
    assert_eq!(cache.bytes(), 16 * ROW);
}

#[test]
fn a_step_over_the_budget_is_refused_on_every_rank_even_if_it_is_the_first() {
    on_each_rank(Machine::with_ranks(3).members(), |rank| {
        let mut cache = rank.cache(CacheConfig::new(2).budget(2 * 32 * ROW)).unwrap();
        let first = cache.append(97).unwrap();
        call(&first).unwrap();
        assert!(matches!(call(&first), Err(Error::CacheFull { .. })));
        assert_eq!((cache.lengths(), cache.reserved_bytes()), (&[0][..], 0));

        let fits = cache.append(96).unwrap();
        call(&fits).and(call(&fits)).unwrap();
        let Err(Error::CacheFull { needed, free }) = cache.append(1) else { panic!("it fits") };
        assert_eq!((needed, free, cache.lengths()), (2 * 16 * ROW, 0, &[96][..]));
        cache.truncate(&[95]).unwrap();
        call(&cache.append(1).unwrap()).unwrap();
    });
}

#[test]
fn a_sequence_moves_to_another_number_of_ranks_bit_for_bit() {
    let given: Vec<_> = (0..2 * 100 * 8).map(|at| (at as f32).sin()).collect();
    let through = |ranks: usize, values: Vec<f32>| {
        let tokens = values.len() / 16;
        let each = on_each_rank(Machine::with_ranks(ranks).members(), move |rank| {
            let config = CacheConfig::new(1).windows([Some(Window::new(30).first_tokens(2))]);
            let (mut cache, view) =
                (rank.cache(config).unwrap(), View::from_slice(&values, [1, 2, tokens, 8]));
            let id = cache.load(100).unwrap();
            cache.write(rank.cpu(), id, 0, view, view).unwrap();
            bytemuck::pod_collect_to_vec::<u8, f32>(&cache.read(id, 0).unwrap().v.into_memory())
        });
        assert!(each.iter().all(|read| *read == each[0]));
        each[0].clone()
    };
    let kept = given.chunks(8).enumerate().filter(|(row, _)| !(2..70).contains(&(row % 100)));
    let kept: Vec<_> = kept.flat_map(|(_, row)| row.to_vec()).collect();
    assert_eq!([3, 1, 4].into_iter().fold(given, |values, ranks| through(ranks, values)), kept);
}

#[test]
fn labels_end_with_each_sequence_span_and_branch() {
    let mut cache = alone().cache(CacheConfig::new(1)).unwrap();
    let [a, b, c] = [(); 3].map(|()| cache.add());
    let tree = Tokens::tree(c, [None, Some(0), Some(0), Some(2)]);
    let spans = Tokens::new(b, 4).bidirectional([0..0, 1..3]);
    let step = cache.step([Tokens::new(a, 2), spans, tree]).unwrap();
    let labels = [1, 0, 1, 0, 1, 0, 1, 0, 1, 0].map(|flag| flag == 1);
    assert_eq!(step.has_labels(1).unwrap(), labels);
    assert_eq!(step.positions(Side::Queries), [0, 1, 0, 1, 2, 3, 0, 1, 1, 2]);
}

#[test]
fn misuse_is_refused_by_name_and_changes_nothing() {
    let rank = alone();
    refused(
        rank.cache(CacheConfig::new(3).windows([None, None])),
        "2 windows, but the cache has 3",
    );
    let mut cache = rank.cache(CacheConfig::new(2)).unwrap();
    let [a, gone] = [(); 2].map(|()| cache.add());
    cache.remove(gone).unwrap();
    refused(cache.fork(gone), "no sequence 1: it has been removed");
    refused(cache.step([(SequenceId(9), 1)]), "no sequence 9");
    refused(cache.step([(a, 1), (a, 2)]), "sequence 0 is in the step twice");
    refused(cache.step([(a, 0)]), "at least one token");
    refused(cache.step([(a, usize::MAX)]), "past the limit");
    refused(cache.step([Tokens::new(a, 3).bidirectional([0..1, 2..4])]), "span 2..4");
    refused(
        cache.step([Tokens::tree(a, [None, Some(1)])]),
        "draft 1 of sequence 0 follows draft 1",
    );
    refused(cache.step([Tokens::tree(a, std::iter::repeat(None))]), "limit of 4096");
    refused(cache.padded_step([Tokens::tree(a, [None])]), "they need a packed one");
    refused(cache.read(a, 0), "layer 0 has had no call");
    refused(cache.keep(a, 0), "has 0 drafts");

    let step = cache.step([Tokens::tree(a, [None, None])]).unwrap();
    refused(step.layer(2), "no layer 2 in a cache of 2");
    call(&step.layer(1).unwrap()).unwrap();
    refused(call(&step.layer(1).unwrap()), "layer 1 of the cache has had its call");
    refused(cache.fork(a), "and layer 0 has not");
    call(&step).unwrap();
    refused(cache.step([(a, 1)]), "sequence 0 has drafts");
    refused(cache.keep(a, 2), "draft 2 cannot be kept");
    cache.keep(a, 1).unwrap();

    let ones = [1f32; 48];
    let [short, right] = [2, 3].map(|tokens| View::from_slice(&ones, [1, 2, tokens, 8]));
    refused(
        cache.write(rank.cpu(), a, 0, right, right),
        "each layer is written once, after a load",
    );
    let loaded = cache.load(3).unwrap();
    refused(
        cache.write(rank.cpu(), loaded, 0, short, short),
        "k has 2 tokens, but sequence 2 has 3",
    );
    cache.write(rank.cpu(), loaded, 0, right, right).unwrap();
    refused(cache.step([(loaded, 1)]), "only 1 of the cache's 2 layers have been written");
    cache.abandon();
    assert_eq!([a, loaded].map(|id| cache.length(id).unwrap()), [1, 0]);
}

#[test]
fn ranks_that_fork_different_sequences_of_one_length_are_told() {
    let errors = on_each_rank(Machine::with_ranks(2).members(), |rank| {
        let mut cache = rank.cache(CacheConfig::new(1)).unwrap();
        let ids = [(); 2].map(|()| cache.add());
        extend(&mut cache, &ids.map(|id| (id, 5)));
        let fork = cache.fork(ids[rank.rank()]).unwrap();
        call(&cache.step([(fork, 1)]).unwrap()).unwrap_err()
    });
    assert!(errors.iter().all(|error| matches!(error, Error::Comm(CommError::Mismatch { .. }))));
}
