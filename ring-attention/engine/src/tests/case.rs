//! A whole job, and running it on any number of ranks.

use std::borrow::Borrow;

use comm_core::{
    Collectives, Group, Limits, Reduction,
    testing::{on_each_rank, unbuffered_groups},
};

use super::{
    array::Array,
    placed::{Order, Placed},
    reference::{self, Solution},
};
use crate::{
    Attention, Backward, Cpu, Device, ElementType, Forward, HostBuffer, Inputs, Outcome, Rank,
    Result, Saved, ScoreOptions, Sequence, Side, Stats, Strategy, Wanted,
    device::cpu::{Isa, Kernels, Unit, UnitChoice},
    plan::CHUNK_BYTES,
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
    pub(super) max_logits: bool,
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
    pub(super) dtype: ElementType,
    pub(super) q: Array,
    pub(super) k: Array,
    pub(super) v: Array,
    pub(super) options: Options,
    pub(super) training: Option<Training>,
    /// How q, k, v and the output lie in memory. Each gradient lies like the array before its own.
    pub(super) orders: [Order; 4],
    /// What the kernel rounds weights to, before it sums rows with them.
    pub(super) weights: ElementType,
    /// For a case whose numbers are far from 1: how far a score may be off, as a share of its terms.
    pub(super) score_error: Option<f64>,
}

/// For the whole sequence.
#[derive(Clone, Debug)]
pub(super) struct Results {
    pub(super) out: Array,
    pub(super) lse: Array,
    pub(super) gradients: [Option<Array>; 5],
    /// The heads are on the axis of tokens.
    pub(super) max_logits: Option<Array>,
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
    /// What multiplies bf16. A case must then expect rounded [`weights`](Case::weights).
    pub(super) unit: Option<Unit>,
    pub(super) threads: usize,
    pub(super) chunk_bytes: usize,
    /// Without it, the general kernel takes even the smallest jobs.
    pub(super) decode_kernel: bool,
    /// Whether that multiplies int8 rows in integers, which rounds queries and weights.
    pub(super) integers: bool,
}

impl Machine {
    pub(super) fn with_ranks(ranks: usize) -> Self {
        Self {
            ranks,
            isa: Isa::best(),
            unit: None,
            threads: 1,
            chunk_bytes: CHUNK_BYTES,
            decode_kernel: true,
            integers: false,
        }
    }

    /// The ranks, over the strictest transport there is.
    pub(super) fn members(self) -> Vec<Rank> {
        self.members_of(unbuffered_groups::<HostBuffer>(self.ranks, Limits::default()))
    }

    pub(super) fn members_of(self, groups: Vec<Group>) -> Vec<Rank> {
        let rank = |group: Group| {
            let (isa, unit) = (self.isa, UnitChoice::Fixed(self.unit));
            let kernels =
                Kernels { isa, unit, has_decode: self.decode_kernel, has_integers: self.integers };
            let cpu = Cpu::new(kernels, self.threads).unwrap();
            Rank::new(group, cpu, self.chunk_bytes, None).unwrap()
        };
        groups.into_iter().map(rank).collect()
    }
}

/// What one rank did with a case.
pub(super) struct Run {
    pub(super) results: Results,
    pub(super) strategy: Strategy,
    pub(super) kernel: &'static str,
    pub(super) stats: Stats,
}

/// One rank's part of a case, in a device's memory.
pub(super) struct Shard<'a, D: Device> {
    case: &'a Case,
    device: &'a D,
    attention: &'a Attention,
    pub(super) inputs: Inputs<Placed<D>>,
    pub(super) scores: ScoreOptions,
    pub(super) out: Placed<D>,
    pub(super) lse: Placed<D>,
}

impl<D: Device> Shard<'_, D> {
    pub(super) fn wanted(&self) -> Wanted {
        let [q, k, v, sinks, bias] = self.case.training.as_ref().map_or([false; 5], |it| it.wanted);
        let (has_sinks, has_bias) = (self.scores.sinks.is_some(), self.inputs.bias.is_some());
        Wanted { q, k, v, sinks: sinks && has_sinks, bias: bias && has_bias }
    }

    pub(super) fn forward(&mut self) -> Result<Outcome<D::Buffer>> {
        let (inputs, wanted) = (self.inputs.as_ref().map(Placed::view), self.wanted());
        let forward = Forward::new(self.device, inputs, self.out.view_mut(), self.lse.view_mut());
        self.attention.forward(Forward { scores: self.scores.clone(), wanted, ..forward })
    }

    /// The gradients of q, k, v, the sinks and the bias. It passes no more than `saved` needs.
    pub(super) fn backward(
        &self,
        saved: &Saved<impl Borrow<D::Memory>>,
    ) -> Result<[Option<Array>; 5]> {
        let (Case { dtype, orders, .. }, device, wanted) = (self.case, self.device, self.wanted());
        let (training, own) =
            (self.case.training.as_ref().unwrap(), self.attention.positions(Side::Queries));
        let grad_out = training
            .grad_out
            .as_ref()
            .map_or(Array::zeros(self.out.view().shape()), |all| all.select(&own));
        let grad_out = Placed::new(device, &grad_out, *dtype, orders[2]);
        let grad_lse = training
            .grad_lse
            .as_ref()
            .map(|all| Placed::new(device, &all.select(&own), ElementType::F32, orders[1]));

        let inputs = self.inputs.as_ref().map(Placed::view);
        let mut gradients = [
            (wanted.q, Some(inputs.q), *dtype, orders[3]),
            (wanted.k, Some(inputs.k), *dtype, orders[0]),
            (wanted.v, Some(inputs.v), *dtype, orders[1]),
            (wanted.bias, inputs.bias, ElementType::F32, Order::Contiguous),
        ]
        .map(|(wanted, input, dtype, order)| {
            Some(Placed::blank(device, input.filter(|_| wanted)?.shape(), dtype, order))
        });
        let mut sinks = wanted.sinks.then(|| vec![f32::NAN; inputs.q.shape()[1]]);

        let mut backward = Backward::new(device, saved, grad_out.view());
        backward.inputs = saved.needs_inputs().then_some(inputs);
        backward.out = saved.needs_out().then(|| self.out.view());
        backward.grad_lse = grad_lse.as_ref().map(Placed::view);
        let room = &mut backward.gradients;
        [room.q, room.k, room.v, room.bias] =
            gradients.each_mut().map(|it| it.as_mut().map(Placed::view_mut));
        room.sinks = sinks.as_deref_mut();
        self.attention.backward(backward)?;

        let [q, k, v, bias] = gradients.map(|gradient| gradient.as_ref().map(Placed::read));
        let sinks = sinks.map(|sinks| Array {
            shape: [1, 1, 1, sinks.len()],
            values: sinks.into_iter().map(f64::from).collect(),
        });
        Ok([q, k, v, sinks, bias])
    }
}

/// The whole of an array, of which each rank has its tokens.
pub(super) fn gather(attention: &Attention, side: Side, part: &Array) -> Array {
    let bytes = bytemuck::cast_slice(&part.values);
    let whole = attention.gather(side, bytes, ElementType::F64, &part.shape, 2).unwrap();
    let [batch, heads, _, columns] = part.shape;
    Array {
        shape: [batch, heads, attention.all_tokens(side), columns],
        values: bytemuck::pod_collect_to_vec(&whole),
    }
}

impl Case {
    /// `sizes` is the batch, the heads of q and of k, and the head sizes of q and of v.
    pub(super) fn random(
        sequence: Sequence,
        sizes: [usize; 5],
        dtype: ElementType,
        seed: u64,
    ) -> Self {
        let [batch, heads, kv_heads, head_dim, value_dim] = sizes;
        Self {
            q: Array::random([batch, heads, sequence.queries, head_dim], dtype, seed),
            k: Array::random([batch, kv_heads, sequence.keys, head_dim], dtype, seed ^ 1 << 40),
            v: Array::random([batch, kv_heads, sequence.keys, value_dim], dtype, seed ^ 1 << 50),
            sequence,
            dtype,
            options: Options::default(),
            training: None,
            orders: Default::default(),
            weights: ElementType::F32,
            score_error: None,
        }
    }

    /// With a random gradient of the output, and every gradient wanted.
    pub(super) fn trained(self) -> Self {
        let ([batch, heads, queries, _], [.., columns]) = (self.q.shape, self.v.shape);
        let grad_out = Some(Array::random([batch, heads, queries, columns], self.dtype, 99));
        Self { training: Some(Training { grad_out, grad_lse: None, wanted: [true; 5] }), ..self }
    }

    pub(super) fn scores(&self) -> ScoreOptions {
        let Options { scale, softcap, ref slopes, ref sinks, dropout, max_logits, .. } =
            self.options;
        let sinks = sinks.as_ref().map(|sinks| sinks.values.iter().map(|&x| x as f32).collect());
        ScoreOptions {
            scale,
            softcap,
            alibi_slopes: slopes.clone(),
            sinks,
            dropout,
            seed: Some(SEED),
            max_logits,
        }
    }

    pub(super) fn shard<'a, D: Device>(
        &'a self,
        device: &'a D,
        attention: &'a Attention,
    ) -> Shard<'a, D> {
        let [queries, keys] = [Side::Queries, Side::Keys].map(|side| attention.positions(side));
        let [of_q, of_k, of_v, of_out] = self.orders;
        let rows = |array: &Array, tokens, order| {
            Placed::new(device, &array.select(tokens), self.dtype, order)
        };
        let dense = |array: &Array, dtype, order| match array.shape[2] {
            1 => Placed::new(device, array, dtype, order),
            _ => Placed::new(device, &array.select(&queries), dtype, order),
        };
        let bools =
            [ElementType::Bool, ElementType::BoolU32].into_iter().find(|&it| device.supports(it));
        let inputs = Inputs {
            q: rows(&self.q, &queries, of_q),
            k: rows(&self.k, &keys, of_k),
            v: rows(&self.v, &keys, of_v),
            bias: self.options.bias.as_ref().map(|bias| dense(bias, ElementType::F32, of_k)),
            visible: self.options.visible.as_ref().map(|mask| dense(mask, bools.unwrap(), of_v)),
        };
        let shape = |columns| [self.q.shape[0], self.q.shape[1], queries.len(), columns];
        let out = Placed::blank(device, shape(self.v.shape[3]), self.dtype, of_out);
        let lse = Placed::blank(device, shape(1), ElementType::F32, of_q);
        Shard { case: self, device, attention, inputs, scores: self.scores(), out, lse }
    }

    /// On the CPU.
    pub(super) fn run(&self, ranks: Vec<Rank>) -> Results {
        self.run_on(ranks, |rank| rank.cpu().clone()).swap_remove(0).results
    }

    pub(super) fn run_on<D: Device>(
        &self,
        ranks: Vec<Rank>,
        device: impl Fn(&Rank) -> D + Clone + Send + 'static,
    ) -> Vec<Run> {
        let case = self.clone();
        on_each_rank(ranks, move |rank| {
            let (device, attention) = (device(&rank), rank.prepare(case.sequence.clone()).unwrap());
            let mut shard = case.shard(&device, &attention);
            let Outcome { strategy, kernel, saved, max_logits, .. } = shard.forward().unwrap();
            let [batch, heads, ..] = case.q.shape;
            let mut pairs = [rank.stats().pairs, attention.pairs(batch) * heads as u64];
            rank.all_reduce(&mut pairs, Reduction::Sum).unwrap();
            assert_eq!(pairs[0], pairs[1]);

            let [q, k, v, sinks, bias] =
                saved.map(|saved| shard.backward(&saved).unwrap()).unwrap_or_default();
            let queries = |part| gather(&attention, Side::Queries, &part);
            let keys = |part| gather(&attention, Side::Keys, &part);
            let sum = |mut share: Array| {
                rank.all_reduce(&mut share.values, Reduction::Sum).unwrap();
                share
            };
            let shared = case.options.bias.as_ref().is_some_and(|bias| bias.shape[2] == 1);
            let bias = if shared { bias.map(sum) } else { bias.map(queries) };
            let results = Results {
                out: queries(shard.out.read()),
                lse: queries(shard.lse.read()),
                max_logits: max_logits
                    .map(|all| Array::column(&Vec::from_iter(all.into_iter().map(f64::from)))),
                gradients: [q.map(queries), k.map(keys), v.map(keys), sinks.map(sum), bias],
            };
            Run { results, strategy, kernel, stats: rank.stats() }
        })
    }

    #[track_caller]
    pub(super) fn assert_right(&self, got: &Results) {
        let Solution { exact, sizes, rounded } = reference::solve(self);
        let dtypes = [self.dtype, self.weights];
        got.out.assert_near_weighted(&exact.out, [&sizes.out, &rounded.out], dtypes, "out");
        got.lse.assert_near_weighted(&exact.lse, [&sizes.lse; 2], [ElementType::F32; 2], "lse");
        assert_eq!(got.max_logits.is_some(), self.options.max_logits);
        if let [Some(got), Some(exact), Some(sizes)] =
            [got, &exact, &sizes].map(|it| &it.max_logits)
        {
            got.assert_near_weighted(exact, [sizes; 2], [ElementType::F32; 2], "max_logits");
        }
        for (input, name) in
            ["grad_q", "grad_k", "grad_v", "grad_sinks", "grad_bias"].into_iter().enumerate()
        {
            match [got, &exact, &sizes, &rounded].map(|results| &results.gradients[input]) {
                [Some(got), Some(exact), Some(sizes), Some(rounded)] => {
                    let dtypes = if input < 3 { dtypes } else { [ElementType::F32, self.weights] };
                    got.assert_near_weighted(exact, [sizes, rounded], dtypes, name);
                }
                [got, exact, ..] => assert_eq!(got.is_some(), exact.is_some(), "{name}"),
            }
        }
    }
}
