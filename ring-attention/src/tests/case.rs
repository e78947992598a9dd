//! A whole job, and running it on any number of ranks.

use burn::tensor::{Bytes, DType, Device, Tensor};
use comm_core::{
    Collectives, Communicator, Group, Limits, Reduction,
    conformance::{on_each_rank, unbuffered_groups},
};

use super::{
    array::Array,
    reference::{self, Solution},
};
use crate::{
    Attention, RingAttention, Scores, Sequence, Stats, Strategy, executor::PIECE_BYTES,
    kernel::cpu::Isa,
};

/// Of dropout.
pub(super) const SEED: u64 = 77;

#[derive(Clone, Debug, Default)]
pub(super) struct Options {
    pub(super) scale: Option<f32>,
    pub(super) softcap: Option<f32>,
    pub(super) slopes: Option<Vec<f32>>,
    /// The heads are on the last axis.
    pub(super) sinks: Option<Array>,
    pub(super) bias: Option<Array>,
    pub(super) visible: Option<Array>,
    pub(super) dropout: f32,
}

#[derive(Clone, Debug)]
pub(super) struct Training {
    /// Without one, the loss ignores that result.
    pub(super) grad_out: Option<Array>,
    pub(super) grad_lse: Option<Array>,
    /// Which of q, k, v, the sinks and the bias need gradients.
    pub(super) wanted: [bool; 5],
}

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub(super) sequence: Sequence,
    pub(super) dtype: DType,
    pub(super) q: Array,
    pub(super) k: Array,
    pub(super) v: Array,
    pub(super) options: Options,
    pub(super) training: Option<Training>,
    /// Of the inputs. The loss is always on the CPU.
    pub(super) device: Device,
    /// What the kernel rounds weights to, before it sums rows with them.
    pub(super) weights: DType,
    /// For a case whose numbers are far from 1: how far a score may be off, as a share of its terms.
    pub(super) score_error: Option<f64>,
}

/// For the whole sequence.
#[derive(Clone, Debug)]
pub(super) struct Results {
    pub(super) out: Array,
    pub(super) lse: Array,
    pub(super) gradients: [Option<Array>; 5],
}

impl Results {
    pub(super) fn bits(&self) -> Vec<Vec<u64>> {
        [&self.out, &self.lse]
            .into_iter()
            .chain(self.gradients.iter().flatten())
            .map(Array::bits)
            .collect()
    }
}

/// Where a case runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Machine {
    pub(super) ranks: usize,
    pub(super) isa: Isa,
    pub(super) threads: usize,
    pub(super) piece_bytes: usize,
    /// Without it, the general kernel takes even the smallest jobs.
    pub(super) decode_kernel: bool,
}

impl Machine {
    pub(super) fn with_ranks(ranks: usize) -> Self {
        Self { ranks, isa: Isa::best(), threads: 1, piece_bytes: PIECE_BYTES, decode_kernel: true }
    }

    /// The ranks, over the strictest transport there is.
    pub(super) fn rings(self) -> Vec<RingAttention> {
        self.rings_over(unbuffered_groups::<Bytes>(self.ranks, Limits::default()))
    }

    pub(super) fn rings_over(self, groups: Vec<Group>) -> Vec<RingAttention> {
        let ring = |group: Group| {
            let ring =
                RingAttention::new(group, self.isa, self.threads, self.piece_bytes, None).unwrap();
            ring.ring.workspace.lock().unwrap().cpu.decode_tiles *= usize::from(self.decode_kernel);
            ring
        };
        groups.into_iter().map(ring).collect()
    }
}

/// One rank's part of a case.
pub(super) struct Shard {
    pub(super) attention: Attention,
    /// q, k, v, the sinks and the bias.
    pub(super) inputs: [Option<Tensor<4>>; 5],
    pub(super) scores: Scores,
    pub(super) upstream: [Option<Tensor<4>>; 2],
}

impl Shard {
    pub(super) fn qkv(&self) -> [Tensor<4>; 3] {
        [0, 1, 2].map(|input| self.inputs[input].clone().unwrap())
    }
}

impl Case {
    /// `sizes` is the batch, the heads of q and of k, and the head sizes of q and of v.
    pub(super) fn random(sequence: Sequence, sizes: [usize; 5], dtype: DType, seed: u64) -> Self {
        let [batch, heads, kv_heads, head_dim, value_dim] = sizes;
        Self {
            q: Array::random([batch, heads, sequence.queries, head_dim], dtype, seed),
            k: Array::random([batch, kv_heads, sequence.keys, head_dim], dtype, seed ^ 1 << 40),
            v: Array::random([batch, kv_heads, sequence.keys, value_dim], dtype, seed ^ 1 << 50),
            sequence,
            dtype,
            options: Options::default(),
            training: None,
            device: Device::flex(),
            weights: DType::F32,
            score_error: None,
        }
    }

    /// With a random gradient of the output, and every gradient wanted.
    pub(super) fn trained(self) -> Self {
        let ([batch, heads, queries, _], [.., columns]) = (self.q.shape, self.v.shape);
        let grad_out = Some(Array::random([batch, heads, queries, columns], self.dtype, 99));
        Self { training: Some(Training { grad_out, grad_lse: None, wanted: [true; 5] }), ..self }
    }

    pub(super) fn shard(&self, ring: &RingAttention) -> Shard {
        let (attention, options) = (ring.prepare(self.sequence.clone()).unwrap(), &self.options);
        let rows = |array: &Array, dtype| attention.shard(array.tensor(dtype), 2).unwrap();
        let dense = |array: &Array| match array.shape[2] {
            1 => array.tensor(DType::F32),
            _ => rows(array, DType::F32),
        };
        let [k, v] = [&self.k, &self.v].map(|x| attention.shard_keys(x.tensor(self.dtype), 2).ok());
        let [sinks, bias] = [&options.sinks, &options.bias].map(|array| array.as_ref().map(dense));
        let inputs = [Some(rows(&self.q, self.dtype)), k, v, sinks, bias];
        let mut inputs = inputs.map(|input| Some(input?.to_device(&self.device)));
        let mut upstream = [None, None];
        if let Some(Training { grad_out, grad_lse, wanted }) = &self.training {
            for (input, _) in inputs.iter_mut().zip(wanted).filter(|(_, wanted)| **wanted) {
                *input = input.take().map(|input| input.autodiff().require_grad());
            }
            upstream = [(grad_out, self.dtype), (grad_lse, DType::F32)]
                .map(|(gradient, dtype)| gradient.as_ref().map(|gradient| rows(gradient, dtype)));
        }

        let mut scores = Scores::new().dropout(options.dropout).seed(SEED);
        scores = options.scale.into_iter().fold(scores, Scores::scale);
        scores = options.softcap.into_iter().fold(scores, Scores::softcap);
        scores = options.slopes.clone().into_iter().fold(scores, Scores::alibi);
        scores =
            inputs[3].iter().map(|sinks| sinks.clone().flatten(0, 3)).fold(scores, Scores::sinks);
        scores = inputs[4].clone().into_iter().fold(scores, Scores::bias);
        scores = options
            .visible
            .iter()
            .map(|mask| dense(mask).to_device(&self.device).greater_elem(0))
            .fold(scores, Scores::visible);
        Shard { attention, inputs, scores, upstream }
    }

    /// Puts the ranks' results together.
    pub(super) fn collect(
        &self,
        (ring, attention): (&RingAttention, &Attention),
        [out, lse]: [Tensor<4>; 2],
        gradients: [Option<Tensor<4>>; 5],
    ) -> Results {
        let rows = |part| Array::of(attention.gather(part, 2).unwrap());
        let keys = |part| Array::of(attention.gather_keys(part, 2).unwrap());
        let sum = |share| {
            let mut sum = Array::of(share);
            ring.all_reduce(&mut sum.values, Reduction::Sum).unwrap();
            sum
        };
        let shared = self.options.bias.as_ref().is_some_and(|bias| bias.shape[2] == 1);
        let [q, k, v, sinks, bias] = gradients;
        let bias = if shared { bias.map(sum) } else { bias.map(rows) };
        Results {
            out: rows(out),
            lse: rows(lse),
            gradients: [q.map(rows), k.map(keys), v.map(keys), sinks.map(sum), bias],
        }
    }

    /// Through the public calls.
    pub(super) fn run(&self, rings: Vec<RingAttention>) -> Results {
        self.run_on_each(rings).swap_remove(0).0
    }

    /// For each rank, the results, the strategy that ran, and what the rank did.
    pub(super) fn run_on_each(&self, rings: Vec<RingAttention>) -> Vec<(Results, Strategy, Stats)> {
        self.run_on_devices(vec![self.device.clone(); rings.len()], rings)
    }

    /// With a device for each rank.
    pub(super) fn run_on_devices(
        &self,
        devices: Vec<Device>,
        rings: Vec<RingAttention>,
    ) -> Vec<(Results, Strategy, Stats)> {
        let case = self.clone();
        on_each_rank(rings, move |ring| {
            let case = Self { device: devices[ring.rank()].clone(), ..case.clone() };
            let shard = case.shard(&ring);
            let (attention, [q, k, v], [batch, heads, ..]) =
                (&shard.attention, shard.qkv(), case.q.shape);
            let output = attention.forward_with(q, k, v, &shard.scores).unwrap();
            assert_eq!((output.out.dtype(), output.lse.dtype()), (case.dtype, DType::F32));
            let mut pairs = [ring.stats().pairs, attention.pairs(batch) * heads as u64];
            ring.all_reduce(&mut pairs, Reduction::Sum).unwrap();
            assert_eq!(pairs[0], pairs[1]);

            let on_cpu = |x: Tensor<4>| x.to_device(&Device::flex());
            let results = [output.out, output.lse.unsqueeze_dim(3)].map(on_cpu);
            let terms = results.iter().zip(shard.upstream.clone());
            let terms = terms.filter_map(|(result, gradient)| {
                Some((result.clone() * gradient?).sum().cast(DType::F32))
            });
            let all = terms.reduce(|a, b| a + b).map(|loss| ring.backward(&loss).unwrap());
            let gradients = shard
                .inputs
                .each_ref()
                .map(|input| input.as_ref()?.grad(all.as_ref()?).map(on_cpu));
            (case.collect((&ring, attention), results, gradients), output.strategy, ring.stats())
        })
    }

    #[track_caller]
    pub(super) fn assert_right(&self, got: &Results) {
        let Solution { exact, sizes, rounded } = reference::solve(self);
        let dtypes = [self.dtype, self.weights];
        got.out.assert_near_weighted(&exact.out, [&sizes.out, &rounded.out], dtypes, "out");
        got.lse.assert_near_weighted(&exact.lse, [&sizes.lse; 2], [DType::F32; 2], "lse");
        for (input, name) in
            ["grad_q", "grad_k", "grad_v", "grad_sinks", "grad_bias"].into_iter().enumerate()
        {
            match [got, &exact, &sizes, &rounded].map(|results| &results.gradients[input]) {
                [Some(got), Some(exact), Some(sizes), Some(rounded)] => {
                    let dtypes = if input < 3 { dtypes } else { [DType::F32, self.weights] };
                    got.assert_near_weighted(exact, [sizes, rounded], dtypes, name);
                }
                [got, exact, ..] => assert_eq!(got.is_some(), exact.is_some(), "{name}"),
            }
        }
    }
}
