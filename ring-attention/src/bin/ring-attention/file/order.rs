use std::fmt;

use clap::ValueEnum;

/// The order of the axes of a tensor in a file.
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
    pub(super) fn axes(self) -> &'static str {
        match self {
            Self::Bhsd => "[batch, heads, tokens, head size]",
            Self::Bshd => "[batch, tokens, heads, head size]",
            Self::Thd => "[tokens, heads, head size]",
        }
    }

    /// A stored shape as `[batch, heads, tokens, columns]`, if it has this order's number of axes.
    pub(super) fn read(self, shape: &[usize]) -> Option<[usize; 4]> {
        match (self, shape) {
            (Self::Bhsd, &[b, h, s, d]) | (Self::Bshd, &[b, s, h, d]) => Some([b, h, s, d]),
            (Self::Thd, &[s, h, d]) => Some([1, h, s, d]),
            _ => None,
        }
    }

    pub(super) fn write(self, [b, h, s, d]: [usize; 4]) -> Vec<usize> {
        match self {
            Self::Bhsd => vec![b, h, s, d],
            Self::Bshd => vec![b, s, h, d],
            Self::Thd => vec![s, h, d],
        }
    }

    /// Where the row at `[entry, head, token]` of such a shape is stored.
    pub(super) fn row(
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

    /// The `[entry, head, token]` of every row of such a shape, in stored order.
    pub(super) fn rows(
        self,
        [batch, heads, tokens, _]: [usize; 4],
    ) -> impl Iterator<Item = [usize; 3]> {
        (0..batch * heads * tokens).map(move |row| match self {
            Self::Bhsd => [row / tokens / heads, row / tokens % heads, row % tokens],
            Self::Bshd | Self::Thd => [row / heads / tokens, row % heads, row / heads % tokens],
        })
    }
}

impl fmt::Display for Order {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}
