//! Algorithms that work in place, on one buffer that is cut into a block for each rank.

use std::ops::Range;

use super::{
    schedule::{self, Step},
    steps::{DOUBLING, RING, is_small, transfer},
};
use crate::{CommError, CommResult, Communicator, Element, Group, Reduction, group::Neighbours};

/// The ring moves each block in chunks. On one host a chunk has this many bytes, so that it stays
/// in the cache between being received, combined and sent on.
const CHUNK_ON_ONE_HOST: usize = 256 << 10;
/// Between hosts, a chunk must take longer to send than a round trip does, or the link would idle.
const CHUNK_BETWEEN_HOSTS: usize = 4 << 20;

pub(super) struct Blocks<'a> {
    group: &'a Group,
    /// Where each block starts, and where the last ends.
    starts: Vec<usize>,
    steps: Vec<Step>,
    /// The length of a chunk, if blocks are cut into them.
    chunk: Option<usize>,
}

impl<'a> Blocks<'a> {
    /// Blocks of these lengths, for elements of type `T`.
    pub(super) fn new<T>(group: &'a Group, counts: impl Iterator<Item = usize>) -> Self {
        let ends = counts.scan(0, |end, count| {
            *end += count;
            Some(*end)
        });
        let (starts, ranks): (Vec<_>, _) =
            ([0].into_iter().chain(ends).collect(), group.world_size());
        if is_small::<T>(starts[ranks] / ranks) {
            return Self { group, starts, steps: schedule::doubling(ranks), chunk: None };
        }
        let spans_hosts = group.hosts().iter().any(|&host| host > 0);
        let bytes = if spans_hosts { CHUNK_BETWEEN_HOSTS } else { CHUNK_ON_ONE_HOST };
        let chunk = Some(bytes / size_of::<T>());
        Self { group, starts, steps: schedule::ring(ranks), chunk }
    }

    /// `length` elements, shared out evenly.
    pub(super) fn even<T>(group: &'a Group, length: usize) -> Self {
        let ranks = group.world_size();
        Self::new::<T>(group, (0..ranks).map(|r| length / ranks + usize::from(r < length % ranks)))
    }

    pub(super) fn algorithm(&self) -> &'static str {
        if self.chunk.is_some() { RING } else { DOUBLING }
    }

    pub(super) fn of(&self, rank: usize) -> Range<usize> {
        self.starts[rank]..self.starts[rank + 1]
    }

    /// Copies each rank's own block to all the others.
    pub(super) fn all_gather<T: Element>(&self, values: &mut [T]) -> CommResult<()> {
        self.chunks().try_for_each(|chunk| self.all_gather_chunk(values, chunk))
    }

    /// Leaves the reduction over all ranks in each rank's own block, and with `then_gather`, in
    /// every block. Each value is reduced by one rank alone, so all ranks get the same bits.
    pub(super) fn reduce<T: Element>(
        &self,
        values: &mut [T],
        reduction: Reduction,
        then_gather: bool,
    ) -> CommResult<()> {
        let mut scratch = Vec::new();
        for chunk in self.chunks() {
            for &step in self.steps.iter().rev() {
                let Neighbours { next: ahead, previous: behind } =
                    self.group.neighbours(step.distance);
                let kept = self.ranges(step, self.group.rank(), chunk);
                let lengths = kept.each_ref().map(Range::len);
                scratch.resize(scratch.len().max(lengths[0] + lengths[1]), T::zeroed());
                let (first, second) = scratch.split_at_mut(lengths[0]);
                let receives = [(ahead, &mut *first), (ahead, &mut second[..lengths[1]])];
                let sends = self.ranges(step, behind, chunk).map(|range| (behind, &values[range]));
                transfer(self.group, sends, receives)?;
                for (range, others) in kept.into_iter().zip([first, second]) {
                    reduction.combine(&mut values[range], others);
                }
            }
            if then_gather {
                self.all_gather_chunk(values, chunk)?;
            }
        }
        Ok(())
    }

    fn all_gather_chunk<T: Element>(&self, values: &mut [T], chunk: usize) -> CommResult<()> {
        for &step in &self.steps {
            let Neighbours { next: ahead, previous: behind } = self.group.neighbours(step.distance);
            let [[a, b], [c, d]] = [self.group.rank(), behind].map(|r| self.ranges(step, r, chunk));
            let [a, b, c, d] = (values.get_disjoint_mut([a, b, c, d]))
                .map_err(|error| self.group.fail(CommError::InvalidConfig(error.to_string())))?;
            transfer(self.group, [(ahead, &*a), (ahead, &*b)], [(behind, c), (behind, d)])?;
        }
        Ok(())
    }

    fn chunks(&self) -> Range<usize> {
        let longest = (0..self.group.world_size()).map(|rank| self.of(rank).len()).max();
        0..self.chunk.map_or(1, |length| longest.unwrap_or(0).div_ceil(length))
    }

    /// The elements that `sender` passes on in a step.
    fn ranges(&self, step: Step, sender: usize, chunk: usize) -> [Range<usize>; 2] {
        step.blocks(sender, self.group.world_size()).map(|blocks| {
            let (mut start, mut end) = (self.starts[blocks.start], self.starts[blocks.end]);
            if let Some(length) = self.chunk {
                start += chunk * length;
                end = end.min(start + length);
            }
            if start < end { start..end } else { 0..0 }
        })
    }
}
