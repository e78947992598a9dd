//! Which tokens have a next one to predict.

use super::attention::Attention;
use crate::{
    error::{Result, collected},
    spec::{Interval, Mask, of_entry},
};

impl Attention {
    /// For `[batch, this rank's queries]`, whether the token that follows in the whole sequence is a
    /// label. It is not at the end of the sequence or of a document, or in padding. Nor is it
    /// where that token's key ranges leave this one out, or where a bidirectional span or prefix lets
    /// this one see it.
    pub fn has_labels(&self, batch: usize) -> Result<Vec<bool>> {
        let (sequence, length) = (&self.sharded.sequence, self.sharded.lengths().queries);
        self.sharded.batch.check(batch)?;
        let (mask, own) = (Mask::new(sequence)?, &self.sharded.queries);
        if let Some(step) = &self.step {
            let of_one = |entry| own.positions().map(move |column| step.has_label(entry, column));
            return collected(batch.saturating_mul(own.len()), (0..batch).flat_map(of_one));
        }
        let of_one = |entry: usize| {
            let first = sequence.left_padding.as_ref().map_or(0, |counts| counts[entry]);
            let end =
                sequence.key_lengths.as_ref().map_or(length, |lengths| lengths[entry].min(length));
            let mut reader = mask.reader(mask.batch().variant(entry));
            own.positions().map(move |position| {
                let place = reader.place(position);
                let mut sees = |query: usize, key: i128| {
                    let mut one =
                        |key| reader.seen(query).within(Interval::new(key, key + 1)).len() > 0;
                    (0..sequence.keys as i128).contains(&key) && one(key as usize)
                };
                let in_one_document = |ends: &Vec<usize>| {
                    let next = ends.partition_point(|&end| end <= position);
                    next > 0 && ends.get(next).is_some_and(|&end| position + 1 < end)
                };
                let listed = |position: usize| {
                    let given = of_entry(&sequence.key_ranges, entry).map(|all| &all[position]);
                    let pattern = of_entry(&sequence.patterns, entry);
                    usize::try_from(place).map_or(given.is_none() && pattern.is_none(), |key| {
                        given.is_none_or(|range| range.contains(&key))
                            && pattern.is_none_or(|pattern| pattern.has(position, key))
                    })
                };
                position + 1 < end
                    && (first == 0 || first as i128 <= place)
                    && of_entry(&sequence.cu_seqlens, entry).is_none_or(in_one_document)
                    && listed(position + 1)
                    && !(sequence.causal && sees(position, place + 1))
            })
        };
        collected(batch.saturating_mul(own.len()), (0..batch).flat_map(of_one))
    }
}
