use std::{fmt, sync::Arc};

use burn::tensor::{Bytes, DType, Tensor};
use comm_core::Communicator;

use crate::{
    Dimensions, Layout, Result, Scores,
    error::require,
    executor::Executor,
    kernel::{Precision, Rows, cpu::Forward},
    plan::Plan,
    ring::Ring,
    tensor,
};

/// Attention over one [`Sequence`](crate::Sequence), planned for this rank. Use it for every layer.
///
/// Its calls are collective: all ranks make the same ones in the same order, each from one thread at
/// a time, and a rank with no tokens passes empty tensors. Ranks whose calls or sequences differ get
/// an error that shows both sides.
#[derive(Clone)]
pub struct Attention {
    pub(crate) ring: Arc<Ring>,
    pub(crate) plan: Arc<Plan>,
}

/// The results of a call, for this rank's queries.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Output {
    /// `[batch, heads, queries, value size]`, in the dtype of `q`.
    pub out: Tensor<4>,
    /// `[batch, heads, queries]` in f32: the natural logarithm of each row's sum of e^score.
    pub lse: Tensor<3>,
}

/// A call whose arguments have been checked.
struct Call {
    dims: Dimensions,
    precision: Precision,
    scale: f32,
    q: Rows<Bytes>,
    keys_and_values: [Rows<Bytes>; 2],
}

impl Attention {
    /// The attention output for this rank's queries, over the keys of all ranks.
    ///
    /// Each tensor is `[batch, heads, this rank's tokens, head size]`, and all are f32, f16 or bf16.
    /// `k` and `v` may have fewer heads than `q`, and `v` another head size. Contiguous tensors are
    /// read where they lie; other views are copied first.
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
        let (dtype, autodiff) = (q.dtype(), q.is_autodiff());
        let call = self.check([q, k, v], scores);
        let (dims, (out, lse)) = self.ring.together(&self.plan, call, |call, workspace| {
            let executor = Executor {
                group: &self.ring.group,
                plan: &self.plan,
                dims: call.dims,
                precision: call.precision,
                piece_bytes: self.ring.piece_bytes,
                counters: &self.ring.counters,
            };
            let cpu = &mut workspace.cpu;
            let mut kernel = Forward::new(cpu, call.dims, call.precision, &call.q, call.scale)?;
            executor.run(&mut kernel, &call.keys_and_values, &mut workspace.spares)?;
            Ok((call.dims, kernel.into_results()))
        })?;

        let Dimensions { batch, heads, queries, value_dim, .. } = dims;
        let out = tensor::from_bytes(out, [batch, heads, queries, value_dim], dtype);
        let lse = tensor::from_bytes(Bytes::from_elems(lse), [batch, heads, queries], DType::F32);
        Ok(if autodiff {
            Output { out: out.autodiff(), lse: lse.autodiff() }
        } else {
            Output { out, lse }
        })
    }

    /// The layout in use. It is never [`Layout::Auto`].
    pub fn layout(&self) -> Layout {
        self.plan.layout
    }

    /// How many query-key pairs of this rank's queries are visible, for one head over a whole batch.
    pub fn pairs(&self, batch: usize) -> u64 {
        self.plan.pairs(batch)
    }

    fn check(&self, [q, k, v]: [Tensor<4>; 3], scores: &Scores) -> Result<Call> {
        let precision = tensor::precision("q", q.dtype())?;
        for (name, dtype) in [("k", k.dtype()), ("v", v.dtype())] {
            require!(
                dtype == q.dtype(),
                "{name} is {}, but q is {}",
                dtype.name(),
                q.dtype().name()
            );
        }
        let dims = Dimensions::new(q.dims(), k.dims(), v.dims())?;
        self.plan.batch.check(dims.batch)?;
        let (plan, rank) = (&self.plan, self.ring.group.rank());
        let sides = [("q", dims.queries, plan.queries.len()), ("k", dims.keys, plan.keys.len())];
        for ((name, given, own), all) in sides.into_iter().zip(plan.lengths) {
            require!(
                given == own,
                "{name} has {given} tokens on axis 2, but rank {rank} holds {own} of the {all}: \
                 pass its shard, as [batch, heads, tokens, head size]"
            );
        }
        Ok(Call {
            dims,
            precision,
            scale: scores.resolve_scale(dims.head_dim)?,
            q: tensor::rows("q", q)?,
            keys_and_values: [tensor::rows("k", k)?, tensor::rows("v", v)?],
        })
    }
}

/// What all ranks must have in common.
impl fmt::Display for Call {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Dimensions { batch, heads, kv_heads, head_dim, value_dim, .. } = self.dims;
        let (dtype, scale) = (self.precision.element(), self.scale);
        write!(
            f,
            "attention in {dtype} with batch {batch}, {heads} heads of {head_dim}, {kv_heads} K/V \
             heads with values of {value_dim}, scale {scale}"
        )
    }
}

impl fmt::Debug for Attention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attention({}; {:?})", self.plan.summary, self.ring.group)
    }
}
