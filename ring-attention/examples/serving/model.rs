//! A model's attention, on random numbers.

use std::thread;

use anyhow::{Result, anyhow};
use burn::tensor::{DType, Device, Distribution, Tensor};
use ring_attention::{Attention, Cache, RingAttention, SequenceId};

#[derive(Clone, Copy)]
pub(crate) struct Model {
    pub(crate) layers: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) dtype: DType,
}

/// One layer of Llama 3 8B.
pub(crate) const LLAMA: Model =
    Model { layers: 1, heads: 32, kv_heads: 8, head_dim: 128, dtype: DType::BF16 };

pub(crate) const SMOLLM2: Model =
    Model { layers: 30, heads: 9, kv_heads: 3, head_dim: 64, dtype: DType::F32 };

impl Model {
    pub(crate) fn rows(&self, heads: usize, tokens: usize) -> Tensor<4> {
        // Drawing every number would take longer than the benchmark.
        let shape = [1, heads, tokens.min(64), self.head_dim];
        let some = Tensor::<4>::random(shape, Distribution::Uniform(-1.0, 1.0), &Device::flex());
        let all = some.cast(self.dtype).repeat_dim(2, tokens.div_ceil(64).max(1));
        all.slice_dim(2, 0..tokens)
    }

    /// q, k and v.
    pub(crate) fn inputs(&self, tokens: usize) -> [Tensor<4>; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| self.rows(heads, tokens))
    }

    /// Makes each layer's call.
    pub(crate) fn attend(&self, attention: &Attention, [q, k, v]: &[Tensor<4>; 3]) -> Result<()> {
        for _ in 0..self.layers {
            attention.forward(q.clone(), k.clone(), v.clone())?;
        }
        Ok(())
    }

    /// A new sequence, with these `rows` as the keys and values of each layer.
    pub(crate) fn load(&self, cache: &mut Cache, rows: &Tensor<4>) -> Result<SequenceId> {
        let sequence = cache.load(rows.dims()[2])?;
        for layer in 0..self.layers {
            cache.write(sequence, layer, rows.clone(), rows.clone())?;
        }
        Ok(sequence)
    }

    /// What a token's keys and values take in all layers.
    pub(crate) fn token_bytes(&self) -> usize {
        self.layers * 2 * self.kv_heads * self.head_dim * self.dtype.size()
    }
}

/// What `work` returns on the first of so many `ranks`.
pub(crate) fn on_ranks<T: Send>(
    ranks: usize,
    work: impl Fn(&RingAttention) -> Result<T> + Sync,
) -> Result<T> {
    let (rings, work) = (RingAttention::builder().threads(1).build_local(ranks)?, &work);
    thread::scope(|scope| {
        let threads =
            Vec::from_iter(rings.into_iter().map(|ring| scope.spawn(move || work(&ring))));
        let each =
            threads.into_iter().map(|it| it.join().map_err(|_| anyhow!("a rank has panicked"))?);
        Ok(each.collect::<Result<Vec<_>>>()?.swap_remove(0))
    })
}
