//! The masks that `bench` and `plan` make up, in place of tensors in a file.

use std::ops::Range;

use clap::Args;
use ring_attention_engine::Pattern;
use twox_hash::XxHash64;

use crate::{
    failure::{Result, require},
    flags::up_to,
    memory,
    problem::Masks,
};

/// About the bytes that a range takes: in the pattern, in a plan, and in a step's table.
const PER_RANGE: f64 = 64.0;

#[derive(Args)]
#[command(next_help_heading = "Masks of several ranges")]
pub(super) struct MaskFlags {
    /// Causal, with a prefix of N tokens and then --answers that see it but not each other
    #[arg(long, value_name = "N", group = "pattern", conflicts_with = "queries")]
    shared_prefix: Option<usize>,
    /// How many answers of equal length follow the shared prefix
    #[arg(long, value_name = "N", default_value = "8", value_parser = up_to(1 << 20), requires = "shared_prefix")]
    answers: usize,
    /// Each block of queries sees N blocks of keys at random places
    #[arg(long, value_name = "N", group = "pattern", value_parser = up_to(1 << 20))]
    random_blocks: Option<usize>,
    /// The tokens in each of those blocks; 1 gives each query keys of its own
    #[arg(long, value_name = "N", default_value = "128", value_parser = up_to(1 << 28), requires = "random_blocks")]
    block_size: usize,
    /// Causal, except that the tokens of each of these spans all see each other
    #[arg(long, value_name = "A..B,…", value_delimiter = ',', value_parser = span)]
    bidirectional: Option<Vec<Range<usize>>>,
}

fn span(text: &str) -> std::result::Result<Range<usize>, &'static str> {
    let ends = text.split_once("..");
    let span = ends.and_then(|(start, end)| Some(start.parse().ok()?..end.parse().ok()?));
    span.ok_or("expected the first token and the one past the last, such as 100..400")
}

impl MaskFlags {
    pub(super) fn masks(&self, queries: usize, keys: usize, seed: u64) -> Result<Masks> {
        let shared = self.shared_prefix.map(|prefix| self.with_prefix(prefix, keys));
        let random = self.random_blocks.map(|count| self.at_random(count, queries, keys, seed));
        Ok(Masks {
            patterns: shared.or(random).transpose()?.map(|pattern| vec![pattern]),
            bidirectional: self.bidirectional.clone().map(|spans| vec![spans]),
            ..Masks::default()
        })
    }

    fn with_prefix(&self, prefix: usize, tokens: usize) -> Result<Pattern> {
        require!(prefix <= tokens, "--shared-prefix {prefix} is longer than the {tokens} tokens");
        let (rest, answers) = (tokens - prefix, self.answers);
        let lengths =
            (0..answers).map(|answer| rest / answers + usize::from(answer < rest % answers));
        Ok(Pattern::shared_prefix(prefix, lengths)?)
    }

    /// A block may be drawn twice, and then counts once.
    fn at_random(&self, count: usize, queries: usize, keys: usize, seed: u64) -> Result<Pattern> {
        let [rows, columns] = [queries, keys].map(|tokens| tokens.div_ceil(self.block_size) as u64);
        memory::admit_reading("--random-blocks", PER_RANGE * rows as f64 * count as f64)?;
        let draw = move |row: u64, number: u64| {
            let hash = XxHash64::oneshot(seed, [row, number].map(u64::to_le_bytes).as_flattened());
            Some(hash.checked_rem(columns)? as usize)
        };
        let table =
            (0..rows).map(|row| (0..count as u64).filter_map(move |number| draw(row, number)));
        Ok(Pattern::blocks(self.block_size, table)?)
    }
}
