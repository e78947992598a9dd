//! Which tokens a rank holds, and putting the ranks' parts of a tensor together again.

use std::sync::atomic::Ordering::Relaxed;

use comm_core::{Collectives, CommError, ElementType};

use super::attention::Attention;
use crate::{
    error::{Result, require, zeroed},
    plan::{Partition, Shard},
    spec::Pattern,
};

/// Queries and keys are sharded alike, unless their numbers differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Side {
    /// The tokens of q and of the output.
    Queries,
    /// The tokens of k and v.
    Keys,
}

/// The positions `start`, `start + step` and so on, below `end`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct TokenSlice {
    /// The first.
    pub start: usize,
    /// One past the last.
    pub end: usize,
    /// From one to the next.
    pub step: usize,
}

impl Attention {
    fn partition(&self, side: Side) -> &Partition {
        match side {
            Side::Queries => &self.sharded.partitions.queries,
            Side::Keys => &self.sharded.partitions.keys,
        }
    }

    fn own(&self, side: Side) -> &Shard {
        match side {
            Side::Queries => &self.sharded.queries,
            Side::Keys => &self.sharded.keys,
        }
    }

    /// How many tokens this rank holds.
    pub fn own_tokens(&self, side: Side) -> usize {
        self.own(side).len()
    }

    /// How many all ranks hold together. In a cache's step, those are the new ones.
    pub fn all_tokens(&self, side: Side) -> usize {
        self.partition(side).tokens
    }

    /// The global position of each of this rank's tokens, in rising order: for rotary embeddings,
    /// or to load only this rank's tokens. In a cache's step each is within its own sequence.
    /// Where the entries of a padded step have had different numbers of tokens, no one list is right: a step that is asked
    /// for it, and never for [`positions_in`](Self::positions_in), refuses its calls.
    pub fn positions(&self, side: Side) -> Vec<usize> {
        let origin = match &self.step {
            Some(step) if !step.is_padded() => return self.position_ids().swap_remove(0),
            // An empty list is right for every entry.
            Some(step) if self.own_tokens(side) > 0 => {
                step.asked.shared.store(true, Relaxed);
                step.origin
            }
            _ => 0,
        };
        self.own(side).positions().map(|position| origin + position).collect()
    }

    /// The [`positions`](Self::positions) of the queries within one batch entry. They differ only in a
    /// step of a cache whose entries have different lengths.
    pub fn positions_in(&self, entry: usize) -> Result<Vec<usize>> {
        let Some((step, places)) = self.step.as_ref().zip(self.sharded.places()) else {
            return Ok(self.positions(Side::Queries));
        };
        step.asked.by_entry.store(true, Relaxed);
        let batch = step.batch();
        require!(entry < batch, "there is no entry {entry} in a cache with a batch of {batch}");
        Ok(self.own_of(&places.queries[entry]))
    }

    /// What rotary embeddings should turn each of this rank's queries by, as one list for the whole
    /// batch or one for each entry. They are the [`positions`](Self::positions), except that in a
    /// [tree](crate::Pattern::tree) they count along each path, and in a cache's step from each entry's
    /// own length.
    pub fn position_ids(&self) -> Vec<Vec<usize>> {
        if let Some(places) = self.sharded.places() {
            return places.queries.iter().map(|all| self.own_of(all)).collect();
        }
        let positions = || self.own(Side::Queries).positions();
        let along = |pattern: &Pattern| positions().map(|at| at - pattern.skipped(at)).collect();
        let patterns = self.sharded.sequence.patterns.as_ref();
        patterns.map_or_else(|| vec![positions().collect()], |all| all.iter().map(along).collect())
    }

    fn own_of(&self, positions: &[u32]) -> Vec<usize> {
        self.own(Side::Queries).positions().map(|token| positions[token] as usize).collect()
    }

    /// This rank's tokens, as slices to be joined in order, of a tensor of `shape` that has all of
    /// them on `axis`.
    pub fn slices(&self, side: Side, shape: &[usize], axis: usize) -> Result<Vec<TokenSlice>> {
        check_axis(shape, axis, self.all_tokens(side), "of the whole sequence")?;
        let slices = self.own(side).runs().map(|run| TokenSlice {
            start: run.start,
            end: run.start + (run.len - 1) * run.step + 1,
            step: run.step,
        });
        Ok(slices.collect())
    }

    /// Gives every rank the bytes of a whole tensor, with its tokens in their own order. It is
    /// collective. `part` is contiguous, in this `shape`, with this rank's tokens on `axis`.
    pub fn gather(
        &self,
        side: Side,
        part: &[u8],
        dtype: ElementType,
        shape: &[usize],
        axis: usize,
    ) -> Result<Vec<u8>> {
        let (tokens, mut whole_shape) = (self.all_tokens(side), shape.to_vec());
        let bytes =
            |axes: &[usize]| axes.iter().fold(dtype.size(), |all, &n| all.saturating_mul(n));
        let signature =
            check_axis(shape, axis, self.own_tokens(side), "of this rank").and_then(|()| {
                let given = part.len();
                require!(
                    given == bytes(shape),
                    "{given} bytes are not a tensor of {dtype} {shape:?}"
                );
                whole_shape[axis] = tokens;
                let sequence = &self.sharded.signature;
                Ok(format!("a gather of {dtype} {whole_shape:?} on axis {axis} ({sequence})"))
            });
        self.rank.collective(signature, |_, group| {
            let (mut whole, row) =
                (zeroed::<u8>(&[bytes(&whole_shape)])?, bytes(&shape[axis + 1..]));
            for (rank, part) in group.all_gather(part.to_vec())?.iter().enumerate() {
                let shard = self.partition(side).shard(rank);
                if part.len() != whole.len() / tokens.max(1) * shard.len() {
                    let text = format!("rank {rank} sent a shard of the wrong size");
                    return Err(CommError::Serialization(text).into());
                }
                let mut rows = part.chunks_exact(row.max(1));
                for slab in whole.chunks_exact_mut(tokens.saturating_mul(row).max(1)) {
                    for (position, bytes) in shard.positions().zip(&mut rows) {
                        slab[position * row..][..row].copy_from_slice(bytes);
                    }
                }
            }
            Ok(whole)
        })
    }
}

fn check_axis(shape: &[usize], axis: usize, tokens: usize, whose: &str) -> Result<()> {
    require!(axis < shape.len(), "a tensor of shape {shape:?} has no axis {axis}");
    require!(
        shape[axis] == tokens,
        "axis {axis} of a tensor of shape {shape:?} does not hold the {tokens} tokens {whose}"
    );
    Ok(())
}
