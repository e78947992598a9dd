//! The shape of a call, and the bytes that follow from it.

use super::rates::{Cluster, Rates};
use crate::{
    error::{Error, Result},
    plan::{CHUNK_BYTES, Lengths, Method, Plan, head_chunks},
    spec::{Dimensions, Mask, Precision, STATE_HEADER, Softmax, Strategy, Workload},
};

/// All that the cost of a call depends on, besides the mask. It is the same on every rank.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct CallShape {
    /// Its token counts are 0, because they differ between ranks and the mask has the totals.
    pub(super) dims: Dimensions,
    pub(super) precision: Precision,
    pub(super) backward: bool,
    /// Bytes of a bias and a dense mask for each query, which must follow it if it moves.
    pub(super) dense_bytes: usize,
}

/// An array that goes through an all-to-all.
#[derive(Clone, Copy)]
pub(super) struct Exchange {
    /// Whether its rows are keys, and its heads K/V heads.
    pub(super) of_keys: bool,
    /// For one head of one token, over the batch.
    pub(super) bytes: f64,
}

/// The arrays that go through an all-to-all on each side of a pass.
#[derive(Default)]
pub(super) struct Exchanges {
    pub(super) before: Vec<Exchange>,
    pub(super) after: Vec<Exchange>,
}

/// The bytes of one key with its value, for one K/V head.
pub(super) struct KeyBytes {
    /// In the call's dtype.
    pub(super) stored: f64,
    /// Their gradients, which are f32 while they are summed.
    pub(super) gradient: f64,
}

impl CallShape {
    pub(crate) fn new(
        dims: Dimensions,
        precision: Precision,
        backward: bool,
        dense: usize,
    ) -> Self {
        Self {
            dims: Dimensions { queries: 0, keys: 0, ..dims },
            precision,
            backward,
            dense_bytes: dense,
        }
    }

    /// The shape of the calls that `workload` describes. Without a workload it has one head, so
    /// that no layout is chosen that is only good with several.
    pub(crate) fn expected(workload: Option<Workload>, mask: &Mask) -> Result<Self> {
        let Workload { batch, heads, kv_heads, head_dim, value_dim, dtype, backward } =
            workload.unwrap_or(Workload::new(1, 64).batch(mask.batch().variants()));
        let [k, v] = [head_dim, value_dim].map(|size| [batch, kv_heads, 0, size]);
        let dims = Dimensions::new([batch, heads, 0, head_dim], k, v)?;
        mask.batch().check(batch)?;
        let quantised =
            || Error::InvalidInput("the workload is quantised, not f32, f16 or bf16".into());
        Ok(Self::new(
            dims,
            Precision::of("the workload", dtype.ok_or_else(quantised)?)?,
            backward,
            0,
        ))
    }

    pub(super) fn key_bytes(&self) -> KeyBytes {
        let columns = self.dims.head_dim + self.dims.value_dim;
        let bytes = |size: usize| (columns * size) as f64;
        KeyBytes { stored: bytes(self.precision.element().size()), gradient: bytes(4) }
    }

    /// What goes through an all-to-all before a pass, and what after it.
    pub(super) fn exchanges(&self, method: Method, backward: bool) -> Exchanges {
        let Dimensions { batch, head_dim, value_dim, .. } = self.dims;
        let size = self.precision.element().size();
        let [query, key] = [false, true]
            .map(|of_keys| move |bytes: usize| Exchange { of_keys, bytes: (batch * bytes) as f64 });
        let inputs = |kv_size| {
            vec![query(head_dim * size), key(head_dim * kv_size), key(value_dim * kv_size)]
        };
        let outputs = vec![query(value_dim * size), query(4)];
        match (method.strategy, backward) {
            (Strategy::PassQ, _) => Exchanges {
                before: vec![query(head_dim * size)],
                after: vec![query((STATE_HEADER + value_dim) * 4)],
            },
            _ if method.ulysses == 1 => Exchanges::default(),
            (_, false) => Exchanges { before: inputs(size), after: outputs },
            // Gradients of a K/V head that members share return in f32, to be summed.
            (_, true) => Exchanges {
                before: outputs,
                after: inputs(if method.shares_keys(&self.dims) { 4 } else { size }),
            },
        }
    }

    /// The number of head chunks for a rank that works on `share`.
    pub(super) fn chunks(&self, share: &Dimensions, bulk: Lengths, rates: &Rates) -> usize {
        head_chunks(share, self.precision, bulk, CHUNK_BYTES * rates.chunk_scale).max(1)
    }

    /// The bytes of the inputs and results of a call of these sizes. For training, that includes
    /// their gradients and what the forward pass saves.
    pub(super) fn tensor_bytes(&self, dims: &Dimensions) -> f64 {
        let row = self.key_bytes().stored;
        let of_queries = dims.heads as f64 * dims.queries as f64 * (row + 4.0);
        let one = dims.batch as f64 * (of_queries + dims.kv_heads as f64 * dims.keys as f64 * row);
        // The backward pass keeps the output in f32.
        let rows = dims.batch as f64 * dims.heads as f64 * dims.queries as f64;
        let unrounded = if self.precision == Precision::F32 { 0 } else { dims.value_dim };
        let saved = rows * (4 * (Softmax::COLUMNS + unrounded)) as f64;
        if self.backward { 2.0 * one + saved } else { one }
    }

    /// About how many bytes a rank needs besides its own tensors, if it works on `share` and its
    /// buffers hold `buffered` rows of each K/V head at once.
    pub(super) fn working_bytes(
        &self,
        method: Method,
        lengths: Lengths,
        share: &Dimensions,
        buffered: f64,
        cluster: &Cluster,
    ) -> f64 {
        let (ranks, rates) = (cluster.ranks(), &cluster.rates);
        let chunks = self.chunks(share, Plan::bulk(method, ranks, lengths), rates);
        let heads = share.all_kv_heads().div_ceil(chunks) as f64;
        let KeyBytes { stored: row, gradient: sum } = self.key_bytes();
        let columns = STATE_HEADER + share.head_dim.max(share.value_dim);
        let state = share.heads_per_kv() as f64 * share.queries as f64 * (columns * 4) as f64;
        let sums = if self.backward { (share.keys as f64 + 1.5 * buffered) * sum } else { 0.0 };
        let of_queries = share.heads as f64 * share.queries as f64;
        let dense = self.dense_bytes as f64 * share.queries as f64;
        let Exchanges { before, after } = self.exchanges(method, false);
        let exchanged = match (method.strategy, &before[..], &after[..]) {
            (Strategy::PassQ, [q], [states]) if ranks > 1 => {
                of_queries * (q.bytes + 2.0 * states.bytes) + dense
            }
            // The queries also pass through a buffer on each side of the all-to-all.
            (_, [q, _, _], _) => {
                self.tensor_bytes(share)
                    + 2.0 * of_queries * q.bytes
                    + dense / method.ulysses as f64
            }
            _ => 0.0,
        };
        heads * (state + buffered * row + sums) + exchanged
    }
}
