//! Rotary embedding at global positions.

use burn::tensor::{Tensor, TensorData};
use ring_attention_engine::{Result, support::require};

#[derive(Clone, Debug)]
pub(super) enum Rotary {
    Base(f64),
    Frequencies(Vec<f64>),
}

impl Rotary {
    /// The radians per token of each pair of columns, in a head of this size.
    pub(super) fn frequencies(&self, size: usize) -> Result<Vec<f64>> {
        require!(size.is_multiple_of(2), "rotary embedding needs an even head size, not {size}");
        let pairs = size / 2;
        match *self {
            Self::Base(base) => {
                require!(
                    base.is_normal() && base > 0.0,
                    "the rotary base is {base}, but must be above 0"
                );
                Ok((0..pairs).map(|pair| base.powf(-2.0 * pair as f64 / size as f64)).collect())
            }
            Self::Frequencies(ref given) => {
                require!(
                    given.len() == pairs,
                    "there are {} rotary frequencies, but a head of {size} needs {pairs}",
                    given.len()
                );
                require!(given.iter().all(|it| it.is_finite()), "a rotary frequency is not finite");
                Ok(given.clone())
            }
        }
    }
}

/// The cosines and sines, `[lists, 1, tokens, size / 2]`. The angles are worked out in f64, because f32
/// would be off by whole degrees a million tokens in.
pub(super) fn rotation(
    positions: &[Vec<usize>],
    frequencies: &[f64],
    like: &Tensor<3>,
) -> [Tensor<4>; 2] {
    let angles = positions
        .iter()
        .flatten()
        .flat_map(|&position| frequencies.iter().map(move |rate| position as f64 * rate));
    let (sin, cos): (Vec<_>, Vec<_>) = angles.map(f64::sin_cos).unzip();
    let shape = [positions.len(), 1, positions[0].len(), frequencies.len()];
    [cos, sin].map(|values| {
        Tensor::from_data(TensorData::new(values, shape), (&like.device(), like.dtype()))
    })
}

pub(super) fn rotate(heads: Tensor<4>, [cos, sin]: [Tensor<4>; 2]) -> Tensor<4> {
    let half = heads.dims()[3] / 2;
    let (a, b) = (heads.clone().narrow(3, 0, half), heads.narrow(3, half, half));
    Tensor::cat(vec![a.clone() * cos.clone() - b.clone() * sin.clone(), b * cos + a * sin], 3)
}
