//! The data of `bench`.

use crate::{
    array::Array,
    failure::Result,
    problem::{Operand, Problem, Selection, Source},
};

/// Uniform values of variance 1, each a function of the seed and of its place. So a rank can make
/// any row, and the job is the same however it is split.
pub(crate) struct Random<'a>(pub(crate) &'a Problem);

impl Source for Random<'_> {
    fn rows(&self, operand: Operand, selection: &Selection) -> Result<Array> {
        let mix = |state: u64, word: usize| {
            let x =
                (state ^ state >> 32).wrapping_add(word as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
            (x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9)
        };
        let mut array = self.0.zeros(operand, selection)?;
        let (dtype, indices) = (array.dtype, array.order.rows(array.shape));
        if operand == Operand::AlibiSlopes {
            let heads = self.0.dims.heads as f64;
            dtype.encode(
                (1..).map(|head| (-8.0 * f64::from(head) / heads).exp2()),
                &mut array.bytes,
            );
            return Ok(array);
        }
        for index @ [entry, head, token] in indices {
            let (entry, head) = (selection.entries.start + entry, selection.heads.start + head);
            let place = [operand as usize + 1, entry, head, selection.tokens[token]];
            let key = place.into_iter().fold(self.0.flags.seed, mix);
            let unit = |column| f64::from((mix(key, column) >> 32) as i32) / 2f64.powi(31);
            dtype.encode((0..).map(|column| unit(column) * 3f64.sqrt()), array.row_mut(index));
        }
        Ok(array)
    }
}
