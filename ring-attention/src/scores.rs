use std::{fmt::Write, ops::Range};

use burn::tensor::{Bool, Device, Tensor};

use crate::{
    Attention, Dimensions, Result, Sequence,
    error::{collected, require},
    kernel::{Alibi, Dense, Dropout, Options},
    layout::Shard,
    mask::{Mask, fingerprint},
    processor::Processor,
    processor::read,
    tensor,
};

/// How one call turns queries and keys into weights.
///
/// A score is q·k × scale, then the softcap, then plus the bias, then minus the ALiBi penalty. An
/// option that is not set costs nothing.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Scores {
    scale: Option<f32>,
    softcap: Option<f32>,
    alibi_slopes: Option<Vec<f32>>,
    pub(crate) sinks: Option<Tensor<1>>,
    pub(crate) bias: Option<Tensor<4>>,
    visible: Option<Tensor<4, Bool>>,
    dropout: f32,
    pub(crate) seed: Option<u64>,
}

impl Scores {
    /// The plain score: q·k / √(head size).
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies q·k by `scale` instead. It must be finite.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    /// Replaces a score s by `cap` · tanh(s / `cap`). The cap must be positive.
    pub fn softcap(mut self, cap: f32) -> Self {
        self.softcap = Some(cap);
        self
    }

    /// Subtracts the head's slope times the distance from the query's position to the key. There is a
    /// slope for each head, or a row of those for each batch entry.
    pub fn alibi(mut self, slopes: impl Into<Vec<f32>>) -> Self {
        self.alibi_slopes = Some(slopes.into());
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
    /// opposite of Burn's own masks. It saves no work, as a [`Sequence`]'s masks do.
    pub fn visible(mut self, visible: Tensor<4, Bool>) -> Self {
        self.visible = Some(visible);
        self
    }

    /// Zeroes each weight with this probability, from 0 to below 1, and scales the rest up to match.
    /// Which are dropped depends on the seed and on global positions alone.
    pub fn dropout(mut self, probability: f32) -> Self {
        self.dropout = probability;
        self
    }

    /// The seed of this call's dropout. Without one, each call takes the next from the
    /// [ring's seed](crate::Builder::seed).
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }

    /// What the bias and the dense mask take for each query, if they have a row for each.
    pub(crate) fn dense_bytes(&self) -> usize {
        let elements =
            |[batch, heads, _, keys]: [usize; 4]| batch.saturating_mul(heads).saturating_mul(keys);
        let bias =
            self.bias.iter().map(|bias| elements(bias.dims()).saturating_mul(bias.dtype().size()));
        bias.chain(self.visible.iter().map(|mask| elements(mask.dims())))
            .fold(0, usize::saturating_add)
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

    /// The options for a kernel that computes these `queries` and `heads`, and in words, for the ranks
    /// to compare.
    pub(crate) fn check<P: Processor>(
        &self,
        (attention, processor): (&Attention, &P),
        dims: &Dimensions,
        (queries, heads): (&Shard, &Range<usize>),
    ) -> Result<(Options<P::Storage>, String)> {
        let scale = self.scale.unwrap_or((dims.head_dim as f64).sqrt().recip() as f32);
        require!(scale.is_finite(), "the scale is {scale}, but must be finite");
        let cap = self.softcap.unwrap_or(1.0);
        require!(
            cap.is_normal() && cap > 0.0,
            "the softcap is {cap}, but must be finite and above 0"
        );
        let rate = self.dropout;
        require!((0.0..1.0).contains(&rate), "dropout is {rate}, but must be from 0 to below 1");

        let whole = [dims.batch, dims.heads, dims.queries, attention.split.sequence.keys];
        let dense = |name: &str, shape: [usize; 4], (rows, element)| {
            require!(
                shape.iter().zip(whole).all(|(&given, full)| given == full || given == 1),
                "{name} has shape {shape:?}, which does not broadcast to {whole:?}: [batch, heads, \
                 this rank's queries, all keys]"
            );
            Ok(Dense { rows, element, shape, lines: None })
        };
        let bias = self.bias.as_ref().map(|bias| -> Result<_> {
            let precision = processor.precision("bias", bias.dtype())?;
            let rows = processor.rows("bias", tensor::detached(bias), precision)?;
            Ok((dense("bias", bias.dims(), (rows, precision.element()))?, precision))
        });
        let visible = self.visible.as_ref().map(|mask| {
            let flags = mask.clone().without_autodiff().into_dispatch();
            dense("visible", mask.dims(), processor.flags("visible", flags)?)
        });
        let sinks = self.sinks.as_ref().map(|sinks| read_sinks(sinks, dims)).transpose()?;
        let dropout = || -> Result<_> {
            Ok(Dropout {
                // The job's own is taken once the ranks have agreed on the call.
                seed: self.seed.unwrap_or_default(),
                threshold: (f64::from(rate) * 2f64.powi(32)) as u32,
                boost: (1.0 - rate).recip(),
                first_head: heads.start,
                queries: collected(queries.len(), queries.positions().map(|at| at as u32))?,
            })
        };
        let options = Options {
            scale,
            softcap: self.softcap,
            alibi: self
                .alibi_slopes
                .as_ref()
                .map(|slopes| alibi(slopes, &attention.split.sequence, dims, (queries, heads)))
                .transpose()?,
            sinks: sinks.as_ref().map(|sinks| sinks[heads.clone()].to_vec()),
            bias: bias.transpose()?,
            visible: visible.transpose()?,
            dropout: (rate > 0.0).then(dropout).transpose()?,
        };

        let bits = |values: &[f32]| fingerprint(&bytemuck::cast_slice::<_, u32>(values));
        let axes = |&Dense { shape: [batch, heads, _, keys], .. }: &Dense<P::Storage>| {
            format!("[{batch}, {heads}, _, {keys}]")
        };
        let seed = || match (self.seed, attention.ring.seeds.current()) {
            (Some(seed), _) => format!("seed {seed}"),
            (None, Some(seed)) => format!("the job's seed {seed}"),
            (None, None) => "a seed to be drawn".into(),
        };
        let parts = [
            ("softcap", options.softcap.map(|cap| cap.to_string())),
            ("alibi_slopes", self.alibi_slopes.as_deref().map(bits)),
            ("sinks", sinks.as_deref().map(bits)),
            (
                "bias",
                options
                    .bias
                    .as_ref()
                    .map(|(bias, of)| format!("{} in {}", axes(bias), of.element())),
            ),
            ("visible", options.visible.as_ref().map(axes)),
            ("dropout", options.dropout.as_ref().map(|_| format!("{rate} with {}", seed()))),
        ];
        let mut words = format!("scale {scale}");
        for (name, value) in parts.into_iter().filter_map(|(name, value)| Some((name, value?))) {
            write!(words, ", {name} {value}").ok();
        }
        Ok((options, words))
    }
}

fn alibi(
    slopes: &[f32],
    sequence: &Sequence,
    dims: &Dimensions,
    (queries, computed): (&Shard, &Range<usize>),
) -> Result<Alibi> {
    const FARTHEST: i128 = 1 << 30;
    let (given, Dimensions { batch, heads, .. }) = (slopes.len(), *dims);
    require!(
        given == heads || given == batch * heads,
        "alibi_slopes has {given} slopes for the {heads} heads of q, in a batch of {batch}"
    );
    require!(slopes.iter().all(|slope| slope.is_finite()), "alibi_slopes must be finite");
    for &offset in sequence.query_offset.iter().flatten() {
        require!(
            i128::from(offset).abs() <= FARTHEST,
            "query_offset {offset} is past ALiBi's limit of ±{FARTHEST}"
        );
    }
    let mask = Mask::new(sequence)?;
    let places = |variant| {
        collected(queries.len(), queries.positions().map(|query| mask.place(variant, query) as i32))
    };
    Ok(Alibi {
        slopes: slopes.chunks(heads).map(|row| row[computed.clone()].to_vec()).collect(),
        places: (0..mask.batch().variants()).map(places).collect::<Result<_>>()?,
    })
}

fn read_sinks(sinks: &Tensor<1>, dims: &Dimensions) -> Result<Vec<f32>> {
    let ([given], heads) = (sinks.dims(), dims.heads);
    require!(given == heads, "sinks has {given} logits for the {heads} heads of q");
    tensor::precision("sinks", sinks.dtype())?;
    Ok(read(sinks.clone().without_autodiff())?.iter().collect())
}
