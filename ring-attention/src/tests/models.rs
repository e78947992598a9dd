//! What a model relies on without asking: its shards, its labels, and its positions.

use super::support::{Array, alone, random, refused, rings};
use crate::{CacheConfig, Layout, SelfAttentionConfig, Sequence};
use burn::tensor::{Bool, DType, Device, Int, Tensor};
use comm_core::{Communicator, testing::on_each_rank};

/// A global layer and then a windowed one, over the same hidden states.
fn two_layers(ranks: usize, layout: Layout) -> Array {
    on_each_rank(rings(ranks), move |ring| {
        let sequence = Sequence::new(1024).causal().layout(layout);
        let global = ring.prepare(sequence.clone()).unwrap();
        let local = match layout {
            Layout::Auto => ring.prepare(sequence.window(15)),
            _ => global.with_mask(sequence.window(15)),
        };
        let x = random([1, 1, 1024, 4], 1);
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
        two_layers(2, layout).assert_near(&two_layers(1, layout), "the output");
    }
}

#[test]
fn a_label_counts_only_where_the_next_token_sees_this_one() {
    on_each_rank(rings(2), |ring| {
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

#[test]
fn one_list_of_positions_for_entries_of_different_lengths_is_refused() {
    on_each_rank(rings(2), |ring| {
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
fn a_layer_and_a_loss_refuse_what_burn_would_panic_over() {
    let ring = rings(1).remove(0);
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

#[test]
fn a_rotary_layer_decodes_entries_of_different_lengths() {
    let layer = SelfAttentionConfig::new(16, 4).kv_heads(2).rotary(100.0).init(&Device::flex());
    let (layer, x) = (layer.unwrap(), random([2, 9, 16], 1));
    let alone = alone(Sequence::new(9).causal());
    let whole = layer.forward(x.clone(), &alone).unwrap();
    on_each_rank(rings(3), move |ring| {
        let mut cache = ring.cache(CacheConfig::new(1).batch(2)).unwrap();
        let prompt = cache.append_each(&[2, 6]).unwrap();
        layer.forward(prompt.shard(x.clone().narrow(1, 0, 6), 1).unwrap(), &prompt).unwrap();
        for step in 0..3 {
            let next = |all: &Tensor<3>| {
                let token = |entry: usize, at: usize| {
                    all.clone().narrow(0, entry, 1).narrow(1, at + step, 1)
                };
                Tensor::cat(vec![token(0, 2), token(1, 6)], 0)
            };
            let attention = cache.append(1).unwrap();
            let own = layer.forward(attention.shard(next(&x), 1).unwrap(), &attention).unwrap();
            let got = Array::of(attention.gather(own, 1).unwrap());
            got.assert_near(&Array::of(next(&whole)), "the next token");
        }
    });
}

#[test]
fn a_model_gives_a_moved_sequence_in_a_packed_step_what_it_gives_the_whole() {
    let results = on_each_rank(rings(3), |ring| {
        let (device, x) = (Device::flex(), random([1, 41, 16], 1));
        let layer = SelfAttentionConfig::new(16, 2).rotary(1e4).init(&device).unwrap();
        let layer = ring.replicate(&layer).unwrap();
        let run = |attention: crate::Attention, x: Tensor<3>| {
            let out = layer.forward(attention.shard(x, 1).unwrap(), &attention.layer(0).unwrap());
            attention.gather(out.unwrap(), 1).unwrap()
        };
        let whole = run(ring.prepare(Sequence::new(41).causal()).unwrap(), x.clone());

        let [mut first, mut second] = [(); 2].map(|()| ring.cache(CacheConfig::new(1)).unwrap());
        let saved = first.add();
        run(first.step([(saved, 40)]).unwrap(), x.clone().narrow(1, 0, 40));
        let ([k, v], moved) = (first.read(saved, 0, &device).unwrap(), second.load(40).unwrap());
        second.write(moved, 0, k, v).unwrap();
        let (new, packed) = (second.add(), |x: Tensor<3>| {
            Tensor::cat(vec![x.clone().narrow(1, 40, 1), x.narrow(1, 0, 7)], 1)
        });
        [run(second.step([(moved, 1), (new, 7)]).unwrap(), packed(x)), packed(whole)].map(Array::of)
    });
    results.iter().for_each(|[got, expected]| got.assert_near(expected, "the packed step"));
}
