//! Checks a sequence's options against its lengths and against each other.

use super::sequence::Sequence;
use crate::error::{Result, require};

/// The most rows in a mask: its queries, times the batch size if it depends on the entry.
const MAX_ROWS: usize = 1 << 30;

/// The batch size that a mask requires, if any of its options has a value for each batch entry.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct BatchSize(Option<FixedBatch>);

#[derive(Clone, Copy, Debug)]
struct FixedBatch {
    size: usize,
    /// The name of the option that fixed it, for error messages.
    option: &'static str,
}

impl BatchSize {
    fn fix(&mut self, size: usize, option: &'static str) -> Result<()> {
        let FixedBatch { size: fixed, option: by } =
            *self.0.get_or_insert(FixedBatch { size, option });
        require!(
            size == fixed,
            "{option} is for a batch of {size}, but {by} is for one of {fixed}"
        );
        Ok(())
    }

    /// Numbers the values of an option that has one for all batch entries, or one for each.
    fn entries<'a, T>(
        &mut self,
        values: &'a Option<Vec<T>>,
        option: &'static str,
    ) -> Result<impl Iterator<Item = (usize, &'a T)> + use<'a, T>> {
        if let Some(each) = values.as_ref().filter(|values| values.len() != 1) {
            self.fix(each.len(), option)?;
        }
        Ok(values.iter().flatten().enumerate())
    }

    pub(crate) fn check(self, batch: usize) -> Result<()> {
        let Some(FixedBatch { size: fixed, option: by }) = self.0 else { return Ok(()) };
        require!(batch == fixed, "{by} is for a batch of {fixed}, but q has a batch of {batch}");
        Ok(())
    }

    /// The number of variants of the mask: one for each batch entry, or one that all entries share.
    pub(crate) fn variants(self) -> usize {
        self.0.map_or(1, |fixed| fixed.size)
    }

    /// The variant that a batch entry uses.
    pub(crate) fn variant(self, entry: usize) -> usize {
        self.0.map_or(0, |_| entry)
    }
}

impl Sequence {
    /// Checks the options against each other and against a batch size, without any ranks.
    pub fn check(&self, batch: usize) -> Result<()> {
        self.check_options()?.check(batch)
    }

    pub(super) fn check_options(&self) -> Result<BatchSize> {
        let Self { queries, keys, .. } = *self;
        let (tokens, limit) = (queries.max(keys), Self::MAX_TOKENS);
        require!(tokens <= limit, "{tokens} tokens are past the limit of {limit}");
        require!(self.chunks != Some(0), "chunks must have at least one token");

        let mut batch = BatchSize::default();
        for (name, counts) in
            [("key_lengths", &self.key_lengths), ("left_padding", &self.left_padding)]
        {
            let Some(counts) = counts else { continue };
            batch.fix(counts.len(), name)?;
            for (entry, &count) in counts.iter().enumerate() {
                require!(count <= keys, "{name}[{entry}] is {count}, past the {keys} keys");
            }
        }
        if let Some(offsets) = &self.query_offset {
            batch.fix(offsets.len(), "query_offset")?;
        }
        for (entry, list) in batch.entries(&self.key_ranges, "key_ranges")? {
            let given = list.len();
            require!(given == queries, "key_ranges has {given} ranges for {queries} queries");
            for (query, range) in list.iter().enumerate() {
                require!(
                    range.start <= range.end && range.end <= keys,
                    "key_ranges[{entry}][{query}] is {range:?}, which is not a range within the \
                     {keys} keys"
                );
            }
        }
        for (_, pattern) in batch.entries(&self.patterns, "the list of patterns")? {
            pattern.check(queries, keys)?;
        }
        for (entry, spans) in batch.entries(&self.bidirectional, "bidirectional")? {
            let mut end = 0;
            for (index, span) in spans.iter().enumerate() {
                require!(
                    end <= span.start && span.start <= span.end && span.end <= keys,
                    "bidirectional[{entry}][{index}] is {span:?}, but spans must rise, not overlap, \
                     and lie within the {keys} keys"
                );
                end = span.end;
            }
        }
        self.check_documents(&mut batch)?;
        let variants = batch.variants();
        require!(
            variants.saturating_mul(queries) <= MAX_ROWS,
            "{variants} masks of {queries} queries are past the limit of {MAX_ROWS} in all"
        );
        Ok(batch)
    }

    fn check_documents(&self, batch: &mut BatchSize) -> Result<()> {
        let Self { queries, keys, .. } = *self;
        if self.cu_seqlens.is_none() {
            require!(self.cu_seqlens_k.is_none(), "cu_seqlens_k is given without cu_seqlens");
            return Ok(());
        }
        let name = if self.has_position_ids { "position_ids" } else { "cu_seqlens" };
        require!(
            self.query_offset.is_none(),
            "query_offset cannot be given with {name}: in each document, the last query meets the \
             last key"
        );
        for (_, q_ends) in batch.entries(&self.cu_seqlens, name)? {
            let ids = q_ends.last().copied().unwrap_or(0);
            require!(
                !self.has_position_ids || (ids, ids) == (queries, keys),
                "position_ids has {ids} ids, but there are {queries} queries and {keys} keys"
            );
            let (k_name, k_ends) =
                self.cu_seqlens_k.as_ref().map_or((name, q_ends), |ends| ("cu_seqlens_k", ends));
            check_boundaries(name, q_ends, queries, "queries")?;
            check_boundaries(k_name, k_ends, keys, "keys")?;
            let (of_q, of_k) = (q_ends.len(), k_ends.len());
            require!(of_q == of_k, "cu_seqlens_k has {of_k} boundaries, but {name} has {of_q}");
        }
        Ok(())
    }
}

fn check_boundaries(name: &str, ends: &[usize], tokens: usize, what: &str) -> Result<()> {
    require!(!ends.is_empty(), "{name} is empty; it needs one more entry than there are documents");
    for (index, pair) in ends.windows(2).enumerate() {
        let (at, from, to) = (index + 1, pair[0], pair[1]);
        require!(
            from <= to,
            "{name}[{at}] falls from {from} to {to}; boundaries must not decrease"
        );
    }
    let last = ends[ends.len() - 1];
    require!(last <= tokens, "{name} ends at {last}, past the {tokens} {what}");
    Ok(())
}
