//! A transformer on split sequences, beside the same model on Burn's own attention.
#![cfg(test)]

use burn::{
    module::{Module, ModuleVisitor, Param},
    nn::{Embedding, EmbeddingConfig, Linear, LinearConfig},
    optim::{GradientsParams, SgdConfig},
    tensor::{
        Bool, DType, Device, Int, Tensor, TensorData,
        activation::{gelu, log_softmax},
        module::attention,
        ops::AttentionModuleOptions,
    },
};
use ring_attention::{
    Attention, Backend, Error, Layout, Pattern, RingAttention, SelfAttention, SelfAttentionConfig,
    Sequence,
    comm_core::{Collectives, Communicator, conformance::on_each_rank},
};

const WORDS: usize = 11;
const WIDTH: usize = 16;
const STEPS: usize = 20;
const RATE: f64 = 0.3;

#[derive(Module, Debug)]
struct Model {
    embedding: Embedding,
    layers: [(SelfAttention, Linear); 2],
    head: Linear,
}

fn device() -> Device {
    Device::flex().autodiff()
}

impl Model {
    fn new() -> Self {
        let config = SelfAttentionConfig::new(WIDTH, 4).kv_heads(2).rotary(100.0).bias();
        let layer =
            |()| (config.init(&device()).unwrap(), LinearConfig::new(WIDTH, WIDTH).init(&device()));
        let embedding = EmbeddingConfig::new(WORDS, WIDTH).init(&device());
        Self {
            embedding,
            layers: [(); 2].map(layer),
            head: LinearConfig::new(WIDTH, WORDS).init(&device()),
        }
    }

    /// The loss at each token.
    fn losses(
        &self,
        [inputs, labels]: [Tensor<2, Int>; 2],
        attend: impl Fn(&SelfAttention, Tensor<3>) -> Tensor<3>,
    ) -> Tensor<2> {
        let mut x = self.embedding.forward(inputs);
        for (attention, linear) in &self.layers {
            x = x.clone() + attend(attention, x);
            x = x.clone() + gelu(linear.forward(x));
        }
        -log_softmax(self.head.forward(x), 2).gather(2, labels.unsqueeze_dim(2)).squeeze_dim::<2>(2)
    }

    fn weights(&self) -> Vec<f32> {
        struct Collect(Vec<f32>);
        impl ModuleVisitor for Collect {
            fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<D>>) {
                self.0.extend(param.val().into_data().iter::<f32>());
            }
        }
        let mut collect = Collect(Vec::new());
        self.visit(&mut collect);
        collect.0
    }
}

fn text(tokens: usize) -> Tensor<2, Int> {
    let words = (0..2 * tokens).map(|index| ((index * index / 3 + index) % WORDS) as i32);
    Tensor::from_data(TensorData::new(words.collect(), [2, tokens]), &device())
}

/// The layer on Burn's attention, with the rotation as a matrix for each position.
fn on_burn(layer: &SelfAttention, x: Tensor<3>) -> Tensor<3> {
    let [batch, tokens, _] = x.dims();
    let matrix = |position: usize| {
        let [(s0, c0), (s1, c1)] = [1.0, 0.1].map(|rate| (position as f32 * rate).sin_cos());
        [c0, 0.0, s0, 0.0, 0.0, c1, 0.0, s1, -s0, 0.0, c0, 0.0, 0.0, -s1, 0.0, c1]
    };
    let turns = TensorData::new((0..tokens).flat_map(matrix).collect(), [1, tokens, 4, 4]);
    let turns = Tensor::<4>::from_data(turns, &device());
    let heads = |linear: &Linear, count: usize| {
        let heads = linear.forward(x.clone()).reshape([batch, tokens, count, 1, 4]);
        heads.repeat_dim(3, 4 / count).reshape([batch, tokens, 4, 4])
    };
    let (q, k) = (heads(&layer.query, 4).matmul(turns.clone()), heads(&layer.key, 2).matmul(turns));
    let [q, k, v] = [q, k, heads(&layer.value, 2)].map(|x| x.swap_dims(1, 2));
    let out = attention(
        q,
        k,
        v,
        None,
        None,
        AttentionModuleOptions { is_causal: true, ..Default::default() },
    );
    layer.output.forward(out.swap_dims(1, 2).reshape([batch, tokens, WIDTH]))
}

/// The losses, then the final weights.
fn train_on_burn(mut model: Model, tokens: usize) -> Vec<f32> {
    let (mut optimiser, mut numbers) = (SgdConfig::new().init(), Vec::new());
    for _ in 0..STEPS {
        let loss = model
            .losses([0, 1].map(|shift| text(tokens).narrow(1, shift, tokens - 1)), on_burn)
            .mean();
        numbers.extend(loss.to_data().iter::<f32>());
        let gradients = GradientsParams::from_grads(loss.backward(), &model);
        model = optimiser.step(RATE, model, gradients);
    }
    [numbers, model.weights()].concat()
}

/// Each of so many `replicas` takes its own entries of the batch, and splits them among its ranks.
fn train_on_ring(job: &RingAttention, replicas: usize, model: &Model, tokens: usize) -> Vec<f32> {
    let part = |colour: usize| {
        let group = job.split(colour as u64, 0).unwrap();
        RingAttention::builder().communicator(&group).threads(job.threads()).build().unwrap()
    };
    let (ring, across) = (part(job.rank() % replicas), part(job.rank() / replicas));
    let mut model = job.replicate(model).unwrap();
    let attention = ring.prepare(Sequence::new(tokens).causal().layout(Layout::Zigzag)).unwrap();
    let entries = text(tokens).narrow(0, across.rank() * 2 / replicas, 2 / replicas);
    let batch = attention.next_tokens(entries).unwrap();
    let (mut optimiser, mut numbers) = (SgdConfig::new().init(), Vec::new());
    for _ in 0..STEPS {
        let pair = [batch.inputs.clone(), batch.labels.clone()];
        let losses = model.losses(pair, |layer, x| layer.forward(x, &attention).unwrap());
        let loss = job.mean_loss(losses, batch.counted.clone()).unwrap();
        numbers.push(loss.mean as f32);
        let mut gradients = loss.share.backward();
        ring.sum_gradients(&model, &mut gradients).unwrap();
        across.sum_gradients(&model, &mut gradients).unwrap();
        let gradients = GradientsParams::from_grads(gradients, &model);
        model = optimiser.step(RATE, model, gradients);
    }
    [numbers, model.weights()].concat()
}

// No other test here draws from Burn's random numbers, which are global.
#[test]
fn training_on_any_ranks_matches_burn_and_repeats_bit_for_bit() {
    device().seed(1);
    let model = Model::new();
    // Burn draws weights on first use. Drawn now, they are the same in every clone.
    model.weights();
    let train = |tokens, [replicas, ranks]: [usize; 2], backend, threads| {
        let ranks = replicas * ranks;
        let rings =
            RingAttention::builder().backend(backend).threads(threads).build_local(ranks).unwrap();
        // Rank 0's model is the one that counts.
        let models = (0..ranks).map(|rank| if rank == 0 { model.clone() } else { Model::new() });
        let ranks = rings.into_iter().zip(models).collect();
        let mut all = on_each_rank(ranks, move |(ring, model)| {
            train_on_ring(&ring, replicas, &model, tokens)
        });
        assert!(all.iter().all(|numbers| *numbers == all[0]));
        all.remove(0)
    };
    // Grids of data parallelism by context parallelism. In the last, two ranks have no tokens.
    for (tokens, grids) in [(41, &[[1, 1], [1, 2], [1, 3], [2, 2]][..]), (3, &[[1, 5]])] {
        let expected = train_on_burn(model.clone().fork(&device()), tokens);
        assert!(expected[STEPS - 1] < 0.9 * expected[0], "{:?}", &expected[..STEPS]);
        for &grid in grids {
            let got = train(tokens, grid, Backend::Threads, 1);
            let error =
                got.iter().zip(&expected).map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp);
            assert!(got.len() == expected.len() && error < Some(2e-5), "{grid:?}: {error:?}");
            assert!(train(tokens, grid, Backend::Tcp, 3) == got);
        }
    }
}

fn rings(ranks: usize) -> Vec<RingAttention> {
    RingAttention::builder().build_local(ranks).unwrap()
}

#[test]
fn labels_stop_at_the_ends_of_documents_and_at_padding() {
    on_each_rank(rings(3), |ring| {
        let sequence =
            Sequence::new(7).documents([0, 3, 6]).key_lengths([7, 5]).layout(Layout::Striped);
        let attention = ring.prepare(sequence).unwrap();
        let batch = attention
            .next_tokens(Tensor::<1, Int>::arange(0..14, &device()).reshape([2, 7]))
            .unwrap();
        let labels = batch.labels.mask_fill(batch.counted.bool_not(), -1);
        let labels: Vec<i64> = attention.gather(labels, 1).unwrap().into_data().iter().collect();
        assert_eq!(labels, [1, 2, -1, 4, 5, -1, -1, 8, 9, -1, 11, -1, -1, -1]);
    });
}

#[test]
fn the_mean_loss_weighs_every_counted_token_alike() {
    let shares = on_each_rank(rings(2), |ring| {
        let (losses, counted) =
            [([1.0, 2.0, 3.0], [true; 3]), ([10.0, f32::NAN, 5.0], [true, false, false])]
                [ring.rank()];
        let counted = Tensor::<1, Bool>::from_data(counted, &device());
        let loss = ring.mean_loss(Tensor::from_data(losses, &device()), counted).unwrap();
        assert_eq!(loss.mean, 4.0);
        loss.share.into_data().iter::<f32>().sum::<f32>()
    });
    assert_eq!(shares, [1.5, 2.5]);
}

#[test]
fn the_mean_loss_of_a_million_tokens_is_exact() {
    on_each_rank(rings(1), |ring| {
        let (tokens, each) = (1 << 20, 10.8_f32);
        let losses = Tensor::<1>::full([tokens], each, &device()).require_grad();
        let loss = ring.mean_loss(losses.clone(), losses.clone().greater_elem(0.0)).unwrap();
        assert_eq!(loss.mean, f64::from(each));
        assert_eq!(loss.share.clone().into_scalar::<f32>(), each);
        let gradient = losses.grad(&loss.share.backward()).unwrap();
        assert!(gradient.into_data().iter::<f32>().all(|part| part == 1.0 / tokens as f32));
    });
}

#[test]
fn gradients_are_summed_once_even_if_tied_or_missing_on_a_rank() {
    on_each_rank(rings(3), |ring| {
        let param = || Param::from_tensor(Tensor::<1>::ones([2], &device()));
        let tied = param();
        let module = ring.replicate(&[tied.clone(), tied, param(), param()]).unwrap();
        let mut loss = module[0].val() + module[1].val() * 2.0;
        if ring.rank() == 1 {
            loss = loss + module[2].val();
        }
        let mut gradients = loss.sum().backward();
        ring.sum_gradients(&module, &mut gradients).unwrap();
        let first = |param: &Param<Tensor<1>>| {
            param.val().grad(&gradients)?.into_data().iter::<f32>().next()
        };
        assert_eq!(module.each_ref().map(first), [Some(9.0), Some(9.0), Some(1.0), None]);
    });
}

#[test]
fn gradients_of_any_size_and_precision_each_get_their_own_sum() {
    on_each_rank(rings(2), |ring| {
        // The large one ends a message, and the f64 one travels apart.
        let kinds = [(3, DType::F32), (2, DType::F64), (1 << 20, DType::F32), (5, DType::F32)];
        let module = kinds
            .map(|(size, dtype)| Param::from_tensor(Tensor::<1>::ones([size], (&device(), dtype))));
        let terms = module.iter().zip(1..).map(|(param, place)| {
            (param.val().sum() * (place * (1 + ring.rank() as i32))).cast(DType::F32)
        });
        let mut gradients = terms.reduce(|a, b| a + b).unwrap().backward();
        ring.sum_gradients(&module, &mut gradients).unwrap();
        for ((param, (size, dtype)), place) in module.iter().zip(kinds).zip(1..) {
            let sum = param.val().grad(&gradients).unwrap().into_data();
            assert_eq!(sum.dtype(), dtype);
            assert!(sum.iter::<f64>().eq(vec![f64::from(3 * place); size]));
        }
    });
}

/// A layer whose projections have these shapes.
fn with_zeros(shapes: [[usize; 2]; 4]) -> SelfAttention {
    let zeros = |shape: [usize; 2]| Linear {
        weight: Param::from_tensor(Tensor::zeros(shape, &device())),
        bias: None,
    };
    let mut layer = SelfAttentionConfig::new(8, 4).kv_heads(2).init(&device()).unwrap();
    [layer.query, layer.key, layer.value, layer.output] = shapes.map(zeros);
    layer
}

#[test]
fn a_layer_takes_no_tokens_and_no_entries() {
    on_each_rank(rings(2), |ring| {
        let layer = with_zeros([[8, 8], [8, 4], [8, 4], [8, 8]]);
        let attention = ring.prepare(Sequence::new(1)).unwrap();
        for batch in [0, 1, 3] {
            let shape = [batch, attention.positions().len(), 8];
            let out = layer.forward(Tensor::zeros(shape, &device()), &attention).unwrap();
            assert_eq!(out.dims(), shape);
        }
    });
}

#[test]
fn a_layer_refuses_a_projection_that_was_loaded_the_wrong_way_round() {
    on_each_rank(rings(2), |ring| {
        let layer = with_zeros([[8, 8], [4, 8], [8, 4], [8, 8]]);
        let attention = ring.prepare(Sequence::new(2)).unwrap();
        let error = layer.forward(Tensor::zeros([1, 1, 8], &device()), &attention).unwrap_err();
        assert!(error.to_string().contains("[4, 8]"), "{error}");
    });
}

#[test]
fn a_layer_refuses_bad_settings() {
    let config = SelfAttentionConfig::new;
    for bad in [
        config(10, 4),
        config(8, 0),
        config(8, 4).kv_heads(3),
        config(12, 4).rotary(1e4),
        config(8, 4).dropout(1.0),
        config(8, 2).rotary_frequencies([1.0]),
        config(8, 2).rotary_frequencies([1.0, f64::NAN]),
    ] {
        assert!(matches!(bad.init(&device()), Err(Error::InvalidInput(_))), "{bad:?}");
    }
}

/// Two rows of 13 tokens, each with its own documents, and with every third token not to be predicted.
fn micro_batch(ring: &RingAttention, model: &Model, number: usize) -> (Tensor<2>, Tensor<2, Bool>) {
    let ids = [3 + number, 9 - number]
        .map(|length| Vec::from_iter((0..13).map(|at| (at % length) as i64)));
    let attention = ring.prepare(Sequence::new(13).causal().position_ids(ids)).unwrap();
    let counting =
        Tensor::<1, Int>::arange(0..26, &device()).reshape([2, 13]) * (number as i64 + 1);
    let is_label = counting.clone().remainder_scalar(3).not_equal_elem(0);
    let batch =
        attention.next_tokens_where(counting.remainder_scalar(WORDS as i64), is_label).unwrap();
    (losses_of(model, [batch.inputs, batch.labels], &attention), batch.counted)
}

fn losses_of(model: &Model, batch: [Tensor<2, Int>; 2], attention: &Attention) -> Tensor<2> {
    model.losses(batch, |layer, x| layer.forward(x, attention).unwrap())
}

/// The weights after one step of plain gradient descent with a rate of 1.
fn stepped(model: Model, gradients: burn::tensor::Gradients) -> Vec<f32> {
    let gradients = GradientsParams::from_grads(gradients, &model);
    SgdConfig::new().init().step(1.0, model, gradients).weights()
}

#[track_caller]
fn assert_alike(got: &[f32], expected: &[f32]) {
    assert_eq!(got.len(), expected.len());
    for (got, expected) in got.iter().zip(expected) {
        assert!((got - expected).abs() < 1e-5, "{got} is not {expected}");
    }
}

#[test]
fn replicas_that_accumulate_have_the_gradients_of_one_process() {
    let (start, alone) = (Model::new(), RingAttention::builder().build().unwrap());
    let model = alone.replicate(&start).unwrap();
    // No token of the third counts.
    let whole = |batches: usize| {
        let (losses, counted): (Vec<_>, Vec<_>) =
            (0..batches).map(|number| micro_batch(&alone, &model, number)).unzip();
        let (losses, counted) = (Tensor::cat(losses, 0), Tensor::cat(counted, 0).float());
        let tokens: f32 = counted.clone().sum().into_scalar();
        let mean = (losses * counted).sum() / tokens;
        (stepped(model.clone(), mean.backward()), mean.into_scalar::<f32>(), tokens as u64)
    };
    let (of_five, of_two, of_one) = (whole(5), whole(2), whole(1));
    // Of the 12 next tokens in each row, 4 are not to be predicted. In the second, one more starts a document.
    assert_eq!(of_one.2, 8 + 7);
    assert!(of_five.0 != start.weights());

    on_each_rank(RingAttention::builder().build_local(4).unwrap(), move |job| {
        let ring = job.split_replicas(2).unwrap();
        assert_eq!((ring.replica(), ring.replicas(), ring.world_size()), (job.rank() / 2, 2, 2));
        let model = ring.replicate(&start).unwrap();
        // The replicas get different numbers of micro-batches, and then one gets none.
        for (batches, (weights, mean, tokens)) in [(5, &of_five), (1, &of_one)] {
            let mut accumulator = ring.accumulator(&model);
            for number in (ring.replica()..batches).step_by(2) {
                let (losses, counted) = micro_batch(&ring, &model, number);
                accumulator.add(losses, counted).unwrap();
            }
            let step = accumulator.finish().unwrap();
            assert_eq!(step.tokens, *tokens);
            assert_alike(&[step.mean as f32], &[*mean]);
            assert_alike(&stepped(model.clone(), step.gradients), weights);
        }

        // The loop without accumulation needs no change for replicas.
        let (losses, counted) = micro_batch(&ring, &model, ring.replica());
        let loss = ring.mean_loss(losses, counted).unwrap();
        let mut gradients = ring.backward(&loss.share).unwrap();
        ring.sum_gradients(&model, &mut gradients).unwrap();
        assert_eq!(loss.tokens, of_two.2);
        assert_alike(&stepped(model, gradients), &of_two.0);
    });
}

#[test]
fn each_answer_to_a_shared_prefix_has_the_losses_that_it_has_alone() {
    let start = Model::new();
    on_each_rank(RingAttention::builder().build_local(2).unwrap(), move |ring| {
        let model = ring.replicate(&start).unwrap();
        let losses = |sequence: Sequence, tokens: &[i64]| -> Vec<f32> {
            let attention = ring.prepare(sequence).unwrap();
            let tokens = Tensor::<1, Int>::from_data(tokens, &device()).unsqueeze();
            let batch = attention.next_tokens(tokens).unwrap();
            let own = losses_of(&model, [batch.inputs, batch.labels], &attention);
            attention.gather(own, 1).unwrap().into_data().iter().collect()
        };
        let shared = Sequence::new(10).pattern(Pattern::shared_prefix(3, [3, 4]).unwrap());
        let both = losses(shared, &[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]);
        let second = losses(Sequence::new(7).causal(), &[1, 2, 3, 7, 8, 9, 10]);
        assert_alike(&both[6..], &second[3..]);
    });
}
