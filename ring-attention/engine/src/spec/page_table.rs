//! Where the rows of a cache lie in its pool.

use std::ops::Range;

/// The rows that one rank has of a page.
pub(crate) const PAGE_ROWS: usize = 16;

/// The page of the pool that has each [`PAGE_ROWS`] rows. With no pages, rows lie in their own order.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct PageTable<'a>(pub(crate) &'a [u32]);

impl PageTable<'_> {
    #[inline(always)]
    pub(crate) fn is_paged(self) -> bool {
        !self.0.is_empty()
    }

    /// Where a row lies. One past the table's end is taken to lie in its own place.
    #[inline(always)]
    pub(crate) fn locate(self, row: usize) -> usize {
        let page = self.0.get(row / PAGE_ROWS);
        page.map_or(row, |&page| page as usize * PAGE_ROWS + row % PAGE_ROWS)
    }

    /// Where some `rows` lie, as the fewest runs.
    #[inline(always)]
    pub(crate) fn runs(self, mut rows: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(
            #[inline(always)]
            move || {
                let first = rows.next()?;
                let start = self.locate(first);
                let mut end =
                    if self.is_paged() { (first / PAGE_ROWS + 1) * PAGE_ROWS } else { rows.end };
                while end < rows.end && self.locate(end) == start + (end - first) {
                    end += PAGE_ROWS;
                }
                rows.start = end.min(rows.end);
                Some(start..start + (rows.start - first))
            },
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn neighbouring_pages_make_one_run() {
        let runs = |table, rows| PageTable(table).runs(rows).collect::<Vec<_>>();
        assert_eq!(runs(&[4, 5, 0, 2], 3..50), [67..96, 0..16, 32..34]);
        assert_eq!(runs(&[], 3..50), [Range { start: 3, end: 50 }]);
        assert!(runs(&[4], 7..7).is_empty());
    }
}
