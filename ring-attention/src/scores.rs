use burn::tensor::{Bool, DType, Device, Tensor};
use ring_attention_engine::{Result, ScoreOptions, support::require};

use crate::device::read;

/// How one call turns queries and keys into weights.
///
/// A score is q·k × scale, then the softcap, then plus the bias, then minus the ALiBi penalty. An
/// option that is not set costs nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Scores {
    /// All but the sinks, which are read from their tensor at each call.
    options: ScoreOptions,
    pub(crate) sinks: Option<Tensor<1>>,
    pub(crate) bias: Option<Tensor<4>>,
    pub(crate) visible: Option<Tensor<4, Bool>>,
}

impl Scores {
    /// The plain score: q·k / √(head size).
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies q·k by `scale` instead. It must be finite.
    pub fn scale(mut self, scale: f32) -> Self {
        self.options.scale = Some(scale);
        self
    }

    /// Replaces a score s by `cap` · tanh(s / `cap`). The cap must be positive.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.options.softcap = Some(cap);
        self
    }

    /// Subtracts the head's slope times the distance from the query's position to the key. There is a
    /// slope for each head, or a row of those for each batch entry.
    pub fn alibi(mut self, slopes: impl Into<Vec<f32>>) -> Self {
        self.options.alibi_slopes = Some(slopes.into());
        self
    }

    /// One more logit for each head, which has no value and counts in the log-sum-exp. Every rank
    /// passes the same, and gets its own share of their gradient, to be summed like a parameter's.
    pub fn sinks(mut self, sinks: Tensor<1>) -> Self {
        self.sinks = Some(sinks);
        self
    }

    /// Adds `[batch, heads, this rank's queries, all keys]`, where any axis may be 1. An element of
    /// -inf hides its key. If the axis of queries is 1, each rank gets its own share of the gradient.
    pub fn bias(mut self, bias: Tensor<4>) -> Self {
        self.bias = Some(bias);
        self
    }

    /// Hides the keys where `visible`, shaped like a [`bias`](Self::bias), is false. That is the
    /// opposite of Burn's own masks. It saves no work, as a [`Sequence`](crate::Sequence)'s masks do.
    pub fn visible(mut self, visible: Tensor<4, Bool>) -> Self {
        self.visible = Some(visible);
        self
    }

    /// Zeroes each weight with this probability, from 0 to below 1, and scales the rest up to match.
    /// Which are dropped depends on the seed and on global positions alone.
    pub fn dropout(mut self, probability: f32) -> Self {
        self.options.dropout = probability;
        self
    }

    /// The seed of this call's dropout. Without one, each call takes the next from the
    /// [ring's seed](crate::Builder::seed).
    pub fn seed(mut self, seed: u64) -> Self {
        self.options.seed = Some(seed);
        self
    }

    /// Also returns each head's [largest logit](crate::Output::max_logits), which QK-clip needs.
    pub fn max_logits(mut self) -> Self {
        self.options.max_logits = true;
        self
    }

    /// Where each tensor is.
    pub(crate) fn devices(&self) -> impl Iterator<Item = (&'static str, Device)> {
        [
            ("sinks", self.sinks.as_ref().map(Tensor::device)),
            ("bias", self.bias.as_ref().map(Tensor::device)),
            ("visible", self.visible.as_ref().map(|mask| mask.device().without_autodiff())),
        ]
        .into_iter()
        .filter_map(|(name, device)| Some((name, device?)))
    }

    /// What the engine takes in host memory.
    pub(crate) fn options(&self) -> Result<ScoreOptions> {
        let mut options = self.options.clone();
        if let Some(sinks) = &self.sinks {
            let (dtype, name) = (sinks.dtype(), sinks.dtype().name());
            require!(
                matches!(dtype, DType::F32 | DType::F16 | DType::BF16),
                "sinks is {name}, not f32, f16 or bf16"
            );
            options.sinks = Some(read(sinks.clone().without_autodiff())?.iter().collect());
        }
        Ok(options)
    }
}
