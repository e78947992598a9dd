//! Splitting a user's tensors among the ranks, and putting them together again.

use burn::tensor::{Slice, Tensor, TensorData, kind::Basic};
use ring_attention_engine::{Result, Side, TokenSlice};

use crate::{
    attention::Attention,
    device::{element_type, read},
};

impl Attention {
    /// The global position of each of this rank's queries, in rising order: for rotary embeddings,
    /// or to load only this rank's tokens. In a cache's step each is within its own sequence.
    /// Where the entries of a padded step have had different numbers of tokens, no one list is right: a step that is asked
    /// for it, and never for [`positions_in`](Self::positions_in), refuses its calls.
    pub fn positions(&self) -> Vec<usize> {
        self.engine.positions(Side::Queries)
    }

    /// The same for its keys. They differ only if there are not as many keys as queries.
    pub fn key_positions(&self) -> Vec<usize> {
        self.engine.positions(Side::Keys)
    }

    /// [`positions`](Self::positions) within one batch entry. They differ only in a step of a cache
    /// whose entries have different lengths.
    pub fn positions_in(&self, entry: usize) -> Result<Vec<usize>> {
        self.engine.positions_in(entry)
    }

    /// What rotary embeddings should turn each of this rank's queries by, as one list for the whole
    /// batch or one for each entry. They are the [`positions`](Self::positions), except that in a
    /// [tree](crate::Pattern::tree) they count along each path, and in a cache's step from each entry's
    /// own length.
    pub fn position_ids(&self) -> Vec<Vec<usize>> {
        self.engine.position_ids()
    }

    /// This rank's queries, from a tensor that has the whole sequence on `axis`. It sends nothing.
    pub fn shard<const D: usize, K: Basic>(
        &self,
        whole: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        self.take(Side::Queries, whole, axis)
    }

    /// [`shard`](Self::shard), for keys and values.
    pub fn shard_keys<const D: usize, K: Basic>(
        &self,
        whole: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        self.take(Side::Keys, whole, axis)
    }

    /// Undoes [`shard`](Self::shard): gives every rank the whole sequence, in its own order. It is
    /// collective, and no gradient flows through it.
    pub fn gather<const D: usize, K: Basic>(
        &self,
        part: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        self.collect(Side::Queries, part, axis)
    }

    /// [`gather`](Self::gather), for keys and values.
    pub fn gather_keys<const D: usize, K: Basic>(
        &self,
        part: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        self.collect(Side::Keys, part, axis)
    }

    fn take<const D: usize, K: Basic>(
        &self,
        side: Side,
        whole: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        let slices = self.engine.slices(side, &whole.dims(), axis)?;
        if self.engine.own_tokens(side) == self.engine.all_tokens(side) {
            return Ok(whole);
        }
        if slices.is_empty() {
            return Ok(whole.slice_dim(axis, 0..0));
        }
        let runs = slices.into_iter().map(|TokenSlice { start, end, step, .. }| {
            whole
                .clone()
                .slice_dim(axis, Slice::new(start as isize, Some(end as isize), step as isize))
        });
        Ok(Tensor::cat(runs.collect(), axis))
    }

    fn collect<const D: usize, K: Basic>(
        &self,
        side: Side,
        part: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        let (rank, device, mut shape) = (self.engine.rank(), part.device(), part.dims());
        let _guard = rank.guard();
        let read =
            read(part).and_then(|data| Ok((element_type("the tensor", data.dtype())?, data)));
        let (element, data) = read.map_err(|error| rank.refuse(error))?;
        let whole = self.engine.gather(side, data.as_bytes(), element, &shape, axis)?;
        shape[axis] = self.engine.all_tokens(side);
        let dtype = data.dtype();
        Ok(Tensor::from_data(TensorData::from_bytes_vec(whole, shape, dtype), (&device, dtype)))
    }
}
