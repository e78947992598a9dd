//! Masks under which a query sees any number of ranges of keys.

use std::{
    fmt,
    hash::{Hash, Hasher},
    ops::{Range, RangeInclusive},
    sync::Arc,
};

use twox_hash::XxHash64;

use super::{
    interval::{Global, Interval, MAX_TOKENS},
    key_ranges::{KeyRanges, Listed, append},
};
use crate::error::{Result, require, reserve};

/// Any set of visible query-key pairs, for [`Sequence::pattern`](crate::Sequence::pattern). A call
/// costs what its visible pairs cost, and only visible keys are sent.
///
/// Neighbouring queries that see the same ranges share them in memory, and so do clones.
///
/// ```
/// use ring_attention_engine::{Pattern, Sequence};
///
/// // A prompt of 100 tokens, and two answers that see it but not each other.
/// let sequence = Sequence::new(150).pattern(Pattern::shared_prefix(100, [20, 30])?);
/// # sequence.check(1)?;
/// # Ok::<(), ring_attention_engine::Error>(())
/// ```
#[derive(Clone, PartialEq, Eq)]
pub struct Pattern(Arc<Bands>);

/// Some queries by some keys, for [`Pattern::rectangles`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rectangle {
    queries: Range<usize>,
    keys: Range<usize>,
    causal: bool,
}

impl Rectangle {
    /// Each of the `queries` sees all of the `keys`.
    pub fn full(queries: Range<usize>, keys: Range<usize>) -> Self {
        Self { queries, keys, causal: false }
    }

    /// The last of the `queries` sees all of the `keys`, and each earlier one sees one fewer.
    pub fn causal(queries: Range<usize>, keys: Range<usize>) -> Self {
        Self { queries, keys, causal: true }
    }

    /// What to add to a query to get the key just past the last that it sees.
    fn ceiling(&self) -> isize {
        if self.causal {
            self.keys.end as isize - self.queries.end as isize + 1
        } else {
            NO_CEILING
        }
    }
}

/// A run of tokens in a [`Pattern::tree`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Branch {
    parent: Option<usize>,
    tokens: usize,
}

impl Branch {
    /// So many tokens that follow no others.
    pub fn root(tokens: usize) -> Self {
        Self { parent: None, tokens }
    }

    /// So many tokens that continue an earlier branch, which is given by its place in the list.
    pub fn after(parent: usize, tokens: usize) -> Self {
        Self { parent: Some(parent), tokens }
    }
}

const NO_CEILING: isize = MAX_TOKENS as isize;

/// The queries from `first` to the next band's, which share a list of ranges.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Band {
    first: usize,
    /// Where the list lies in [`Bands::ranges`].
    list: Range<usize>,
    /// A query sees no key from its own index plus this.
    ceiling: isize,
    /// In a tree, the tokens before these that are not on the path to them.
    skipped: usize,
}

#[derive(PartialEq, Eq)]
struct Bands {
    bands: Vec<Band>,
    ranges: Vec<Listed<Global>>,
    /// The numbers of queries that it fits, and the fewest keys.
    queries: RangeInclusive<usize>,
    keys: usize,
    is_tree: bool,
    fingerprint: u64,
}

impl Bands {
    fn new() -> Self {
        let (bands, ranges) = (Vec::new(), Vec::new());
        Self { bands, ranges, queries: 0..=MAX_TOKENS, keys: 0, is_tree: false, fingerprint: 0 }
    }

    /// Starts a band at the query `first`. It takes the `keys`, which may overlap and be in any order.
    fn push(
        &mut self,
        first: usize,
        keys: &mut Vec<Interval<Global>>,
        ceiling: isize,
    ) -> Result<()> {
        let (start, limit) = (self.ranges.len(), Pattern::MAX_RANGES);
        require!(first <= MAX_TOKENS, "the pattern has more than {MAX_TOKENS} queries");
        require!(start + keys.len() <= limit, "the pattern has more than {limit} distinct ranges");
        reserve(&mut self.ranges, keys.len())?;
        reserve(&mut self.bands, 1)?;
        keys.sort_unstable_by_key(|range| range.start());
        keys.drain(..).for_each(|range| append(&mut self.ranges, start, range));
        let repeats = |last: &Band| {
            last.ceiling == ceiling && self.ranges[last.list.clone()] == self.ranges[start..]
        };
        match self.bands.last().is_some_and(repeats) {
            true => self.ranges.truncate(start),
            false => {
                self.bands.push(Band { first, list: start..self.ranges.len(), ceiling, skipped: 0 })
            }
        }
        Ok(())
    }

    fn last_key(&self) -> usize {
        self.ranges.iter().map(|range| range.keys.end()).max().unwrap_or(0)
    }

    fn finish(mut self) -> Pattern {
        let mut hasher = XxHash64::with_seed(0);
        self.bands.hash(&mut hasher);
        self.ranges.iter().for_each(|it| [it.keys.start(), it.keys.end()].hash(&mut hasher));
        self.fingerprint = hasher.finish();
        Pattern(Arc::new(self))
    }
}

fn checked(range: &Range<usize>, name: impl fmt::Display) -> Result<Interval<Global>> {
    require!(
        range.start <= range.end && range.end <= MAX_TOKENS,
        "{name} is {range:?}, which is not a range of tokens"
    );
    Ok(Interval::new(range.start, range.end))
}

impl Pattern {
    /// The most ranges in a pattern. Those that neighbouring queries share count once.
    pub const MAX_RANGES: usize = 1 << 28;

    /// For each query, its ranges of keys. They may overlap, be empty, and come in any order.
    pub fn ranges<R>(each_query: impl IntoIterator<Item = R>) -> Result<Self>
    where
        R: IntoIterator<Item = Range<usize>>,
    {
        let (mut all, mut keys, mut count) = (Bands::new(), Vec::new(), 0);
        for (query, ranges) in each_query.into_iter().enumerate() {
            for range in ranges {
                reserve(&mut keys, 1)?;
                keys.push(checked(&range, format_args!("a key range of query {query}"))?);
            }
            all.push(query, &mut keys, NO_CEILING)?;
            count += 1;
        }
        Ok(Bands { queries: count..=count, keys: all.last_key(), ..all }.finish())
    }

    /// Cuts the queries and the keys into blocks of `size`. For each block of queries, `each_row` has
    /// the numbers of the blocks of keys that it sees. The last block of either may be short.
    pub fn blocks<R>(size: usize, each_row: impl IntoIterator<Item = R>) -> Result<Self>
    where
        R: IntoIterator<Item = usize>,
    {
        require!(
            (1..=MAX_TOKENS).contains(&size),
            "blocks have {size} tokens, not 1 to {MAX_TOKENS}"
        );
        let (mut all, mut keys, mut end) = (Bands::new(), Vec::new(), 0);
        for (row, blocks) in each_row.into_iter().enumerate() {
            for block in blocks {
                let start = block.saturating_mul(size);
                require!(
                    start < MAX_TOKENS,
                    "row {row} has block {block}, past the limit of {MAX_TOKENS} keys"
                );
                reserve(&mut keys, 1)?;
                keys.push(Interval::new(start, MAX_TOKENS.min(start + size)));
                all.keys = all.keys.max(start + 1);
            }
            all.push(end, &mut keys, NO_CEILING)?;
            end += size;
        }
        Ok(Bands { queries: end.saturating_sub(size - 1)..=end, ..all }.finish())
    }

    /// The union of some rectangles, which may overlap. A query that is in none sees nothing.
    pub fn rectangles(rectangles: impl IntoIterator<Item = Rectangle>) -> Result<Self> {
        let mut waiting: Vec<_> = rectangles.into_iter().collect();
        for (index, Rectangle { queries, keys, .. }) in waiting.iter().enumerate() {
            checked(queries, format_args!("the queries of rectangle {index}"))?;
            checked(keys, format_args!("the keys of rectangle {index}"))?;
        }
        let mut cuts: Vec<_> =
            waiting.iter().flat_map(|it| [it.queries.start, it.queries.end]).collect();
        cuts.sort_unstable();
        cuts.dedup();
        waiting.sort_by_key(|it| std::cmp::Reverse(it.queries.start));

        let (mut all, mut keys, mut open) = (Bands::new(), Vec::new(), Vec::new());
        for queries in cuts.windows(2).map(|pair| pair[0]..pair[1]) {
            open.extend(std::iter::from_fn(|| {
                waiting.pop_if(|it| it.queries.start <= queries.start)
            }));
            open.retain(|it: &Rectangle| queries.start < it.queries.end);
            let seen = |it: &Rectangle, query: usize| {
                Interval::new(
                    it.keys.start,
                    it.keys.end.min(query.saturating_add_signed(it.ceiling())),
                )
            };
            // The queries can share a list if the lowest ceiling cuts no rectangle that has a higher one.
            let ceiling = open.iter().map(Rectangle::ceiling).min().unwrap_or(NO_CEILING);
            let lowest_end = queries.start.saturating_add_signed(ceiling);
            if open.iter().all(|it| it.ceiling() == ceiling || it.keys.end <= lowest_end) {
                keys.extend(open.iter().map(|it| Interval::new(it.keys.start, it.keys.end)));
                all.push(queries.start, &mut keys, ceiling)?;
                continue;
            }
            for query in queries {
                keys.extend(open.iter().map(|it| seen(it, query)));
                all.push(query, &mut keys, NO_CEILING)?;
            }
        }
        let end = cuts.last().copied().unwrap_or(0);
        all.push(end, &mut keys, NO_CEILING)?;
        Ok(Bands { queries: end..=MAX_TOKENS, keys: all.last_key(), ..all }.finish())
    }

    /// A tree of branches, which lie one after another in the sequence. A token sees its own branch
    /// causally, and all of that branch's ancestors. Tokens after the last branch see nothing.
    ///
    /// [`position_ids`](crate::Attention::position_ids) then counts along each path from a root, so a
    /// model with rotary embeddings gives each path the result that it would have alone.
    pub fn tree(branches: impl IntoIterator<Item = Branch>) -> Result<Self> {
        let (mut all, mut keys, mut end) = (Bands::new(), Vec::new(), 0usize);
        // For each branch, the band that has the path through its end.
        let mut paths: Vec<usize> = Vec::new();
        for (index, Branch { parent, tokens }) in branches.into_iter().enumerate() {
            if let Some(parent) = parent {
                require!(
                    parent < index,
                    "branch {index} continues branch {parent}, which is not an earlier one"
                );
                keys.extend(
                    all.ranges[all.bands[paths[parent]].list.clone()].iter().map(|it| it.keys),
                );
            }
            let skipped = end - keys.iter().map(|range| range.len()).sum::<usize>();
            keys.push(checked(&(end..end.saturating_add(tokens)), format_args!("branch {index}"))?);
            all.push(end, &mut keys, 1)?;
            paths.push(all.bands.len() - 1);
            if tokens > 0 {
                all.bands[paths[index]].skipped = skipped;
            }
            end += tokens;
        }
        all.push(end, &mut keys, NO_CEILING)?;
        Ok(Bands { queries: end..=MAX_TOKENS, keys: end, is_tree: true, ..all }.finish())
    }

    /// The [tree](Self::tree) of a `prefix` of so many tokens, and `answers` of these lengths that each
    /// continue it.
    pub fn shared_prefix(prefix: usize, answers: impl IntoIterator<Item = usize>) -> Result<Self> {
        let answers = answers.into_iter().map(|tokens| Branch::after(0, tokens));
        Self::tree([Branch::root(prefix)].into_iter().chain(answers))
    }

    pub(super) fn check(&self, queries: usize, keys: usize) -> Result<()> {
        let (least, most) = (*self.0.queries.start(), *self.0.queries.end());
        require!(
            least <= queries,
            "the key ranges are for at least {least} queries, but there are {queries}"
        );
        require!(
            queries <= most,
            "the key ranges are for at most {most} queries, but there are {queries}"
        );
        require!(self.0.keys <= keys, "the key ranges reach {}, past the {keys} keys", self.0.keys);
        require!(
            !self.0.is_tree || queries == keys,
            "a tree needs as many queries as keys, not {queries} and {keys}: use rectangles"
        );
        Ok(())
    }

    /// The number of the band that has `query`.
    fn band(&self, query: usize) -> Option<usize> {
        self.0.bands.partition_point(|band| band.first <= query).checked_sub(1)
    }

    /// What `query` sees within `bounds`. Lists are numbered below [`MAX_RANGES`](Self::MAX_RANGES).
    pub(super) fn seen(&self, query: usize, bounds: Interval<Global>) -> KeyRanges<'_, Global> {
        let Some(band) = self.band(query) else { return KeyRanges::single(Interval::default()) };
        let Band { list, ceiling, .. } = &self.0.bands[band];
        let end = bounds.end().min(query.saturating_add_signed(*ceiling));
        KeyRanges::listed(
            &self.0.ranges[list.clone()],
            list.start,
            Interval::new(bounds.start(), end),
        )
    }

    pub(crate) fn has(&self, query: usize, key: usize) -> bool {
        key < MAX_TOKENS && self.seen(query, Interval::new(key, key + 1)).len() > 0
    }

    /// In a tree, the tokens before `query` that are not on the path to it.
    pub(crate) fn skipped(&self, query: usize) -> usize {
        self.band(query).map_or(0, |band| self.0.bands[band].skipped)
    }
}

impl Hash for Pattern {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        self.0.fingerprint.hash(hasher);
    }
}

impl fmt::Debug for Pattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Pattern({} ranges, #{:016x})", self.0.ranges.len(), self.0.fingerprint)
    }
}
