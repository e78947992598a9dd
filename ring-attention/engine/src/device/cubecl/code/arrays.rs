//! Kernels with a thread for each of `count` elements.

use cubecl::prelude::*;

use super::strides::Strides;

#[cube(launch)]
pub fn clear<W: Numeric>(target: &mut [W], count: usize, #[define(W)] _word: ElemType) {
    if ABSOLUTE_POS < count {
        target[ABSOLUTE_POS] = W::from_int(0);
    }
}

/// Each of the `runs` is three words of the `table`: where it starts in the target and in the source,
/// and the elements up to its end.
#[cube(launch)]
pub fn transfer<W: Numeric>(
    source: &[W],
    target: &mut [W],
    table: &[u32],
    runs: usize,
    count: usize,
    #[comptime] add: bool,
    #[define(W)] _word: ElemType,
) {
    if ABSOLUTE_POS < count {
        let mut run = 0usize;
        let mut last = runs - 1;
        let mut before = 0usize;
        while run < last {
            let middle = (run + last) / 2;
            let end = table[3 * middle + 2] as usize;
            if end <= ABSOLUTE_POS {
                run = middle + 1;
                before = end;
            } else {
                last = middle;
            }
        }
        let to = table[3 * run] as usize + (ABSOLUTE_POS - before);
        let value = source[table[3 * run + 1] as usize + (ABSOLUTE_POS - before)];
        if comptime!(add) {
            target[to] += value;
        } else {
            target[to] = value;
        }
    }
}

/// Rounds the rows of `source` into those of `target` from number `first`.
#[cube(launch)]
pub fn narrow<E: Float>(
    source: &[f32],
    target: &mut [E],
    strides: &Strides,
    first: usize,
    columns: usize,
    count: usize,
    #[define(E)] _element: ElemType,
) {
    if ABSOLUTE_POS < count {
        let start = strides.start(first + ABSOLUTE_POS / columns);
        target[start + ABSOLUTE_POS % columns] = E::cast_from(source[ABSOLUTE_POS]);
    }
}
