//! The tensors that a job is given.

use crate::{array::Scalar, order::Order};

/// The tensors that are read as `[batch, heads, tokens, columns]`, with 1 for an axis that they lack.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Operand {
    Q,
    K,
    V,
    Sinks,
    Bias,
    AlibiSlopes,
    Visible,
    GradOut,
    GradLse,
}

impl Operand {
    pub(crate) const ALL: [Self; 9] = {
        use Operand::*;
        [Q, K, V, Sinks, Bias, AlibiSlopes, Visible, GradOut, GradLse]
    };

    pub(crate) fn name(self) -> &'static str {
        ["q", "k", "v", "sinks", "bias", "alibi_slopes", "visible", "grad_out", "grad_lse"]
            [self as usize]
    }

    /// Its order under `--dims`, which applies to the operands that have a head's columns.
    pub(crate) fn order(self, dims: Order) -> Order {
        if matches!(self, Self::Q | Self::K | Self::V | Self::GradOut) { dims } else { Order::Bhsd }
    }

    /// Whether its tokens are keys.
    pub(crate) fn of_keys(self) -> bool {
        matches!(self, Self::K | Self::V)
    }
}

/// An operand's shape and dtype, as stored.
#[derive(Clone, Copy)]
pub(crate) struct Spec {
    pub(crate) shape: [usize; 4],
    pub(crate) dtype: Scalar,
}

impl Spec {
    /// In f64, which no product of sizes overflows.
    pub(crate) fn bytes(self) -> f64 {
        self.shape.iter().map(|&axis| axis as f64).product::<f64>() * self.dtype.size() as f64
    }
}
