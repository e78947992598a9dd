//! Ranks, tensors and comparisons for the tests.

use burn::tensor::{DType, Device, Tensor, TensorData};
use comm_core::{Limits, testing::unbuffered_groups};
use ring_attention_engine::HostBuffer;

use crate::{Attention, Error, Result, RingAttention, Sequence};

/// The ranks of a job, over the strictest transport there is.
pub(super) fn rings(ranks: usize) -> Vec<RingAttention> {
    let ring = |group| RingAttention::builder().communicator(&group).threads(1).build().unwrap();
    unbuffered_groups::<HostBuffer>(ranks, Limits::default()).into_iter().map(ring).collect()
}

pub(super) fn alone(sequence: Sequence) -> Attention {
    rings(1)[0].prepare(sequence).unwrap()
}

/// Multiples of 1/32 from -2 to 2, which every dtype holds exactly, on the CPU.
pub(super) fn random<const D: usize>(shape: [usize; D], mut seed: u64) -> Tensor<D> {
    let next = |_| {
        seed = (seed ^ seed >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
        f32::from((seed >> 56) as i8 / 2) / 32.0
    };
    let values = Vec::from_iter((0..shape.iter().product()).map(next));
    Tensor::from_data(TensorData::new(values, shape), (&Device::flex(), DType::F32))
}

/// A tensor's values, on the host.
#[derive(Debug, PartialEq)]
pub(super) struct Array {
    shape: Vec<usize>,
    pub(super) values: Vec<f64>,
}

impl Array {
    pub(super) fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        Self { shape: tensor.dims().into(), values: tensor.into_data().iter().collect() }
    }

    /// Asserts that they differ by no more than f32 arithmetic does.
    #[track_caller]
    pub(super) fn assert_near(&self, expected: &Self, name: &str) {
        self.assert_within(expected, 1e-5, name);
    }

    /// The `share` is of each expected value, or of 1 if that is more.
    #[track_caller]
    pub(super) fn assert_within(&self, expected: &Self, share: f64, name: &str) {
        assert_eq!(self.shape, expected.shape, "{name}");
        for (index, (got, expected)) in self.values.iter().zip(&expected.values).enumerate() {
            let near = (got - expected).abs() <= share * expected.abs().max(1.0);
            assert!(near, "{name}[{index}] is {got}, not {expected}");
        }
    }
}

#[track_caller]
pub(super) fn refused<T: std::fmt::Debug>(result: Result<T>, text: &str) {
    match result {
        Err(Error::InvalidInput(message)) => assert!(message.contains(text), "{message}"),
        other => panic!("{other:?} is not a refusal with {text:?}"),
    }
}
