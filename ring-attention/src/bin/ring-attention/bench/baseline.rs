//! Burn's own attention, to compare with.

use burn::tensor::{Tensor, module::attention, ops::AttentionModuleOptions};
use ring_attention::Dimensions;

use crate::{
    array::Scalar,
    failure::{Result, require},
    flags::JobFlags,
    problem::{Operand, Problem, Spec},
};

/// With gradients Burn holds about so many f32 arrays of all the scores at once.
const SCORE_ARRAYS: f64 = 6.0;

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
    Ok(())
}

/// The memory that Burn's attention takes besides the job's tensors.
pub(super) fn bytes(problem: &Problem) -> f64 {
    let in_f32 = |shape| Spec { shape, dtype: Scalar::F32 }.bytes();
    let Dimensions { batch, heads, keys, head_dim, value_dim, .. } = problem.dims;
    let repeated = in_f32([batch, heads, keys, head_dim + value_dim]);
    match problem.has(Operand::GradOut) {
        true => 2.0 * repeated + SCORE_ARRAYS * in_f32(problem.full_shape(Operand::Bias)),
        false => repeated,
    }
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
