//! The three collectives that combine values.

use std::ops::Range;

use super::{
    blocks::Blocks,
    reduction::Reducer,
    schedule::Tree,
    steps::{DIRECT, TREE, check_counts, check_root, is_small, transfer},
};
use crate::{CommResult, Communicator, Element, Group, Reduction, group::agreement::DISSEMINATION};

/// If the values of an all-reduce, from all ranks together, have at most this many bytes, they
/// travel in the barrier that starts the call. It then needs no further step.
const TINY: usize = 8 << 10;

pub(super) enum Target<'a> {
    All,
    Root(usize),
    /// Each rank gets as many values as its count.
    Scattered(&'a [usize]),
}

pub(super) struct Reduce<'a> {
    pub(super) group: &'a Group,
    pub(super) intent: String,
    pub(super) target: Target<'a>,
    /// The name of the algorithm that was chosen, for the statistics.
    pub(super) algorithm: &'static str,
}

impl Reducer for Reduce<'_> {
    fn run<T: Element>(
        &mut self,
        values: &mut [T],
        limbs: usize,
        reduction: Reduction,
    ) -> CommResult<Range<usize>> {
        let (group, all) = (self.group, 0..values.len() / limbs);
        if matches!(self.target, Target::All) && size_of_val(values) <= TINY / group.world_size() {
            self.algorithm = DISSEMINATION;
            let notes = group.disseminate(&self.intent, bytemuck::cast_slice(values))?;
            let notes: Vec<T> = bytemuck::pod_collect_to_vec(&notes);
            let mut of_ranks = notes.chunks(values.len().max(1));
            values.copy_from_slice(of_ranks.next().unwrap_or_default());
            of_ranks.for_each(|others| reduction.combine(values, others));
            return Ok(all);
        }
        group.disseminate(&self.intent, &[])?;
        match self.target {
            Target::All => {
                let blocks = Blocks::even::<T>(group, values.len());
                self.algorithm = blocks.algorithm();
                blocks.reduce(values, reduction, true).map(|()| all)
            }
            Target::Scattered(counts) => {
                check_counts(group, counts, all.end)?;
                let blocks = Blocks::new::<T>(group, counts.iter().map(|count| count * limbs));
                self.algorithm = blocks.algorithm();
                let own = blocks.of(group.rank());
                blocks.reduce(values, reduction, false).map(|()| own.start / limbs..own.end / limbs)
            }
            Target::Root(root) => {
                check_root(group, root)?;
                let small = is_small::<T>(values.len());
                self.algorithm = if small { TREE } else { DIRECT };
                (if small { by_tree } else { by_blocks })(group, values, reduction, root)?;
                Ok(if group.rank() == root { all } else { 0..0 })
            }
        }
    }
}

fn by_tree<T: Element>(
    group: &Group,
    values: &mut [T],
    reduction: Reduction,
    root: usize,
) -> CommResult<()> {
    let tree = Tree::new(group.rank(), root, group.world_size());
    let mut others = values.to_vec();
    for child in tree.children {
        transfer(group, [], [(child.rank, &mut others[..])])?;
        reduction.combine(values, &others);
    }
    transfer(group, tree.parent.map(|parent| (parent, &*values)), [])
}

/// Each rank reduces a block, and sends it straight to the root.
fn by_blocks<T: Element>(
    group: &Group,
    values: &mut [T],
    reduction: Reduction,
    root: usize,
) -> CommResult<()> {
    let blocks = Blocks::even::<T>(group, values.len());
    blocks.reduce(values, reduction, false)?;
    if group.rank() != root {
        return transfer(group, [(root, &values[blocks.of(group.rank())])], []);
    }
    let mut rest = values;
    let own = |rank| Some((rank, rest.split_off_mut(..blocks.of(rank).len())?));
    transfer(group, [], (0..group.world_size()).filter_map(own).filter(|(rank, _)| *rank != root))
}
