//! The depth of each instruction in the tree of post-dominators, by which lanes that went apart meet.

use crate::machine::{Source, Step};

/// An instruction from which no way leads to the end, such as a trap, is deepest of all.
pub(super) fn depths(sources: &[Source], steps: &[Step]) -> Vec<u32> {
    let end = sources.len() - 1;
    let successors = |index: usize| {
        let Source { opcode, targets, .. } = &sources[index];
        let name = opcode.split('.').next().unwrap_or_default();
        let returns = matches!(name, "ret" | "exit");
        let goes_on =
            steps[index].guard.is_some() || !returns && name != "trap" && targets.is_empty();
        targets.iter().copied().chain(returns.then_some(end)).chain(goes_on.then_some(index + 1))
    };
    let mut predecessors = vec![Vec::new(); end + 1];
    (0..end).for_each(|index| successors(index).for_each(|next| predecessors[next].push(index)));

    // A search backwards from the end ranks each instruction below all that post-dominate it.
    let (mut order, mut stack, mut is_seen) = (Vec::new(), vec![end], vec![false; end + 1]);
    while let Some(&top) = stack.last() {
        match predecessors[top].pop() {
            Some(before) if !is_seen[before] => {
                is_seen[before] = true;
                stack.push(before);
            }
            Some(_) => {}
            None => order.extend(stack.pop()),
        }
    }
    let mut rank = vec![0; end + 1];
    order.iter().enumerate().for_each(|(place, &index)| rank[index] = place);

    // This is the iteration of Cooper, Harvey and Kennedy.
    let mut parents = vec![None; end + 1];
    parents[end] = Some(end);
    let mut has_changed = true;
    while std::mem::take(&mut has_changed) {
        for &index in order.iter().rev().skip(1) {
            let meet = |mut a: usize, mut b: usize| {
                while a != b {
                    let lower = if rank[a] < rank[b] { &mut a } else { &mut b };
                    *lower = parents[*lower].unwrap_or(end);
                }
                a
            };
            let parent = successors(index).filter(|&next| parents[next].is_some()).reduce(meet);
            has_changed |= parent != std::mem::replace(&mut parents[index], parent);
        }
    }
    let mut depths = vec![u32::MAX; end + 1];
    depths[end] = 0;
    for &index in order.iter().rev().skip(1) {
        depths[index] = depths[parents[index].unwrap_or(end)] + 1;
    }
    depths
}
