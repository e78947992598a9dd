//! Who sends what to whom, as pure functions of a rank's place.
//!
//! All peers are a power of two apart round the ring, so a rank needs a logarithmic number of
//! links.

use std::ops::Range;

use crate::group::agreement::distances;

/// One step of an all-gather of one block per rank. Run backwards, with the data flowing the other
/// way and being combined, the steps are a reduce-scatter.
#[derive(Clone, Copy, Debug)]
pub(super) struct Step {
    /// It sends to the rank this far ahead, and receives from the one this far behind.
    pub(super) distance: usize,
    /// The first block that is sent belongs to the rank this far behind the sender.
    first: usize,
    count: usize,
}

impl Step {
    /// The blocks that `sender` passes on, which may wrap round the end.
    pub(super) fn blocks(self, sender: usize, ranks: usize) -> [Range<usize>; 2] {
        let end = (sender + ranks - self.first) % ranks + 1;
        let wrapped = self.count.saturating_sub(end);
        [end + wrapped - self.count..end, ranks - wrapped..ranks]
    }
}

/// A step for each other rank, between neighbours only.
pub(super) fn ring(ranks: usize) -> Vec<Step> {
    (0..ranks - 1).map(|first| Step { distance: 1, first, count: 1 }).collect()
}

/// The blocks that a rank holds double with each step. It sends as many as in the ring.
pub(super) fn doubling(ranks: usize) -> Vec<Step> {
    let step = |distance: usize| Step { distance, first: 0, count: distance.min(ranks - distance) };
    distances(ranks).map(step).collect()
}

/// A rank's links in a binomial tree. The subtree of a child at distance d starts d places after
/// this rank, and holds d ranks at most.
pub(super) struct Tree {
    pub(super) parent: Option<usize>,
    /// The nearest comes first.
    pub(super) children: Vec<Child>,
}

#[derive(Clone, Copy)]
pub(super) struct Child {
    pub(super) rank: usize,
    /// How many places after its parent it is.
    pub(super) distance: usize,
}

impl Tree {
    pub(super) fn new(rank: usize, root: usize, ranks: usize) -> Self {
        let place = (rank + ranks - root) % ranks;
        let up = (place > 0).then(|| 1 << place.trailing_zeros());
        let down = distances(up.unwrap_or(ranks).min(ranks - place));
        Self {
            parent: up.map(|distance| (rank + ranks - distance) % ranks),
            children: down
                .map(|distance| Child { rank: (rank + distance) % ranks, distance })
                .collect(),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn every_rank_gets_every_block_once_from_a_rank_that_has_it() {
        for ranks in 1..=40usize {
            assert_eq!(doubling(ranks).len() as u32, ranks.next_power_of_two().ilog2());
            for steps in [ring(ranks), doubling(ranks)] {
                let mut held: Vec<_> = (0..ranks).map(|rank| BTreeSet::from([rank])).collect();
                for step in steps {
                    let before = held.clone();
                    for (sender, had) in before.iter().enumerate() {
                        for block in step.blocks(sender, ranks).into_iter().flatten() {
                            assert!(had.contains(&block));
                            assert!(held[(sender + step.distance) % ranks].insert(block));
                        }
                    }
                }
                assert!(held.iter().all(|blocks| blocks.len() == ranks));
            }
        }
    }

    #[test]
    fn a_tree_lists_the_ranks_in_order_from_its_root() {
        fn walk(rank: usize, root: usize, ranks: usize) -> Vec<usize> {
            let below = Tree::new(rank, root, ranks).children.into_iter().flat_map(
                |Child { rank: child, .. }| {
                    assert_eq!(Tree::new(child, root, ranks).parent, Some(rank));
                    walk(child, root, ranks)
                },
            );
            [rank].into_iter().chain(below).collect()
        }
        for (ranks, root) in (1..=20).flat_map(|ranks| (0..ranks).map(move |root| (ranks, root))) {
            assert!(walk(root, root, ranks).into_iter().eq((root..ranks).chain(0..root)));
        }
    }
}
