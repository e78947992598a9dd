//! Where the rows of a strided array lie.

use cubecl::prelude::*;

/// The strides of an array `[batch, heads, tokens, columns]`, in elements or in vectors, whichever
/// the kernel reads.
#[derive(CubeType, CubeLaunch)]
pub struct Strides {
    pub offset: usize,
    pub entry: usize,
    pub head: usize,
    pub token: usize,
    /// The lengths of two axes.
    pub heads: usize,
    pub tokens: usize,
}

#[cube]
impl Strides {
    /// Where a row starts, given its number in the order of the axes.
    pub fn start(&self, row: usize) -> usize {
        let head = row / self.tokens;
        let within = head % self.heads * self.head + row % self.tokens * self.token;
        self.offset + head / self.heads * self.entry + within
    }
}
