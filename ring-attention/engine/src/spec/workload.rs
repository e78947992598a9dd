//! The shapes of the calls to expect.

use comm_core::ElementType;

/// The calls that a [`Sequence`](crate::Sequence) is expected to serve, for the cost model.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Workload {
    pub(crate) batch: usize,
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) head_dim: usize,
    pub(crate) value_dim: usize,
    /// It is `None` for a dtype that is not a plain number, such as a quantised one.
    pub(crate) dtype: Option<ElementType>,
    pub(crate) backward: bool,
}

impl Workload {
    /// The forward pass in f32, for a batch of one with `heads` heads of size `head_dim`.
    pub fn new(heads: usize, head_dim: usize) -> Self {
        let (kv_heads, value_dim) = (heads, head_dim);
        Self {
            batch: 1,
            heads,
            kv_heads,
            head_dim,
            value_dim,
            dtype: Some(ElementType::F32),
            backward: false,
        }
    }

    /// Entries in the batch.
    pub fn batch(mut self, batch: usize) -> Self {
        self.batch = batch;
        self
    }

    /// Fewer heads of keys and values than of queries.
    pub fn kv_heads(mut self, kv_heads: usize) -> Self {
        self.kv_heads = kv_heads;
        self
    }

    /// Another head size for the values.
    pub fn value_dim(mut self, value_dim: usize) -> Self {
        self.value_dim = value_dim;
        self
    }

    /// The dtype of q, k and v: an [`ElementType`], or Burn's `DType`.
    pub fn dtype(mut self, dtype: impl TryInto<ElementType>) -> Self {
        self.dtype = dtype.try_into().ok();
        self
    }

    /// With the backward pass, for the gradients of q, k and v.
    pub fn backward(mut self) -> Self {
        self.backward = true;
        self
    }
}
