use burn::{
    module::Module,
    nn::{Linear, LinearConfig},
    tensor::{Device, Tensor},
};
use ring_attention_engine::{Dimensions, Result, Side, support::require};

use super::rotary::{Rotary, rotate, rotation};
use crate::{attention::Attention, device::check_devices, scores::Scores};

/// The settings of a [`SelfAttention`].
#[derive(Clone, Debug)]
#[must_use]
pub struct SelfAttentionConfig {
    d_model: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: Option<usize>,
    rotary: Option<Rotary>,
    bias: bool,
    dropout: f32,
}

impl SelfAttentionConfig {
    /// A layer of this width and this many heads, with no rotary embedding, bias or dropout.
    pub fn new(d_model: usize, heads: usize) -> Self {
        let (head_dim, rotary) = (None, None);
        Self { d_model, heads, kv_heads: heads, head_dim, rotary, bias: false, dropout: 0.0 }
    }

    /// Fewer heads of keys and values than of queries.
    pub fn kv_heads(mut self, kv_heads: usize) -> Self {
        self.kv_heads = kv_heads;
        self
    }

    /// Another head size than the width divided by the heads.
    pub fn head_dim(mut self, head_dim: usize) -> Self {
        self.head_dim = Some(head_dim);
        self
    }

    /// Rotates queries and keys by their global positions. As in Llama, column i of a head is paired
    /// with column i + size / 2, and turns by `base`^(-2i / size) per token.
    pub fn rotary(mut self, base: f64) -> Self {
        self.rotary = Some(Rotary::Base(base));
        self
    }

    /// [`rotary`](Self::rotary), with the radians per token of each of the size / 2 pairs. It serves
    /// models that scale them for a longer context, as Llama 3 does.
    pub fn rotary_frequencies(mut self, frequencies: impl Into<Vec<f64>>) -> Self {
        self.rotary = Some(Rotary::Frequencies(frequencies.into()));
        self
    }

    /// Gives the four projections a bias.
    pub fn bias(mut self) -> Self {
        self.bias = true;
        self
    }

    /// Dropout on the attention weights, whenever the input is on an autodiff device.
    pub fn dropout(mut self, probability: f32) -> Self {
        self.dropout = probability;
        self
    }

    /// A layer with random weights.
    pub fn init(&self, device: &Device) -> Result<SelfAttention> {
        let Self { d_model, heads, kv_heads, dropout, .. } = *self;
        require!(d_model > 0, "d_model is 0");
        require!(
            self.head_dim.is_some() || d_model.is_multiple_of(heads),
            "d_model is {d_model}, which {heads} heads do not divide: set head_dim"
        );
        let head_dim = self.head_dim.unwrap_or(d_model / heads.max(1));
        Dimensions::new(
            [1, heads, 0, head_dim],
            [1, kv_heads, 0, head_dim],
            [1, kv_heads, 0, head_dim],
        )?;
        require!(
            (0.0..1.0).contains(&dropout),
            "dropout is {dropout}, but must be from 0 to below 1"
        );
        let frequencies = self.rotary.as_ref().map(|it| it.frequencies(head_dim)).transpose()?;
        let linear = |from, to| LinearConfig::new(from, to).with_bias(self.bias).init(device);
        Ok(SelfAttention {
            query: linear(d_model, heads * head_dim),
            key: linear(d_model, kv_heads * head_dim),
            value: linear(d_model, kv_heads * head_dim),
            output: linear(heads * head_dim, d_model),
            head_dim,
            frequencies,
            dropout,
        })
    }
}

/// A transformer's attention layer over a split sequence: the projections, grouped heads, and rotary
/// embedding at global positions.
///
/// To load a checkpoint, replace the projections with others of the same shapes, with or without a bias.
#[derive(Module, Debug)]
pub struct SelfAttention {
    /// The projection to queries.
    pub query: Linear,
    /// The projection to keys.
    pub key: Linear,
    /// The projection to values.
    pub value: Linear,
    /// The projection from the heads.
    pub output: Linear,
    head_dim: usize,
    #[module(skip)]
    frequencies: Option<Vec<f64>>,
    #[module(skip)]
    dropout: f32,
}

impl SelfAttention {
    /// From `[batch, this rank's tokens, d_model]` to the same. It is collective.
    pub fn forward(&self, x: Tensor<3>, attention: &Attention) -> Result<Tensor<3>> {
        self.forward_with(x, attention, Scores::new())
    }

    /// [`forward`](Self::forward), with options for the scores. The layer's dropout, if it has any,
    /// replaces theirs.
    pub fn forward_with(
        &self,
        x: Tensor<3>,
        attention: &Attention,
        scores: Scores,
    ) -> Result<Tensor<3>> {
        let rank = attention.engine.rank();
        let _guard = rank.guard();
        let positions = self.check(&x, attention).map_err(|error| rank.refuse(error))?;
        // Burn's `reshape` reads a length of 0 as "keep this axis", so these two stay in their places.
        let [batch, tokens, _] = x.dims();
        let split = |projection: &Linear| {
            let projected = project(projection, x.clone());
            let heads = projected.dims()[2] / self.head_dim;
            projected.reshape([batch, tokens, heads, self.head_dim]).swap_dims(1, 2)
        };
        let [mut q, mut k, v] = [&self.query, &self.key, &self.value].map(split);
        if let Some(frequencies) = self.frequencies.as_ref().filter(|_| tokens > 0) {
            let turns = rotation(&positions, frequencies, &x);
            [q, k] = [q, k].map(|heads| rotate(heads, turns.clone()));
        }
        let training = self.dropout > 0.0 && x.is_autodiff();
        let scores = if training { scores.dropout(self.dropout) } else { scores };
        let out = attention.forward_with(q, k, v, &scores)?.out.swap_dims(1, 2);
        let width = out.dims()[2] * self.head_dim;
        Ok(project(&self.output, out.reshape([batch, tokens, width])))
    }

    /// Returns the positions of the tokens: one list for all entries, or in a cache one for each.
    fn check(&self, x: &Tensor<3>, attention: &Attention) -> Result<Vec<Vec<usize>>> {
        let own = attention.engine.own_tokens(Side::Queries);
        let [queries, keys] =
            [Side::Queries, Side::Keys].map(|side| attention.engine.all_tokens(side));
        let weight = self.query.weight.val();
        require!(
            queries == keys,
            "self-attention needs as many queries as keys, not {queries} and {keys}"
        );
        let (shape, d_model) = (x.dims(), weight.dims()[0]);
        require!(
            shape[1..] == [own, d_model],
            "x has shape {shape:?}, but this rank's shard is [batch, {own}, {d_model}]"
        );
        let [q, k, v, out] =
            [&self.query, &self.key, &self.value, &self.output].map(|it| it.weight.dims());
        let whole_heads =
            |[from, to]: [usize; 2]| from == d_model && to > 0 && to % self.head_dim == 0;
        require!(
            [q, k, v].into_iter().all(whole_heads) && out[0] == q[1] && out[1] > 0,
            "the projections have shapes {q:?}, {k:?}, {v:?} and {out:?}, which do not fit a width \
             of {d_model} and heads of {}: each is [from, to]",
            self.head_dim
        );
        let projections = [
            ("the query projection", &self.query),
            ("the key projection", &self.key),
            ("the value projection", &self.value),
            ("the output projection", &self.output),
        ];
        let mut devices = vec![("x", x.device())];
        for (name, Linear { weight, bias }) in projections {
            let (weight, bias) = (weight.val(), bias.as_ref().map(|bias| bias.val()));
            let ([_, outputs], biases) = (weight.dims(), bias.as_ref().map(|bias| bias.dims()[0]));
            if let Some(biases) = biases {
                require!(biases == outputs, "{name} has {outputs} outputs, but a bias of {biases}");
            }
            let bias = bias.map(|bias| (bias.dtype(), bias.device()));
            for (dtype, device) in [(weight.dtype(), weight.device())].into_iter().chain(bias) {
                let (given, expected) = (x.dtype().name(), dtype.name());
                require!(
                    dtype == x.dtype(),
                    "x is {given}, but the weights are {expected} in {name}"
                );
                devices.push((name, device));
            }
        }
        check_devices(devices)?;
        let (lists, batch) = (attention.position_ids(), shape[0]);
        let entries = lists.len();
        require!(
            entries == 1 || entries == batch,
            "x has a batch of {batch}, but the cache or the mask has one of {entries}"
        );
        Ok(lists)
    }
}

/// As a matrix, because on more axes Burn copies a weight that is stored transposed, at every call.
fn project(linear: &Linear, x: Tensor<3>) -> Tensor<3> {
    let ([batch, tokens, from], [_, to]) = (x.dims(), linear.weight.dims());
    if batch == 0 {
        // Burn's product of no matrices reads past the end of its input.
        return Tensor::empty([0, tokens, to], (&x.device(), x.dtype()));
    }
    linear.forward(x.reshape([-1, from as isize])).reshape([batch as isize, -1, to as isize])
}
