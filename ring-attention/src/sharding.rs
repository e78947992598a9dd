//! Splitting a user's tensors among the ranks, and putting them together again.

use std::{fmt, sync::atomic::Ordering::Relaxed};

use burn::tensor::{DType, Slice, Tensor, TensorData, kind::Basic};
use comm_core::{Collectives, CommError, Communicator};

use crate::{
    Attention, Result,
    error::{require, zeroed},
    layout::Shard,
    processor::read,
};

/// Indexes a split's deals.
#[derive(Clone, Copy)]
enum Side {
    Queries,
    Keys,
}

impl Attention {
    /// The global position of each of this rank's queries, in rising order: for rotary embeddings,
    /// or to load only this rank's tokens. In a cache's step they count on from the earlier tokens.
    /// Where the entries have had different numbers of those, no one list is right: a step that is asked
    /// for it, and never for [`positions_in`](Self::positions_in), refuses its calls.
    pub fn positions(&self) -> Vec<usize> {
        self.shared_positions(Side::Queries)
    }

    /// The same for its keys. They differ only if there are not as many keys as queries.
    pub fn key_positions(&self) -> Vec<usize> {
        self.shared_positions(Side::Keys)
    }

    /// [`positions`](Self::positions) within one batch entry. They differ only in a step of a cache
    /// whose entries have different lengths.
    pub fn positions_in(&self, entry: usize) -> Result<Vec<usize>> {
        self.step.iter().for_each(|step| step.asked.by_entry.store(true, Relaxed));
        self.entry_positions(entry)
    }

    /// The same, for this crate's own use.
    pub(crate) fn entry_positions(&self, entry: usize) -> Result<Vec<usize>> {
        let Some(step) = &self.step else { return Ok(self.positions()) };
        let batch = step.added.len();
        require!(entry < batch, "there is no entry {entry} in a cache with a batch of {batch}");
        Ok(self.positions_from(Side::Queries, step.added[entry].start))
    }

    fn shared_positions(&self, side: Side) -> Vec<usize> {
        // An empty list is right for every entry.
        let step = self.step.iter().filter(|_| self.split.shards[side as usize].len() > 0);
        step.for_each(|step| step.asked.shared.store(true, Relaxed));
        self.positions_from(side, self.step.as_ref().map_or(0, |step| step.origin))
    }

    fn positions_from(&self, side: Side, origin: usize) -> Vec<usize> {
        self.split.shards[side as usize].positions().map(|position| origin + position).collect()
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

    fn shard_of(&self, side: Side, rank: usize) -> Shard {
        self.split.deals[side as usize].shard(rank)
    }

    fn take<const D: usize, K: Basic>(
        &self,
        side: Side,
        whole: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        let (dims, tokens) = (whole.dims(), self.split.lengths()[side as usize]);
        check_axis(&dims, axis, tokens, "of the whole sequence")?;
        let shard = self.shard_of(side, self.ring.group.rank());
        if shard.len() == tokens {
            return Ok(whole);
        }
        if shard.len() == 0 {
            return Ok(whole.slice_dim(axis, 0..0));
        }
        let runs = shard.runs().map(|run| {
            let end = run.start + (run.len - 1) * run.step + 1;
            let slice = Slice::new(run.start as isize, Some(end as isize), run.step as isize);
            whole.clone().slice_dim(axis, slice)
        });
        Ok(Tensor::cat(runs.collect(), axis))
    }

    fn collect<const D: usize, K: Basic>(
        &self,
        side: Side,
        part: Tensor<D, K>,
        axis: usize,
    ) -> Result<Tensor<D, K>> {
        let (group, device) = (&self.ring.group, part.device());
        let check = || {
            let mut dims = part.dims();
            check_axis(&dims, axis, self.shard_of(side, group.rank()).len(), "of this rank")?;
            dims[axis] = self.split.lengths()[side as usize];
            let data = read(part)?;
            require!(
                !matches!(data.dtype(), DType::QFloat(_)),
                "quantised tensors cannot be gathered"
            );
            Ok(Gather { data, dims: dims.to_vec(), axis, plan: &self.split.summary })
        };
        let whole = self.ring.together(check(), |Gather { data, dims, axis, .. }, _| {
            let (dtype, tokens) = (data.dtype(), dims[axis]);
            let row = dims[axis + 1..].iter().product::<usize>() * dtype.size();
            let mut whole = zeroed::<u8>(&[dims[..axis].iter().product(), tokens, row])?;
            for (rank, part) in group.all_gather(data.as_bytes().to_vec())?.iter().enumerate() {
                let shard = self.shard_of(side, rank);
                if part.len() != whole.len() / tokens.max(1) * shard.len() {
                    let text = format!("rank {rank} sent a shard of the wrong size");
                    return Err(CommError::Serialization(text).into());
                }
                let mut rows = part.chunks_exact(row.max(1));
                for slab in whole.chunks_exact_mut((tokens * row).max(1)) {
                    for (position, bytes) in shard.positions().zip(&mut rows) {
                        slab[position * row..][..row].copy_from_slice(bytes);
                    }
                }
            }
            Ok(TensorData::from_bytes_vec(whole, dims, dtype))
        })?;
        let dtype = whole.dtype();
        Ok(Tensor::from_data(whole, (&device, dtype)))
    }
}

fn check_axis(dims: &[usize], axis: usize, tokens: usize, whose: &str) -> Result<()> {
    require!(axis < dims.len(), "a tensor of shape {dims:?} has no axis {axis}");
    require!(
        dims[axis] == tokens,
        "axis {axis} of a tensor of shape {dims:?} does not hold the {tokens} tokens {whose}"
    );
    Ok(())
}

struct Gather<'a> {
    plan: &'a str,
    data: TensorData,
    /// Of the whole tensor.
    dims: Vec<usize>,
    axis: usize,
}

impl fmt::Display for Gather<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "a gather of {} {:?} on axis {} ({})",
            self.data.dtype().name(),
            self.dims,
            self.axis,
            self.plan
        )
    }
}
