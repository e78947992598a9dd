//! Collectives, written once for every transport.

mod blocks;
mod parts;
mod reducers;
mod reduction;
mod schedule;
mod steps;

use blocks::Blocks;
use reducers::{Reduce, Target};
pub use reduction::Reduction;
use schedule::Tree;
use steps::{
    DIRECT, DOUBLING, RING, TREE, allocate, check_counts, check_parts, check_root, describe,
    is_small, share, total, transfer,
};

use crate::{CommResult, Communicator, Element, Group, group::agreement::DISSEMINATION};

/// Calls that every rank of a group makes together, in the same order.
///
/// Ranks whose calls differ all get a [`Mismatch`](crate::CommError::Mismatch). A root or counts
/// that cannot work are refused on every rank, and end nothing. None relies on buffering.
/// [`Group::statistics`] says how each call ran.
///
/// ```
/// use comm_core::{Collectives, Group, Reduction};
///
/// let comm = Group::solo();
/// let mut gradients = [0.5f32, 2.0];
/// comm.all_reduce(&mut gradients, Reduction::Mean)?;
/// assert_eq!(comm.all_gather(vec![7u8])?, [[7]]);
/// # Ok::<(), comm_core::CommError>(())
/// ```
pub trait Collectives: Communicator {
    /// Gives every rank the values of `root`. The others pass any vector, which is filled in place
    /// if it has the right length.
    fn broadcast<T: Element>(&self, mut values: Vec<T>, root: usize) -> CommResult<Vec<T>> {
        self.group().call("broadcast", |group| {
            let intent = format!("a broadcast of {} from rank {root}", T::TYPE);
            let lengths = share(group, &intent, [values.len()])?;
            let [length] = lengths[check_root(group, root)?];
            if values.len() != length {
                values = allocate(group, length)?;
            }
            let (rank, ranks) = (group.rank(), group.world_size());
            if ranks <= 2 || is_small::<T>(length) {
                let tree = Tree::new(rank, root, ranks);
                transfer(group, [], tree.parent.map(|parent| (parent, &mut values[..])))?;
                transfer(
                    group,
                    tree.children.iter().rev().map(|child| (child.rank, &values[..])),
                    [],
                )?;
                return Ok((values, TREE));
            }
            let blocks = Blocks::even::<T>(group, length);
            if rank == root {
                let others = (0..ranks).filter(|&peer| peer != root);
                transfer(group, others.map(|peer| (peer, &values[blocks.of(peer)])), [])?;
            } else {
                transfer(group, [], [(root, &mut values[blocks.of(rank)])])?;
            }
            blocks.all_gather(&mut values)?;
            Ok((values, blocks.algorithm()))
        })
    }

    /// Gives `root` the values of every rank, in rank order, and the others `None`. Lengths may
    /// differ between ranks.
    fn gather<T: Element>(&self, values: Vec<T>, root: usize) -> CommResult<Option<Vec<Vec<T>>>> {
        self.group().call("gather", |group| {
            let intent = format!("a gather of {} to rank {root}", T::TYPE);
            let lengths = share(group, &intent, [values.len()])?;
            check_root(group, root)?;
            Ok(match is_small::<T>(total(lengths.as_flattened())) {
                true => (parts::gather_by_tree(group, values, root)?, TREE),
                false => (parts::gather_directly(group, values, root)?, DIRECT),
            })
        })
    }

    /// Gives each rank its own of the `parts` that `root` passes, one per rank, of any lengths.
    /// What the others pass is ignored.
    fn scatter<T: Element>(&self, parts: Vec<Vec<T>>, root: usize) -> CommResult<Vec<T>> {
        self.group().call("scatter", |group| {
            let intent = format!("a scatter of {} from rank {root}", T::TYPE);
            let sizes = share(group, &intent, [parts.len(), parts.iter().map(Vec::len).sum()])?;
            let [count, length] = sizes[check_root(group, root)?];
            check_parts(group, root, count)?;
            Ok(match is_small::<T>(length) {
                true => (parts::scatter_by_tree(group, parts, root)?, TREE),
                false => (parts::scatter_directly(group, parts, root)?, DIRECT),
            })
        })
    }

    /// Gives every rank the values of every rank, in rank order. Lengths may differ between ranks.
    fn all_gather<T: Element>(&self, values: Vec<T>) -> CommResult<Vec<Vec<T>>> {
        self.group().call("all-gather", |group| {
            let lengths = share(group, &format!("an all-gather of {}", T::TYPE), [values.len()])?;
            let (lengths, ranks) = (lengths.as_flattened(), group.world_size());
            if !is_small::<T>(total(lengths) / ranks) {
                return Ok((parts::all_gather_by_ring(group, values)?, RING));
            }
            let blocks = Blocks::new::<T>(group, lengths.iter().copied());
            let mut all = allocate(group, total(lengths))?;
            all[blocks.of(group.rank())].copy_from_slice(&values);
            blocks.all_gather(&mut all)?;
            Ok(((0..ranks).map(|rank| all[blocks.of(rank)].to_vec()).collect(), blocks.algorithm()))
        })
    }

    /// An all-gather that allocates nothing. `values` is a block for each rank in turn, of the
    /// lengths in `counts`. Each rank fills its own, and gets the rest.
    fn all_gather_in_place<T: Element>(
        &self,
        values: &mut [T],
        counts: &[usize],
    ) -> CommResult<()> {
        self.group().call("all-gather", |group| {
            let (length, blocks) = (values.len(), describe(counts));
            group.disseminate(&format!("an all-gather of {length} {} {blocks}", T::TYPE), &[])?;
            check_counts(group, counts, length)?;
            let blocks = Blocks::new::<T>(group, counts.iter().copied());
            Ok((blocks.all_gather(values)?, blocks.algorithm()))
        })
    }

    /// Sends each rank its own of `parts`, one per rank, of any lengths. Returns the part that each
    /// sent to this one, in rank order.
    fn all_to_all<T: Element>(&self, parts: Vec<Vec<T>>) -> CommResult<Vec<Vec<T>>> {
        self.group().call("all-to-all", |group| {
            let own = [parts.len(), parts.iter().map(Vec::len).sum()];
            let sizes = share(group, &format!("an all-to-all of {}", T::TYPE), own)?;
            (0..)
                .zip(&sizes)
                .try_for_each(|(rank, &[count, _])| check_parts(group, rank, count))?;
            Ok(match sizes.iter().all(|&[_, length]| is_small::<T>(length)) {
                true => (parts::all_to_all_by_doubling(group, parts)?, DOUBLING),
                false => (parts::all_to_all_directly(group, parts)?, DIRECT),
            })
        })
    }

    /// Gives `root` the reduction of `values` over all ranks, and the others `None`.
    fn reduce<T: Element>(
        &self,
        mut values: Vec<T>,
        reduction: Reduction,
        root: usize,
    ) -> CommResult<Option<Vec<T>>> {
        reduce(self.group(), Target::Root(root), &mut values, reduction)?;
        Ok((self.rank() == root).then_some(values))
    }

    /// Replaces `values` by their reduction over all ranks, with the same bits on every rank.
    fn all_reduce<T: Element>(&self, values: &mut [T], reduction: Reduction) -> CommResult<()> {
        reduce(self.group(), Target::All, values, reduction)
    }

    /// Reduces `values`, which is a block for each rank in turn, of the lengths in `counts`.
    /// Returns this rank's block, reduced over all ranks. The other blocks are used as scratch
    /// space.
    fn reduce_scatter<'a, T: Element>(
        &self,
        values: &'a mut [T],
        counts: &[usize],
        reduction: Reduction,
    ) -> CommResult<&'a mut [T]> {
        reduce(self.group(), Target::Scattered(counts), values, reduction)?;
        Ok(&mut values[total(&counts[..self.rank()])..][..counts[self.rank()]])
    }

    /// The group of the ranks that pass the same `colour`, numbered by rising `key`, and by their
    /// old ranks where keys are equal. A failure in any group still ends the whole job.
    fn split(&self, colour: u64, key: i64) -> CommResult<Group> {
        self.group().call("split", |group| {
            let note = [colour.to_le_bytes(), key.to_le_bytes()];
            let notes = group.disseminate("a split", note.as_flattened())?;
            let (notes, _) = notes.as_chunks::<8>().0.as_chunks::<2>();
            let mut ranks: Vec<_> = (0..notes.len()).filter(|&r| notes[r][0] == note[0]).collect();
            ranks.sort_by_key(|&rank| i64::from_le_bytes(notes[rank][1]));
            Ok((group.subgroup(&ranks, group.statistics().calls, colour), DISSEMINATION))
        })
    }
}

impl<C: Communicator + ?Sized> Collectives for C {}

fn reduce<T: Element>(
    group: &Group,

    target: Target,
    values: &mut [T],
    reduction: Reduction,
) -> CommResult<()> {
    let (operation, article, detail) = match target {
        Target::All => ("all-reduce", "an", String::new()),
        Target::Root(root) => ("reduce", "a", format!(" to rank {root}")),
        Target::Scattered(counts) => ("reduce-scatter", "a", format!(" {}", describe(counts))),
    };
    group.call(operation, |group| {
        let intent = format!(
            "{article} {operation} ({reduction:?}) of {} {}{detail}",
            values.len(),
            T::TYPE
        );
        let mut reducer = Reduce { group, intent, target, algorithm: "" };
        reduction.apply(values, group.world_size(), &mut reducer)?;
        Ok(((), reducer.algorithm))
    })
}
