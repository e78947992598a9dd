//! What a model relies on without asking: its shards, its labels, its positions and its seeds.

use burn::tensor::{Bool, DType, Device, Int, Tensor};
use comm_core::{Communicator, conformance::on_each_rank};
use proptest::prelude::*;

use super::{
    api::refused,
    array::Array,
    case::{Case, Machine},
    random::sequences,
    seeded,
};
use crate::{
    CacheConfig, Layout, Rates, RingAttention, Scores, SelfAttentionConfig, Sequence, Strategy,
    Workload,
};

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn the_default_shards_depend_on_no_mask_and_no_strategy(
        (masked, batch) in sequences(),
        ranks in 2..6usize,
        with_workload in any::<bool>(),
    ) {
        let workload = with_workload.then(|| Workload::new(8, 128).batch(batch));
        let masked = Sequence { layout: Layout::Auto, workload, ..masked };
        let plain = Sequence {
            causal: false,
            window_left: None,
            window_right: None,
            query_offset: None,
            key_ranges: None,
            strategy: Strategy::Auto,
            ..masked.clone()
        };
        // Over links this fast, the mask decides even for so few tokens.
        let rates = Rates { host_bandwidth: 1e15, network_bandwidth: 1e15, host_latency: 0.0, network_latency: 0.0, ..Rates::CPU };
        for ring in Machine::with_ranks(ranks).rings() {
            let ring = ring.with_rates(rates).unwrap();
            let [masked, plain] = [&masked, &plain].map(|it| ring.prepare(it.clone()).unwrap());
            prop_assert_eq!(masked.positions(), plain.positions());
            prop_assert_eq!(masked.key_positions(), plain.key_positions());
        }
    }
}

/// A global layer and then a windowed one, over the same hidden states.
fn two_layers(ranks: usize, layout: Layout) -> Array {
    on_each_rank(Machine::with_ranks(ranks).rings(), move |ring| {
        let sequence = Sequence::new(1024).causal().layout(layout);
        let global = ring.prepare(sequence.clone()).unwrap();
        let local = match layout {
            Layout::Auto => ring.prepare(sequence.window(15)),
            _ => global.with_mask(sequence.window(15)),
        };
        let x = Array::random([1, 1, 1024, 4], DType::F32, 1).tensor(DType::F32);
        let x = [global.clone(), local.unwrap()]
            .iter()
            .fold(global.shard(x, 2).unwrap(), |x, layer| {
                layer.forward(x.clone(), x.clone(), x.clone()).unwrap() + x
            });
        Array::of(global.gather(x, 2).unwrap())
    })
    .remove(0)
}

#[test]
fn global_and_windowed_layers_share_their_shards() {
    for layout in [Layout::Auto, Layout::Balanced] {
        two_layers(2, layout).assert_near(&two_layers(1, layout), DType::F32, "the output");
    }
}

#[test]
fn ranks_whose_balanced_shards_differ_are_told_so() {
    on_each_rank(Machine::with_ranks(2).rings(), |ring| {
        let sequence = Sequence::new(64).causal().layout(Layout::Balanced);
        let first = if ring.rank() == 0 { sequence.clone().window(1) } else { sequence.clone() };
        let attention = ring.prepare(first).unwrap().with_mask(sequence).unwrap();
        refused(attention.with_mask(Sequence::new(63)), "the shards have [64, 64]");
        let x = Tensor::<4>::ones([1, 1, 32, 1], &Device::flex());
        let error = attention.forward(x.clone(), x.clone(), x).unwrap_err();
        assert!(matches!(error, crate::Error::Comm(_)), "{error}");
    });
}

#[test]
fn a_label_counts_only_where_the_next_token_sees_this_one() {
    on_each_rank(Machine::with_ranks(2).rings(), |ring| {
        // Two documents; and two tokens of padding on the left.
        let ranges = vec![vec![0..2, 0..2, 2..5, 2..5, 2..5], vec![0..0, 0..0, 2..5, 2..5, 2..5]];
        let attention = ring.prepare(Sequence::new(5).causal().key_ranges(ranges)).unwrap();
        let batch = attention.next_tokens(Tensor::zeros([2, 5], &Device::flex())).unwrap();
        let counted: Tensor<2, Int> = attention.gather(batch.counted, 1).unwrap().int();
        assert_eq!(
            Vec::from_iter(counted.into_data().iter::<i64>()),
            [1, 0, 1, 1, 0, 0, 0, 1, 1, 0]
        );
    });
}

/// The output of the next call with dropout, over all ranks.
fn dropped(ring: &RingAttention) -> Array {
    let attention = ring.prepare(Sequence::new(16)).unwrap();
    let x = Array::random([1, 1, 16, 4], DType::F32, 1).tensor(DType::F32);
    let x = attention.shard(x, 2).unwrap();
    let out = attention.forward_with(x.clone(), x.clone(), x, &Scores::new().dropout(0.5));
    Array::of(attention.gather(out.unwrap().out, 2).unwrap())
}

#[test]
fn each_job_draws_its_own_seed() {
    let [first, second] = [(); 2].map(|()| dropped(&RingAttention::builder().build().unwrap()));
    assert_ne!(first, second);
}

#[test]
fn the_ranks_share_the_seed_and_a_job_goes_on_from_a_saved_one() {
    let saved = on_each_rank(Machine::with_ranks(3).rings(), |ring| {
        assert_eq!(ring.seed(), None);
        let (first, seed, second) = (dropped(&ring), ring.seed().unwrap(), dropped(&ring));
        assert_ne!(first, second);
        ring.set_seed(seed);
        assert_eq!(dropped(&ring), second);
        (seed, second)
    });
    assert!(saved.iter().all(|rank| rank == &saved[0]));
    let (seed, second) = &saved[0];
    let resumed = RingAttention::builder().seed(*seed).build().unwrap();
    dropped(&resumed).assert_near(second, DType::F32, "the output");
}

#[test]
fn one_list_of_positions_for_entries_of_different_lengths_is_refused() {
    on_each_rank(Machine::with_ranks(2).rings(), |ring| {
        let layer = SelfAttentionConfig::new(2, 1).rotary(10.0).init(&Device::flex()).unwrap();
        let mut cache = ring.cache(CacheConfig::new(1).batch(2)).unwrap();
        let call = |attention: &crate::Attention| {
            let x = Tensor::ones([2, attention.positions().len(), 2], &Device::flex());
            layer.forward(x, attention)
        };
        // Both start at 0, and then only one goes on.
        call(&cache.append_each(&[4, 2]).unwrap()).unwrap();
        call(&cache.append_each(&[2, 0]).unwrap()).unwrap();
        let ragged = cache.append(2).unwrap();
        refused(call(&ragged), "positions_in");
        assert_eq!(ragged.positions_in(1).unwrap(), [2 + ring.rank()]);
        call(&ragged).unwrap();
    });
}

#[test]
fn each_entry_may_have_its_own_alibi_slopes() {
    for strategy in [Strategy::Ring, Strategy::Ulysses] {
        let sequence = Sequence::new(20).causal().strategy(strategy);
        let mut case = Case::random(sequence, [2, 2, 2, 4, 4], DType::F32, 1).trained();
        case.options.slopes = Some(vec![0.0, 0.5, 0.1, 1.0]);
        case.assert_right(&case.run(Machine::with_ranks(2).rings()));
    }
}

#[test]
fn a_layer_and_a_loss_refuse_what_burn_would_panic_over() {
    let ring = Machine::with_ranks(1).rings().remove(0);
    let (attention, device) = (ring.prepare(Sequence::new(3)).unwrap(), Device::flex().autodiff());
    let mut layer = SelfAttentionConfig::new(2, 1).bias().init(&device).unwrap();
    let x = |device: &Device| Tensor::<3>::ones([1, 3, 2], device);
    let checkpointed = x(&device.clone().gradient_checkpointing());
    refused(layer.forward(checkpointed.clone(), &attention), "gradient checkpointing");
    let counted = Tensor::<3, Bool>::full([1, 3, 2], true, &device);
    assert_eq!(ring.mean_loss(checkpointed, counted).unwrap().mean, 1.0);

    layer.output.bias = layer.output.bias.map(|bias| bias.map(|x| x.cast(DType::F16).detach()));
    refused(layer.forward(x(&device), &attention), "f16 in the output projection");
}
