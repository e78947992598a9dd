//! The table of a K/V block, as `code/table.cuh` reads it, and the tables that a stream keeps.
//!
//! All the layers and head chunks of a plan have the same tables. So each is found by a hash of what it
//! is made from, and is worked out and uploaded once.

use std::{
    collections::HashMap,
    sync::{Mutex, PoisonError},
};

use bytemuck::{Pod, cast_slice};
use comm_core::Memory;
use twox_hash::XxHash3_128;

use super::{
    super::{Cuda, CudaBuffer},
    tasks::{Task, Tiling},
};
use crate::{
    device::{HeadRows, sweeps::alike},
    error::{Error, Result, reserve},
    spec::{Interval, Packed},
};

/// The words of a `Head`, and the place of its tasks within it.
const HEAD: usize = 12;
const TASKS: usize = 6;
/// A stream forgets its tables once they take this much. Decoding makes new ones at every step.
const KEPT_BYTES: usize = 64 << 20;
/// What the smallest table is taken to cost.
const LEAST_BYTES: usize = 16 << 10;

/// Words on the device, with what a launch needs to know of them.
#[derive(Clone, Debug)]
pub(crate) struct Table {
    pub(crate) words: CudaBuffer,
    pub(crate) sizes: Sizes,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Sizes {
    /// The most tasks that a head has, and the most rows and steps that a task has.
    pub(crate) tasks: usize,
    pub(crate) rows: usize,
    pub(crate) longest: usize,
    /// Of all the tasks of all heads.
    pub(crate) steps: usize,
}

#[derive(Default)]
struct Kept {
    tables: HashMap<(u128, Option<Tiling>), Table>,
    bytes: usize,
}

/// The table that is made from `bytes` and a `tiling`. `make` is called only if the stream lacks it.
fn kept(
    cuda: &Cuda,
    key: (u128, Option<Tiling>),
    make: impl FnOnce() -> Result<Table>,
) -> Result<Table> {
    let lock = || cuda.per_stream::<Mutex<Kept>>().lock().unwrap_or_else(PoisonError::into_inner);
    if let Some(table) = lock().tables.get(&key) {
        return Ok(table.clone());
    }
    let (table, mut kept) = (make()?, lock());
    if kept.bytes > KEPT_BYTES {
        *kept = Kept::default();
    }
    kept.bytes += table.words.size().max(LEAST_BYTES);
    kept.tables.insert(key, table.clone());
    Ok(table)
}

/// `values` on the device, for kernels to read.
pub(crate) fn constant<T: Pod>(cuda: &Cuda, values: &[T]) -> Result<CudaBuffer> {
    let upload = || Ok(Table { words: cuda.table(values)?, sizes: Sizes::default() });
    Ok(kept(cuda, (XxHash3_128::oneshot(cast_slice(values)), None), upload)?.words)
}

impl Table {
    /// `element` is the bytes that the starts of the `heads` are counted in. They are stored from those
    /// of the first head, so that all head chunks share a table.
    pub(crate) fn new(
        cuda: &Cuda,
        heads: &[HeadRows],
        element: usize,
        tiling: &Tiling,
    ) -> Result<Self> {
        let mut words = Words::describe(heads, element)?;
        // The words do not tell padding from a last query that sees nothing.
        let queries = heads.first().map_or(0, |head| head.ranges.len());
        let hash = XxHash3_128::oneshot_with_seed(queries as u64, cast_slice(&words.0));
        kept(cuda, (hash, Some(tiling.clone())), || {
            let sizes = words.add_tasks(heads, tiling)?;
            Ok(Self { words: cuda.table(&words.0)?, sizes })
        })
    }
}

struct Words(Vec<u32>);

impl Words {
    /// All but the tasks.
    fn describe(heads: &[HeadRows], element: usize) -> Result<Self> {
        let (mut words, mut number) = (Self(vec![0; heads.len() * HEAD]), 0);
        for same in heads.chunk_by(alike) {
            let HeadRows { ranges, positions, .. } = same[0];
            let hulls =
                words.append(2 * ranges.len(), ranges.iter().flat_map(|it| ends(it.hull)))?;
            let mut lists = 0;
            if ranges.has_gaps() {
                let (listed, places) = ranges.lists();
                let listed: Vec<_> = listed.flat_map(ends).collect();
                let first = words.append(listed.len(), listed)?;
                let places = places.flatten().map(|range| first + 2 * range as usize);
                lists = words.append(2 * ranges.len(), places)?;
            }
            let positions =
                words.append(positions.len(), positions.iter().map(|&it| it as usize))?;
            let (mut latest, mut pages): (&[u32], _) = (&[], 0);
            for head in same {
                // The heads of a batch entry share their pages.
                if !std::ptr::eq(latest, head.pages.0) {
                    latest = head.pages.0;
                    pages = words.append(latest.len(), latest.iter().map(|&it| it as usize))?;
                }
                let offset = |(own, first): (usize, usize)| {
                    let bytes =
                        (own as u64).wrapping_sub(first as u64).wrapping_mul(element as u64);
                    [bytes as u32, (bytes >> 32) as u32]
                };
                let offsets = head.starts.zip(heads[0].starts).into_iter().flat_map(offset);
                let rest = [head.rows.start, head.rows.len(), 0, 0, hulls, lists, positions, pages];
                let own = offsets.chain(rest.map(|word| word as u32));
                words.0[number * HEAD..].iter_mut().zip(own).for_each(|(to, word)| *to = word);
                number += 1;
            }
        }
        Ok(words)
    }

    fn add_tasks(&mut self, heads: &[HeadRows], tiling: &Tiling) -> Result<Sizes> {
        let (mut sizes, mut number) = (Sizes::default(), 0);
        for same in heads.chunk_by(alike) {
            let tasks = tiling.tasks(same[0].ranges, same[0].rows.len(), heads.len());
            let mut listed = Vec::new();
            for task @ Task { rows, runs, after } in &tasks {
                let words = runs
                    .iter()
                    .flat_map(|run| [run.first, run.steps, run.is_partial.into(), run.bound]);
                let (runs, steps) = (self.append(4 * runs.len(), words)?, task.steps());
                listed.extend([rows.start, rows.len(), runs, steps, *after, 0, 0, 0]);
                sizes.rows = sizes.rows.max(rows.len());
                sizes.longest = sizes.longest.max(steps);
                sizes.steps += steps * same.len();
            }
            sizes.tasks = sizes.tasks.max(tasks.len());
            let place = [self.append(listed.len(), listed)? as u32, tasks.len() as u32];
            for _ in same {
                self.0[number * HEAD + TASKS..][..2].copy_from_slice(&place);
                number += 1;
            }
        }
        Ok(sizes)
    }

    /// Appends so many `words` at a multiple of 16 bytes, and returns their place.
    fn append(&mut self, count: usize, words: impl IntoIterator<Item = usize>) -> Result<usize> {
        let start = self.0.len().next_multiple_of(4);
        if u32::try_from(start + count).is_err() {
            return Err(Error::Exhausted("a block's mask is past 16 GiB: use more ranks".into()));
        }
        reserve(&mut self.0, count + 3)?;
        self.0.resize(start, 0);
        self.0.extend(words.into_iter().map(|word| word as u32));
        Ok(start)
    }
}

fn ends(range: Interval<Packed>) -> [usize; 2] {
    [range.start(), range.end()]
}

#[cfg(test)]
mod tests {
    use super::{super::tasks::Owner, *};
    use crate::spec::{Kv, Mask, RangeTable, Sequence};

    #[test]
    #[ignore = "needs an NVIDIA GPU or the simulator"]
    fn layers_and_head_chunks_share_a_table_and_other_masks_do_not() {
        let (cuda, mut seen) = (Cuda::open(0).unwrap(), Vec::new());
        // The hundredth query sees no key.
        let mut is_new = |queries: usize, window: usize, first_head: usize, keys| {
            let sequence = Sequence::new(100).documents([0, 99]).window(window);
            let mut reader = Mask::new(&sequence).unwrap().reader(0);
            let mut ranges = RangeTable::new(queries).unwrap();
            let packed = |keys: Interval<_>| match keys.is_empty() {
                true => Interval::new(0, 0),
                false => Interval::new(keys.start(), keys.end()),
            };
            (0..queries).for_each(|query| ranges.push(reader.seen(query), packed).unwrap());
            let heads = [0, 1].map(|head| HeadRows {
                rows: head * 100..(head + 1) * 100,
                starts: Kv { k: (first_head + head) * 800, v: (first_head + head) * 1600 },
                pages: Default::default(),
                ranges: &ranges,
                positions: &[],
            });
            let owner = Owner::Keys { ordered: true, shares: None };
            let tiling = Tiling { rows: 16, keys, group: 1, owner };
            let words = Table::new(&cuda, &heads, 2, &tiling).unwrap().words;
            let is_new = seen.iter().all(|other: &CudaBuffer| other.address() != words.address());
            seen.push(words);
            is_new
        };
        assert!(is_new(100, 100, 0, 16));
        assert!(!is_new(100, 100, 2, 16), "for another chunk of heads");
        assert!(is_new(100, 9, 0, 16), "for another mask");
        assert!(is_new(100, 100, 0, 32), "for other tiles");
        assert!(is_new(99, 100, 0, 16), "without the query that sees nothing");
    }
}
