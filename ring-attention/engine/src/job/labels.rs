//! Which tokens have a next one to predict.

use std::ops::Range;

use super::attention::Attention;
use crate::{
    error::{Result, collected},
    spec::Mask,
};

impl Attention {
    /// For `[batch, this rank's queries]`, whether the token that follows in the whole sequence is a
    /// label. It is not at the end of the sequence or of a document, in padding, or where that token's
    /// [key range](crate::Sequence::key_ranges) leaves this one out.
    pub fn has_labels(&self, batch: usize) -> Result<Vec<bool>> {
        let (sequence, length) = (&self.sharded.sequence, self.sharded.lengths().queries);
        self.sharded.batch.check(batch)?;
        let mask = Mask::new(sequence)?;
        let has_label = |entry: usize, position: usize| {
            let earlier = self.append.as_ref().and_then(|append| append.added.get(entry));
            let real = sequence.key_lengths.as_ref().map_or(length, |lengths| {
                (lengths[entry] - earlier.map_or(0, |added| added.start)).min(length)
            });
            let in_one_document = |ends: &Vec<usize>| {
                let next = ends.partition_point(|&end| end <= position);
                next > 0 && ends.get(next).is_some_and(|&end| position + 1 < end)
            };
            let seen_by_next = |lists: &Vec<Vec<Range<usize>>>| {
                let key = mask.place(mask.batch().variant(entry), position);
                let next = &lists[entry.min(lists.len() - 1)][position + 1];
                usize::try_from(key).is_ok_and(|key| next.contains(&key))
            };
            position + 1 < real
                && sequence.cu_seqlens.as_ref().is_none_or(in_one_document)
                && sequence.key_ranges.as_ref().is_none_or(seen_by_next)
        };
        let own = &self.sharded.queries;
        let of_entry = |entry| own.positions().map(move |position| has_label(entry, position));
        collected(batch.saturating_mul(own.len()), (0..batch).flat_map(of_entry))
    }
}
