//! Burn's own attention, to compare with.

use burn::tensor::{Tensor, module::attention, ops::AttentionModuleOptions};

use crate::{
    failure::{Result, require},
    flags::JobFlags,
    problem::{Operand, Problem},
};

/// The most scores in a job with gradients. Burn then holds several arrays of them, and aborts the
/// process if one does not fit.
const SCORES: usize = 1 << 29;

/// Refuses what Burn's attention cannot do.
pub(super) fn admit(problem: &Problem, ranks: usize) -> Result<()> {
    let flags = &problem.flags;
    for (given, what) in [
        (ranks > 1, "more than one rank"),
        (flags.window_left.or(flags.window_right).is_some(), "a window"),
        (problem.masks.cu_seqlens.is_some(), "documents"),
        (problem.has(Operand::AlibiSlopes), "--alibi"),
        (problem.has(Operand::Sinks), "--sinks"),
        (flags.dropout > 0.0, "--dropout"),
    ] {
        require!(!given, "--baseline is Burn's own attention, which does not take {what}");
    }
    let scores = problem.full_shape(Operand::Bias).into_iter().fold(1, usize::saturating_mul);
    require!(
        scores <= SCORES || !problem.has(Operand::GradOut),
        "--baseline with --backward holds all {scores} scores at once, and the limit is {SCORES}"
    );
    Ok(())
}

pub(super) fn attend([q, k, v]: [Tensor<4>; 3], flags: &JobFlags) -> Tensor<4> {
    let heads = q.dims()[1];
    let [k, v] = [k, v].map(|shared| match shared.dims() {
        [_, own, ..] if own == heads => shared,
        [batch, own, keys, columns] => {
            let copies = shared.unsqueeze_dim::<5>(2).repeat_dim(2, heads / own);
            copies.reshape([batch, heads, keys, columns])
        }
    });
    let options = AttentionModuleOptions {
        scale: flags.scale.map(f64::from),
        softcap: flags.softcap.map(f64::from),
        is_causal: flags.causal,
    };
    attention(q, k, v, None, None, options)
}
