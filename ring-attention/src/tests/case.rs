//! A whole job, and running it on any number of ranks.

use burn::tensor::{DType, Device, Tensor, TensorData};
use comm_core::{
    Group, Limits,
    conformance::{on_each_rank, unbuffered_groups},
};

use super::reference;
use crate::{RingAttention, Scores, Sequence, executor::PIECE_BYTES, kernel::cpu::Isa};

/// `[batch, heads, tokens, columns]` in f64.
#[derive(Clone, PartialEq)]
pub(super) struct Array {
    pub(super) shape: [usize; 4],
    pub(super) values: Vec<f64>,
}

impl std::fmt::Debug for Array {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{:?} {:?}", self.shape, &self.values[..self.values.len().min(8)])
    }
}

impl Array {
    pub(super) fn zeros(shape: [usize; 4]) -> Self {
        Self { shape, values: vec![0.0; shape.iter().product()] }
    }

    /// One head of size 1.
    pub(super) fn column(values: &[f64]) -> Self {
        Self { shape: [1, 1, values.len(), 1], values: values.to_vec() }
    }

    /// Values from -2 to 2 that `dtype` holds exactly.
    pub(super) fn random(shape: [usize; 4], dtype: DType, mut seed: u64) -> Self {
        let mut array = Self::zeros(shape);
        for value in &mut array.values {
            seed = (seed ^ seed >> 31).wrapping_mul(0x9e37_79b9_7f4a_7c15).wrapping_add(1);
            *value = f64::from((seed >> 32) as i32) / 2f64.powi(30);
        }
        Self::of(array.tensor(dtype))
    }

    pub(super) fn of<const D: usize>(tensor: Tensor<D>) -> Self {
        let shape = std::array::from_fn(|axis| tensor.dims().get(axis).copied().unwrap_or(1));
        let data = tensor.into_data();
        Self { shape, values: if shape.contains(&0) { Vec::new() } else { data.iter().collect() } }
    }

    pub(super) fn tensor(&self, dtype: DType) -> Tensor<4> {
        if self.values.is_empty() {
            return Tensor::empty(self.shape, (&Device::flex(), dtype));
        }
        Tensor::from_data(
            TensorData::new(self.values.clone(), self.shape),
            (&Device::flex(), dtype),
        )
    }

    pub(super) fn indices(&self) -> impl Iterator<Item = [usize; 3]> + use<> {
        let [batch, heads, tokens, _] = self.shape;
        (0..batch * heads * tokens)
            .map(move |n| [n / tokens / heads, n / tokens % heads, n % tokens])
    }

    fn span(&self, [entry, head, token]: [usize; 3]) -> std::ops::Range<usize> {
        let row = (entry * self.shape[1] + head) * self.shape[2] + token;
        row * self.shape[3]..(row + 1) * self.shape[3]
    }

    pub(super) fn row(&self, at: [usize; 3]) -> &[f64] {
        &self.values[self.span(at)]
    }

    pub(super) fn row_mut(&mut self, at: [usize; 3]) -> &mut [f64] {
        let span = self.span(at);
        &mut self.values[span]
    }

    pub(super) fn bits(&self) -> Vec<u64> {
        self.values.iter().map(|value| value.to_bits()).collect()
    }

    /// Asserts that each value is within f32 arithmetic and one rounding to `dtype` of `exact`.
    #[track_caller]
    pub(super) fn assert_near(&self, exact: &Self, dtype: DType, name: &str) {
        assert_eq!(self.shape, exact.shape, "{name}");
        let rounding = match dtype {
            DType::F16 => 2f64.powi(-11),
            DType::BF16 => 2f64.powi(-8),
            _ => 0.0,
        };
        for (index, (&got, &exact)) in self.values.iter().zip(&exact.values).enumerate() {
            let limit = 1e-5 * exact.abs().max(1.0) + rounding * exact.abs();
            let near = got == exact || exact.is_finite() && (got - exact).abs() <= limit;
            assert!(near, "{name}[{index}] is {got}, not {exact}");
        }
    }
}

#[derive(Clone, Debug)]
pub(super) struct Case {
    pub(super) sequence: Sequence,
    pub(super) scale: Option<f32>,
    pub(super) dtype: DType,
    pub(super) q: Array,
    pub(super) k: Array,
    pub(super) v: Array,
}

/// Where a case runs.
#[derive(Clone, Copy, Debug)]
pub(super) struct Machine {
    pub(super) ranks: usize,
    pub(super) isa: Isa,
    pub(super) threads: usize,
    pub(super) piece_bytes: usize,
}

impl Machine {
    pub(super) fn with_ranks(ranks: usize) -> Self {
        Self { ranks, isa: Isa::best(), threads: 1, piece_bytes: PIECE_BYTES }
    }

    /// The ranks, over the strictest transport there is.
    pub(super) fn rings(self) -> Vec<RingAttention> {
        let ring =
            |group: Group| RingAttention::new(group, self.isa, self.threads, self.piece_bytes);
        let groups = unbuffered_groups::<burn::tensor::Bytes>(self.ranks, Limits::default());
        groups.into_iter().map(|group| ring(group).unwrap()).collect()
    }
}

impl Case {
    /// `sizes` is the batch, the heads of q and of k, and the head sizes of q and of v.
    pub(super) fn random(sequence: Sequence, sizes: [usize; 5], dtype: DType, seed: u64) -> Self {
        let [batch, heads, kv_heads, head_dim, value_dim] = sizes;
        Self {
            q: Array::random([batch, heads, sequence.queries, head_dim], dtype, seed),
            k: Array::random([batch, kv_heads, sequence.keys, head_dim], dtype, seed ^ 1 << 40),
            v: Array::random([batch, kv_heads, sequence.keys, value_dim], dtype, seed ^ 1 << 50),
            sequence,
            scale: None,
            dtype,
        }
    }

    pub(super) fn scores(&self) -> Scores {
        self.scale.into_iter().fold(Scores::new(), Scores::scale)
    }

    /// The gathered output and log-sum-exp, through the public calls.
    pub(super) fn run(&self, rings: Vec<RingAttention>) -> [Array; 2] {
        let case = self.clone();
        let mut results = on_each_rank(rings, move |ring| {
            let attention = ring.prepare(case.sequence.clone()).unwrap();
            let q = attention.shard(case.q.tensor(case.dtype), 2).unwrap();
            let [k, v] =
                [&case.k, &case.v].map(|x| attention.shard_keys(x.tensor(case.dtype), 2).unwrap());
            let output = attention.forward_with(q, k, v, &case.scores()).unwrap();
            assert_eq!((output.out.dtype(), output.lse.dtype()), (case.dtype, DType::F32));
            let [batch, heads, ..] = case.q.shape;
            assert_eq!(ring.stats().pairs, attention.pairs(batch) * heads as u64);
            [
                Array::of(attention.gather(output.out, 2).unwrap()),
                Array::of(attention.gather(output.lse, 2).unwrap()),
            ]
        });
        results.swap_remove(0)
    }

    #[track_caller]
    pub(super) fn assert_right(&self, [out, lse]: &[Array; 2]) {
        let [exact_out, exact_lse] = reference::forward(self);
        out.assert_near(&exact_out, self.dtype, "out");
        lse.assert_near(&exact_lse, DType::F32, "lse");
    }
}
