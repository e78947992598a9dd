//! From logits to a token.

use anyhow::{Result, ensure};
use twox_hash::XxHash64;

use crate::flags::Sampling;

impl Sampling {
    /// The token at a `position` of a `prompt`, by its number. The draw depends on those and on the seed
    /// alone, so not on the ranks or on what else is in the batch.
    pub(crate) fn pick(&self, logits: &[f32], prompt: usize, position: usize) -> Result<u32> {
        ensure!(!logits.iter().any(|logit| logit.is_nan()), "the logits are NaN");
        let likelier = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        let all = (0..).zip(logits.iter().copied());
        let (best, highest) = all.clone().min_by(likelier).unwrap_or_default();
        if self.temperature == 0.0 {
            return Ok(best);
        }

        let mut words: Vec<_> = all.collect();
        words.sort_unstable_by(likelier);
        words.truncate(self.top_k.map_or(usize::MAX, Into::into));
        let totals = words.iter().scan(0.0, |total, &(_, logit)| {
            *total += (f64::from(logit - highest) / self.temperature).exp();
            Some(*total)
        });
        let totals: Vec<f64> = totals.collect();
        let reaching = |total: f64| totals.partition_point(|&sum| sum < total).min(words.len() - 1);
        let nucleus = totals[reaching(self.top_p * totals[words.len() - 1])];
        let draw =
            XxHash64::oneshot(self.seed, bytemuck::cast_slice(&[prompt as u64, position as u64]));
        Ok(words[reaching(nucleus * draw as f64 / u64::MAX as f64)].0)
    }
}
