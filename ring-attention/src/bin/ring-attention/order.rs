//! The order in which the rows of a tensor lie.

use std::fmt;

use clap::ValueEnum;

/// The order of the axes of a tensor in a file, or in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Order {
    /// [batch, heads, tokens, head size]
    Bhsd,
    /// [batch, tokens, heads, head size]
    Bshd,
    /// [tokens, heads, head size]
    Thd,
}

impl Order {
    pub(crate) fn axes(self) -> &'static str {
        match self {
            Self::Bhsd => "[batch, heads, tokens, head size]",
            Self::Bshd => "[batch, tokens, heads, head size]",
            Self::Thd => "[tokens, heads, head size]",
        }
    }

    /// A stored shape as `[batch, heads, tokens, columns]`, if it has this order's number of axes.
    pub(crate) fn read(self, shape: &[usize]) -> Option<[usize; 4]> {
        match (self, shape) {
            (Self::Bhsd, &[b, h, s, d]) | (Self::Bshd, &[b, s, h, d]) => Some([b, h, s, d]),
            (Self::Thd, &[s, h, d]) => Some([1, h, s, d]),
            _ => None,
        }
    }

    pub(crate) fn write(self, [b, h, s, d]: [usize; 4]) -> Vec<usize> {
        match self {
            Self::Bhsd => vec![b, h, s, d],
            Self::Bshd => vec![b, s, h, d],
            Self::Thd => vec![s, h, d],
        }
    }

    /// Where the row at `[entry, head, token]` of such a shape is stored.
    pub(crate) fn row(
        self,
        [_, heads, tokens, _]: [usize; 4],
        [entry, head, token]: [usize; 3],
    ) -> u64 {
        let [heads, tokens, entry, head, token] =
            [heads, tokens, entry, head, token].map(|n| n as u64);
        match self {
            Self::Bhsd => (entry * heads + head) * tokens + token,
            Self::Bshd | Self::Thd => (entry * tokens + token) * heads + head,
        }
    }

    /// The inverse of [`row`](Self::row): the `[entry, head, token]` of the row that is stored there.
    pub(crate) fn index(self, [_, heads, tokens, _]: [usize; 4], row: usize) -> [usize; 3] {
        match self {
            Self::Bhsd => [row / tokens / heads, row / tokens % heads, row % tokens],
            Self::Bshd | Self::Thd => [row / heads / tokens, row % heads, row / heads % tokens],
        }
    }

    /// The `[entry, head, token]` of every row of such a shape, in stored order.
    pub(crate) fn rows(self, shape: [usize; 4]) -> impl Iterator<Item = [usize; 3]> {
        (0..shape[0] * shape[1] * shape[2]).map(move |row| self.index(shape, row))
    }

    /// The shape of such a tensor as it lies in memory, with four axes.
    pub(crate) fn in_memory(self, [b, h, s, d]: [usize; 4]) -> [usize; 4] {
        if self == Self::Bhsd { [b, h, s, d] } else { [b, s, h, d] }
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
