use std::{fmt, sync::Arc};

use burn::tensor::Tensor;

use crate::{
    Layout, Result, Scores, Sequence, Strategy, autodiff,
    cache::{Layer, Step},
    call::Call,
    error::require,
    processor::{Host, Processor},
    ring::Ring,
    split::Split,
};

/// Attention over one [`Sequence`](crate::Sequence), or one step of a [`Cache`](crate::Cache), planned for
/// this rank. Use it for every layer.
///
/// Its calls are collective: all ranks make the same ones in the same order, each from one thread at
/// a time, and a rank with no tokens passes empty tensors. Ranks whose calls or sequences differ get
/// an error that shows both sides.
#[derive(Clone)]
pub struct Attention {
    pub(crate) ring: Arc<Ring>,
    pub(crate) split: Arc<Split>,
    pub(crate) step: Option<Arc<Step>>,
}

/// The results of a call, for this rank's queries. Both are differentiable.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `[batch, heads, queries, value size]`, in the dtype of `q`.
    pub out: Tensor<4>,
    /// `[batch, heads, queries]` in f32: the natural logarithm of each row's sum of e^score.
    pub lse: Tensor<3>,
    /// The strategy that ran. It is never [`Strategy::Auto`].
    pub strategy: Strategy,
    /// The kernel that ran: on the CPU its [instruction set](crate::RingAttention::kernel); on a GPU
    /// `cmma` if it used the matrix units, else `tiles`.
    pub kernel: &'static str,
}

impl Attention {
    /// The attention output for this rank's queries, over the keys of all ranks.
    ///
    /// Each tensor is `[batch, heads, this rank's tokens, head size]`, and all are f32, f16 or bf16.
    /// `k` and `v` may have fewer heads than `q`, and `v` another head size. Contiguous tensors are
    /// read where they lie; other views are copied first. It runs on their device: the CPU, or with
    /// the feature `wgpu` or `cuda` a GPU.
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
        let _guard = self.ring.guard();
        #[cfg(any(feature = "cuda", feature = "wgpu"))]
        if let Some(gpu) = crate::processor::OnGpu::of(&q.device(), &self.ring.group) {
            return self.forward_on(gpu, [q, k, v], scores);
        }
        self.forward_on(Host, [q, k, v], scores)
    }

    fn forward_on(
        &self,
        processor: impl Processor,
        inputs: [Tensor<4>; 3],
        scores: &Scores,
    ) -> Result<Output> {
        let device = inputs[0].device().without_autodiff();
        let request = Call::new((self, processor), inputs.each_ref(), scores).and_then(|call| {
            let layer = self.step.as_ref().map(|step| step.layer(&call, &device)).transpose()?;
            Ok(Request { call, layer })
        });
        let (call, results) =
            self.ring.together(request, |Request { mut call, layer }, workspace| {
                if let Some(layer) = layer {
                    let spares = call.processor.spares(&mut workspace.reserves);
                    layer.append((&mut call, &device), self.ring.link(), spares)?;
                }
                if let (Some(dropout), None) = (&mut call.options.dropout, scores.seed) {
                    dropout.seed = self.ring.seeds.next(&self.ring.group)?;
                }
                let (results, kernel) = call.forward(&self.ring, workspace)?;
                let results = call.tensors(results, inputs[0].dtype())?;
                Ok((call, (results, kernel)))
            })?;
        let [q, k, v] = inputs.map(|input| Some(input.into_dispatch()));
        let sinks = scores.sinks.clone().map(Tensor::into_dispatch);
        let bias = scores.bias.clone().map(Tensor::into_dispatch);
        autodiff::record((&self.ring, device), call, [q, k, v, sinks, bias], results)
    }

    /// Attention under the mask and strategy of another `sequence` of the same lengths, on this one's
    /// shards, whatever layout it names. It serves a model's other layers under any layout, and sends nothing.
    pub fn with_mask(&self, sequence: Sequence) -> Result<Self> {
        require!(
            self.step.is_none(),
            "a cache has one mask: give the other layers a cache of their own"
        );
        let split = Arc::new(self.split.with_mask(sequence)?);
        Ok(Self { ring: self.ring.clone(), split, step: None })
    }

    /// The layout in use. It is never [`Layout::Auto`].
    pub fn layout(&self) -> Layout {
        self.split.layout
    }

    /// How many query-key pairs of this rank's queries are visible, for one head over a whole batch.
    pub fn pairs(&self, batch: usize) -> u64 {
        self.split.pairs(batch)
    }
}

struct Request<'a, P: Processor> {
    call: Call<P>,
    layer: Option<Layer<'a>>,
}

impl<P: Processor> fmt::Display for Request<'_, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.layer.iter().try_for_each(|layer| write!(f, "{layer}: "))?;
        self.call.fmt(f)
    }
}

impl fmt::Debug for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attention({}; {:?})", self.split.summary, self.ring.group)
    }
}
