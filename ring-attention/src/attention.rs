use std::{fmt, sync::Arc};

use burn::tensor::Tensor;
use ring_attention_engine::{self as engine, Layout, Result, Sequence};

use crate::{
    autodiff::Tape,
    call::{Arguments, Output},
    device::{Lender, OnDevice, dispatch},
    scores::Scores,
};

/// Attention over one [`Sequence`], or one step of a [`Cache`](crate::Cache), planned for
/// this rank. Use it for every layer.
///
/// Its calls are collective: all ranks make the same ones in the same order, each from one thread at
/// a time, and a rank with no tokens passes empty tensors. Ranks whose calls or sequences differ get
/// an error that shows both sides.
#[derive(Clone)]
pub struct Attention {
    pub(crate) engine: engine::Attention,
    pub(crate) tape: Arc<Tape>,
}

impl Attention {
    /// The attention output for this rank's queries, over the keys of all ranks.
    ///
    /// Each tensor is `[batch, heads, this rank's tokens, head size]`, and all are f32, f16 or bf16.
    /// `k` and `v` may have fewer heads than `q`, and `v` another head size. Transposed, sliced and
    /// expanded tensors are read where they lie, if the elements of each head are neighbours. The
    /// output has its heads and tokens in the order that `q` has them in memory.
    ///
    /// It runs on the tensors' device: the CPU, or with the feature `wgpu` or `cuda` a GPU.
    ///
    /// Under autodiff it keeps only its inputs, its output in f32 and three numbers for each query,
    /// and its backward pass is collective too.
    /// If that fails, `loss.backward()` can only panic;
    /// [`RingAttention::backward`](crate::RingAttention::backward) returns the error.
    pub fn forward(&self, q: Tensor<4>, k: Tensor<4>, v: Tensor<4>) -> Result<Tensor<4>> {
        Ok(self.forward_with(q, k, v, &Scores::new())?.out)
    }

    /// [`forward`](Self::forward), with options for the scores, and the log-sum-exp too.
    pub fn forward_with(
        &self,
        q: Tensor<4>,
        k: Tensor<4>,
        v: Tensor<4>,
        scores: &Scores,
    ) -> Result<Output> {
        let (device, arguments) = (q.device(), Arguments { q, k, v, scores });
        dispatch(self.engine.rank(), &device, Call { attention: self, arguments })
    }

    /// In a cache's step, the attention of the layer with this `number`. Otherwise each call is that of
    /// the first layer that has had none. Outside a cache all layers are alike, so this is a clone.
    pub fn layer(&self, number: usize) -> Result<Self> {
        Ok(Self { engine: self.engine.layer(number)?, tape: self.tape.clone() })
    }

    /// Attention under the mask and strategy of another `sequence` of the same lengths, on this one's
    /// shards, whatever layout it names. It serves a model's other layers under any layout, and sends nothing.
    pub fn with_mask(&self, sequence: Sequence) -> Result<Self> {
        Ok(Self { engine: self.engine.with_mask(sequence)?, tape: self.tape.clone() })
    }

    /// The layout in use. It is never [`Layout::Auto`].
    pub fn layout(&self) -> Layout {
        self.engine.layout()
    }

    /// How many query-key pairs of this rank's queries are visible, for one head over a whole batch.
    pub fn pairs(&self, batch: usize) -> u64 {
        self.engine.pairs(batch)
    }
}

struct Call<'a> {
    attention: &'a Attention,
    arguments: Arguments<'a>,
}

impl OnDevice for Call<'_> {
    type Output = Output;

    fn run<D: Lender>(self, device: D) -> Result<Output> {
        self.arguments.run(&self.attention.engine, &self.attention.tape, device)
    }
}

impl fmt::Debug for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.engine.fmt(f)
    }
}
