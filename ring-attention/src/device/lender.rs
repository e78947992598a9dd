use std::borrow::BorrowMut;

use burn::{backend::DispatchTensor, tensor::DType};
use comm_core::Communicator;
use ring_attention_engine::{Device, ElementType, Rank, Result, Strided};

/// An engine's device that can borrow the memory of Burn's tensors, and make tensors of its own.
pub(crate) trait Lender: Device {
    /// Keeps a tensor's memory alive. Clones share it.
    type Shared: BorrowMut<Self::Memory> + Clone + Send + Sync;

    /// A tensor of four axes where it lies, unless its strides or its dtype force a copy. It must not
    /// use autodiff.
    fn lend(&self, name: &str, tensor: DispatchTensor) -> Result<Strided<Self::Shared>>;

    /// Memory for so many elements, which may hold anything.
    fn reserve(&self, dtype: ElementType, shape: [usize; 4]) -> Result<Self::Shared>;

    /// Memory with a copy of the `values`.
    fn copy_of(&self, values: &[f32]) -> Result<Self::Shared>;

    /// A tensor of `dtype`, from contiguous `memory` that has the dtype `held`.
    fn adopt(
        &self,
        memory: Self::Shared,
        held: DType,
        shape: &[usize],
        dtype: DType,
    ) -> Result<DispatchTensor>;

    /// Waits for Burn's work on the memory that has been lent and reserved, unless the engine's work
    /// joins the same queue.
    fn before_call(&self) -> Result<()> {
        Ok(())
    }

    /// Waits for the engine's work, likewise.
    fn after_call(&self, _rank: &Rank) -> Result<()> {
        Ok(())
    }

    /// Makes a `call` of the engine on memory that has been lent and reserved.
    fn call<T>(&self, rank: &Rank, call: impl FnOnce() -> Result<T>) -> Result<T> {
        self.before_call().map_err(|error| rank.refuse(error))?;
        // A call that fails may have queued work too.
        let (outcome, done) = (call(), self.after_call(rank));
        let outcome = outcome?;
        done.inspect_err(|error| rank.abort(&error.to_string())).map(|()| outcome)
    }
}

/// How to make a result that looks like one of a call's inputs.
#[derive(Clone, Copy)]
pub(crate) struct Like {
    /// Of Burn's tensor.
    pub(crate) dtype: DType,
    /// What the engine writes, which is wider if the device lacks the dtype.
    pub(crate) held: ElementType,
    pub(crate) shape: [usize; 4],
    /// Whether the memory is `[batch, tokens, heads, columns]`. The result of an input that was
    /// transposed is then transposed back with no copy.
    pub(crate) tokens_first: bool,
}

impl Like {
    pub(crate) fn input<R>(dtype: DType, lent: &Strided<R>) -> Self {
        let [_, head, token] = lent.strides();
        Self {
            dtype,
            held: lent.dtype(),
            shape: lent.shape(),
            tokens_first: 0 < head && head < token,
        }
    }

    /// One that is contiguous, and that the engine writes in f32.
    pub(crate) fn wide(dtype: DType, shape: [usize; 4]) -> Self {
        Self { dtype, held: ElementType::F32, shape, tokens_first: false }
    }

    fn shape_in_memory(&self) -> [usize; 4] {
        let [batch, heads, tokens, columns] = self.shape;
        if self.tokens_first { [batch, tokens, heads, columns] } else { self.shape }
    }

    pub(crate) fn reserve<D: Lender>(&self, device: &D) -> Result<Strided<D::Shared>> {
        let shape = self.shape_in_memory();
        let array = Strided::new(device.reserve(self.held, shape)?, self.held, shape);
        Ok(if self.tokens_first { array.transposed() } else { array })
    }

    /// From what [`reserve`](Self::reserve) gave, once it is written.
    pub(crate) fn adopt<D: Lender>(
        &self,
        device: &D,
        array: Strided<D::Shared>,
    ) -> Result<DispatchTensor> {
        use burn::backend::{Dispatch, ops::FloatTensorOps};
        let held = if self.held == ElementType::F32 { DType::F32 } else { self.dtype };
        let tensor =
            device.adopt(array.into_memory(), held, &self.shape_in_memory(), self.dtype)?;
        Ok(if self.tokens_first { Dispatch::float_swap_dims(tensor, 1, 2) } else { tensor })
    }
}
