//! The tile sizes of the two main kernels, which follow from a call and from the card's shared memory.
//!
//! Each kernel asserts, as it is compiled, that it lays out the bytes that are counted here.

use super::pass::Pass;
use crate::{
    error::{Result, require},
    spec::{Kv, Precision},
};

/// A warp keeps sums for at most so many columns of the output, or of each of dK and dV.
const FORWARD_COLUMNS: usize = 256;
const BACKWARD_COLUMNS: usize = 128;
/// The bytes of `Assignment` in `code/table.cuh`.
const ASSIGNMENT: usize = 96;
/// Sequences with no more folded rows than this take the decoding shape.
pub(super) const DECODE_ROWS: usize = 32;

/// What the sizes depend on.
#[derive(Clone, Copy, Debug)]
pub(super) struct Needs {
    pub(super) precision: Precision,
    pub(super) columns: Kv<usize>,
    /// Whether score options or 8-bit rows take registers of their own.
    pub(super) is_crowded: bool,
    /// Whether a tile of keys or values has a scale for each row.
    pub(super) has_scales: bool,
    pub(super) shared_memory: usize,
}

impl Needs {
    pub(super) fn of(pass: &Pass) -> Self {
        let (params, limit) = (&pass.params, pass.cuda.properties().shared_memory);
        Self {
            precision: params.precision,
            columns: params.dims.kv_columns(),
            is_crowded: params.use_positions() || params.quantization.is_some(),
            has_scales: params.quantization.is_some(),
            shared_memory: limit.min(pass.cuda.tuning("shared_memory").unwrap_or(limit)),
        }
    }

    fn element(&self) -> usize {
        self.precision.element().size()
    }

    fn has_tensor_cores(&self) -> bool {
        self.precision != Precision::F32
    }
}

/// A product takes 16 columns at a time. Multiples of 32 divide better among warps and banks.
fn padded(columns: usize) -> usize {
    columns.next_multiple_of(if columns <= 16 { 16 } else { 32 })
}

/// `most`, and its halves down to `least`.
fn halves(most: usize, least: usize) -> impl Iterator<Item = usize> + Clone {
    std::iter::successors(Some(most), move |&size| (size > least).then_some(size / 2))
}

/// Replaces each size for which the device has a setting, which must be a power of two within its bounds.
/// Returns whether there was any.
fn tune<const N: usize>(pass: &Pass, sizes: [(&str, &mut usize, [usize; 2]); N]) -> Result<bool> {
    let mut any = false;
    for (name, size, [least, most]) in sizes {
        let Some(value) = pass.cuda.tuning(name) else { continue };
        require!(
            value.is_power_of_two() && (least..=most).contains(&value),
            "{name} is {value}, but must be a power of two from {least} to {most}"
        );
        (*size, any) = (value, true);
    }
    Ok(any)
}

fn check_fits(needs: &Needs, bytes: usize) -> Result<()> {
    let limit = needs.shared_memory;
    require!(bytes <= limit, "the tuned tiles take {bytes} bytes of shared memory, past {limit}");
    Ok(())
}

/// As `code/forward.cu` explains it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ForwardShape {
    pub(super) row_warps: usize,
    pub(super) key_warps: usize,
    pub(super) warp_rows: usize,
    pub(super) warp_keys: usize,
    pub(super) head_columns: usize,
    pub(super) slice_columns: usize,
    pub(super) slices: usize,
    pub(super) staged: bool,
}

impl ForwardShape {
    /// For sequences of at most so many folded `rows`.
    pub(super) fn new(needs: &Needs, rows: usize) -> Self {
        let slices = needs.columns.v.div_ceil(FORWARD_COLUMNS);
        let (head_columns, slice_columns) =
            (padded(needs.columns.k), padded(needs.columns.v.div_ceil(slices)));
        let (is_narrow, is_fast) =
            (head_columns.max(slice_columns) <= 128, needs.has_tensor_cores());
        let [row_warps, key_warps, warp_rows, warp_keys] = match rows {
            ..=DECODE_ROWS => [1, 4, 16, 16],
            _ if !is_fast => [4, 1, 16, 32],
            _ if rows <= 64 => [4, 1, 16, 64],
            // A warp's two lines of fragments share each load of keys and values.
            _ if is_narrow && !needs.is_crowded => [4, 1, 32, 64],
            _ => [8, 1, 16, if slice_columns > 192 { 32 } else { 64 }],
        };
        let staged = true;
        let best = Self {
            row_warps,
            key_warps,
            warp_rows,
            warp_keys,
            head_columns,
            slice_columns,
            slices,
            staged,
        };
        let smaller = halves(row_warps, 1).flat_map(|row_warps| {
            let keys = halves(best.keys(), 16).filter(move |&keys| keys > 16 || row_warps <= 2);
            keys.map(move |keys| match key_warps {
                1 => Self { row_warps, warp_keys: keys, ..best },
                _ => Self { key_warps: keys / warp_keys, ..best },
            })
        });
        let unstaged = Self { warp_keys: 16, staged: false, ..best };
        smaller.into_iter().find(|it| it.shared(needs) <= needs.shared_memory).unwrap_or(unstaged)
    }

    pub(super) fn tuned(mut self, pass: &Pass, needs: &Needs) -> Result<Self> {
        let is_tuned = match self.key_warps {
            1 => tune(
                pass,
                [
                    ("mma_forward_warps", &mut self.row_warps, [1, 8]),
                    ("mma_forward_warp_rows", &mut self.warp_rows, [16, 32]),
                    ("mma_forward_keys", &mut self.warp_keys, [16, 128]),
                ],
            ),
            _ => tune(
                pass,
                [
                    ("mma_decode_warps", &mut self.key_warps, [1, 8]),
                    ("mma_decode_warp_keys", &mut self.warp_keys, [16, 128]),
                ],
            ),
        };
        if is_tuned? {
            check_fits(needs, self.shared(needs))?;
        }
        Ok(self)
    }

    pub(super) fn rows(&self) -> usize {
        self.row_warps * self.warp_rows
    }

    pub(super) fn keys(&self) -> usize {
        self.key_warps * self.warp_keys
    }

    pub(super) fn threads(&self) -> usize {
        32 * self.row_warps * self.key_warps
    }

    pub(super) fn shared(&self, needs: &Needs) -> usize {
        let (rows, keys) = (self.rows(), self.keys());
        let elements = (rows + keys) * self.head_columns + keys * self.slice_columns;
        let scales = if needs.has_scales { 2 * (4 * keys).next_multiple_of(128) } else { 0 };
        usize::from(self.staged) * (elements * needs.element() + scales)
            + keys
            + ASSIGNMENT
            + 2 * self.threads()
    }
}

/// As `code/backward.cu` explains it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct BackwardShape {
    pub(super) warps: usize,
    pub(super) queries: usize,
    pub(super) stages: usize,
    /// Padded, and of all slices together.
    pub(super) columns: Kv<usize>,
    pub(super) slices: usize,
    pub(super) staged: bool,
    pub(super) grad_bias: bool,
}

impl BackwardShape {
    /// Every tile of queries divides this.
    pub(super) const MAX_QUERIES: usize = 128;

    pub(super) fn new(needs: &Needs, grad_bias: bool) -> Self {
        let slices = needs.columns.k.max(needs.columns.v).div_ceil(BACKWARD_COLUMNS);
        let columns = needs.columns.map(|columns| slices * padded(columns.div_ceil(slices)));
        let [warps, queries] = match needs.has_tensor_cores() {
            true if needs.is_crowded => [8, 32],
            // Sums for narrow heads leave registers for twice the scores.
            true => [8, if columns.k.max(columns.v) <= 64 { 128 } else { 64 }],
            false => [4, 32],
        };
        let best = Self { warps, queries, stages: 2, columns, slices, staged: true, grad_bias };
        // Tiles of 16 queries, or of few keys, spend more on loads than on products, so they come last.
        let mut smaller =
            [[4, 32], [1, 16]].into_iter().flat_map(|[least_warps, least_queries]| {
                halves(warps, least_warps).flat_map(move |warps| {
                    let stages =
                        move |queries| [2, 1].map(|stages| Self { warps, queries, stages, ..best });
                    halves(queries, least_queries).flat_map(stages)
                })
            });
        let unstaged = Self { warps: 2, queries: 16, stages: 1, staged: false, ..best };
        smaller.find(|shape| shape.shared(needs) <= needs.shared_memory).unwrap_or(unstaged)
    }

    pub(super) fn tuned(mut self, pass: &Pass, needs: &Needs) -> Result<Self> {
        let sizes = [
            ("mma_backward_warps", &mut self.warps, [1, 8]),
            ("mma_backward_queries", &mut self.queries, [16, Self::MAX_QUERIES]),
            ("mma_backward_stages", &mut self.stages, [1, 2]),
        ];
        if tune(pass, sizes)? {
            check_fits(needs, self.shared(needs))?;
        }
        Ok(self)
    }

    pub(super) fn keys(&self) -> usize {
        16 * self.warps
    }

    pub(super) fn shared(&self, needs: &Needs) -> usize {
        let Self { queries, stages, columns, .. } = *self;
        let (keys, row) = (self.keys(), usize::from(self.staged) * (columns.k + columns.v));
        let elements = (keys + stages * queries) * row + keys * queries;
        let of_bias = if self.grad_bias { 4 * queries * (keys + 4) } else { 0 };
        elements * needs.element()
            + stages * 16 * queries
            + of_bias
            + keys
            + ASSIGNMENT
            + 4
            + 32 * self.warps
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The shared memory of a block on compute capabilities 8.6, 8.0 and 9.0.
    const LIMITS: [usize; 3] = [99 << 10, 163 << 10, 227 << 10];

    #[test]
    fn every_head_fits_every_card_and_only_the_widest_are_unstaged() {
        let sizes = [1, 17, 64, 80, 128, 129, 192, 256, 257, 576, 1024];
        let heads = sizes.into_iter().flat_map(|k| sizes.map(|v| Kv { k, v }));
        for (columns, shared_memory) in heads.flat_map(|columns| LIMITS.map(|it| (columns, it))) {
            for (precision, widest) in [(Precision::BF16, 576), (Precision::F32, 257)] {
                let needs = Needs {
                    precision,
                    columns,
                    is_crowded: false,
                    has_scales: true,
                    shared_memory,
                };
                let may_be_unstaged = columns.k.max(columns.v) > widest;
                for shape in [1, 64, 1000].map(|rows| ForwardShape::new(&needs, rows)) {
                    assert!(shape.shared(&needs) <= shared_memory, "{needs:?}");
                    assert!(shape.slices * shape.slice_columns >= columns.v, "{needs:?}");
                    assert!(shape.staged || may_be_unstaged, "{needs:?}");
                }
                let shape = BackwardShape::new(&needs, true);
                assert!(shape.shared(&needs) <= shared_memory, "{needs:?}");
                assert!(shape.staged || may_be_unstaged, "{needs:?}");
            }
        }
    }
}
