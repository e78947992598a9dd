//! The options that change scores and weights.

use std::fmt;

use super::{dimensions::Dimensions, mask::fingerprint};
use crate::error::{Result, require};

/// How one call turns queries and keys into weights, besides a [bias or a dense
/// mask](crate::Inputs).
///
/// A score is q·k × scale, then the softcap, then plus the bias, then minus the ALiBi penalty. An
/// option that is not set costs nothing.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct ScoreOptions {
    /// What q·k is multiplied by. The default is 1/√(head size).
    pub scale: Option<f32>,
    /// Replaces a score s by cap · tanh(s / cap). The cap must be positive.
    pub softcap: Option<f32>,
    /// Subtracts the head's slope times the distance from the query's position to the key. There is
    /// a slope for each head, or a row of those for each batch entry.
    pub alibi_slopes: Option<Vec<f32>>,
    /// One more logit for each head, which has no value and counts in the log-sum-exp. Every rank
    /// passes the same.
    pub sinks: Option<Vec<f32>>,
    /// The probability, from 0 to below 1, that a weight is zeroed. The rest are scaled up to
    /// match.
    pub dropout: f32,
    /// The seed of dropout. Together with the global positions, it decides which weights are
    /// dropped. Without one, each call draws the next from the [job's seed](crate::Builder::seed).
    pub seed: Option<u64>,
    /// Whether to return each head's [largest logit](crate::Outcome::max_logits).
    pub max_logits: bool,
}

impl ScoreOptions {
    pub(crate) fn scale_for(&self, head_dim: usize) -> f32 {
        self.scale.unwrap_or((head_dim as f64).sqrt().recip() as f32)
    }

    pub(crate) fn check(&self, dims: &Dimensions) -> Result<()> {
        let Dimensions { batch, heads, head_dim, .. } = *dims;
        let (scale, cap, rate) =
            (self.scale_for(head_dim), self.softcap.unwrap_or(1.0), self.dropout);
        require!(scale.is_finite(), "the scale is {scale}, but must be finite");
        require!(
            cap.is_normal() && cap > 0.0,
            "the softcap is {cap}, but must be finite and above 0"
        );
        require!((0.0..1.0).contains(&rate), "dropout is {rate}, but must be from 0 to below 1");
        if let Some(slopes) = &self.alibi_slopes {
            let given = slopes.len();
            require!(
                given == heads || given == batch * heads,
                "alibi_slopes has {given} slopes for the {heads} heads of q, in a batch of {batch}"
            );
            require!(slopes.iter().all(|slope| slope.is_finite()), "alibi_slopes must be finite");
        }
        let given = self.sinks.as_ref().map_or(heads, Vec::len);
        require!(given == heads, "sinks has {given} logits for the {heads} heads of q");
        Ok(())
    }

    /// The options as text, for the signature that ranks compare. `job_seed` is the job's current
    /// seed, if it has one yet.
    pub(crate) fn signature(&self, head_dim: usize, job_seed: Option<u64>) -> impl fmt::Display {
        let bits = |values: &[f32]| fingerprint(&bytemuck::cast_slice::<_, u32>(values));
        let seed = move || match (self.seed, job_seed) {
            (Some(seed), _) => format!("seed {seed}"),
            (None, Some(seed)) => format!("the job's seed {seed}"),
            (None, None) => "a seed to be drawn".into(),
        };
        fmt::from_fn(move |f| {
            write!(f, "scale {}", self.scale_for(head_dim))?;
            f.write_str(if self.max_logits { ", max_logits" } else { "" })?;
            let options = [
                ("softcap", self.softcap.map(|cap| cap.to_string())),
                ("alibi_slopes", self.alibi_slopes.as_deref().map(bits)),
                ("sinks", self.sinks.as_deref().map(bits)),
                (
                    "dropout",
                    (self.dropout > 0.0).then(|| format!("{} with {}", self.dropout, seed())),
                ),
            ];
            let mut given = options.into_iter().filter_map(|(name, value)| Some((name, value?)));
            given.try_for_each(|(name, value)| write!(f, ", {name} {value}"))
        })
    }
}
