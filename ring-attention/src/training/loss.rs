//! Labels and losses over shards.

use burn::tensor::{Bool, DType, Int, Tensor, TensorData, kind::Basic};
use comm_core::{Collectives, Reduction};
use ring_attention_engine::{Rank, Result, support::require};

use crate::{
    attention::Attention,
    device::{check_devices, read},
    ring::RingAttention,
};

/// This rank's part of a batch for next-token prediction. Each is `[batch, this rank's tokens]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NextTokens {
    /// The tokens.
    pub inputs: Tensor<2, Int>,
    /// The token that follows each in the whole sequence, which may be on another rank.
    pub labels: Tensor<2, Int>,
    /// False where no token follows: at the end of the sequence or of a document, and in padding. It is
    /// also false where the next token's key ranges leave this one out, and where a bidirectional span or
    /// prefix lets this token see its label.
    pub counted: Tensor<2, Bool>,
}

/// A mean loss over the tokens of all ranks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Loss {
    /// This rank's share, to differentiate. The shares add up to the mean, as do their gradients.
    pub share: Tensor<1>,
    /// The mean, the same on every rank.
    pub mean: f64,
    /// How many tokens it is the mean of.
    pub tokens: u64,
}

impl Attention {
    /// Shifts whole `[batch, tokens]` by one and then shards them. Shifting a shard instead would give
    /// wrong labels wherever it has a gap or an end. It sends nothing.
    pub fn next_tokens(&self, tokens: Tensor<2, Int>) -> Result<NextTokens> {
        let inputs = self.shard(tokens.clone(), 1)?;
        let counted = TensorData::new(self.engine.has_labels(tokens.dims()[0])?, inputs.dims());
        let counted = Tensor::from_data(counted, &inputs.device());
        Ok(NextTokens { inputs, labels: self.shard(shifted(tokens), 1)?, counted })
    }

    /// [`next_tokens`](Self::next_tokens), where only the tokens that `is_label` marks are to be
    /// predicted, such as those of an answer. It has the shape of `tokens`, and is not shifted.
    pub fn next_tokens_where(
        &self,
        tokens: Tensor<2, Int>,
        is_label: Tensor<2, Bool>,
    ) -> Result<NextTokens> {
        let (shape, given) = (tokens.dims(), is_label.dims());
        require!(shape == given, "is_label has shape {given:?}, but tokens has {shape:?}");
        check_devices([("tokens", tokens.device()), ("is_label", is_label.device())])?;
        let (batch, marked) = (self.next_tokens(tokens)?, self.shard(shifted(is_label), 1)?);
        Ok(NextTokens { counted: batch.counted.bool_and(marked), ..batch })
    }
}

/// Each token's place gets the token after it. The last gets the first.
fn shifted<K: Basic>(all: Tensor<2, K>) -> Tensor<2, K> {
    let [batch, length] = all.dims();
    if batch == 0 || length < 2 {
        return all;
    }
    Tensor::cat(vec![all.clone().narrow(1, 1, length - 1), all.narrow(1, 0, 1)], 1)
}

impl RingAttention {
    /// The mean of the `losses` of every rank and replica where `counted` is true, or 0 if it is nowhere. It is
    /// collective. A mean of each rank's mean would weigh the tokens of small shards more.
    pub fn mean_loss<const D: usize>(
        &self,
        losses: Tensor<D>,
        counted: Tensor<D, Bool>,
    ) -> Result<Loss> {
        mean_loss(&self.job, losses, counted)
    }
}

/// Over the ranks of `rank`'s group.
pub(super) fn mean_loss<const D: usize>(
    rank: &Rank,
    losses: Tensor<D>,
    counted: Tensor<D, Bool>,
) -> Result<Loss> {
    let counted = counted.without_autodiff();
    let check = || {
        let (of_losses, of_counted) = (losses.dims(), counted.dims());
        require!(
            of_losses == of_counted,
            "losses has shape {of_losses:?}, but counted has {of_counted:?}"
        );
        check_devices([("losses", losses.device()), ("counted", counted.device())])?;
        Ok("a mean of losses")
    };
    rank.collective(check(), |_, group| {
        let count = read(counted.clone())?.as_bytes().iter().filter(|&&byte| byte != 0).count();
        let losses = losses.cast(DType::F32).mask_fill(counted.bool_not(), 0.0);
        // Burn may add one by one in f32, which is a percent off after a million tokens. So its sum
        // gives only the gradient.
        let own: f64 = read(losses.clone())?.iter::<f64>().sum();
        let rough = losses.sum();
        let sum = rough.clone() - rough.detach() + own;
        let mut totals = [own, count as f64];
        group.all_reduce(&mut totals, Reduction::Sum)?;
        let count = totals[1].max(1.0);
        Ok(Loss { share: sum / count, mean: totals[0] / count, tokens: totals[1] as u64 })
    })
}
