//! Which gradients a call is to make.

use std::fmt;

/// Which inputs need gradients. All ranks must want the same.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Wanted {
    /// The queries.
    pub q: bool,
    /// The keys.
    pub k: bool,
    /// The values.
    pub v: bool,
    /// The [sinks](crate::ScoreOptions::sinks).
    pub sinks: bool,
    /// The [bias](crate::Inputs::bias).
    pub bias: bool,
}

impl Wanted {
    /// For inference.
    pub const NONE: Self = Self { q: false, k: false, v: false, sinks: false, bias: false };
    /// The queries, the keys and the values.
    pub const QKV: Self = Self { q: true, k: true, v: true, ..Self::NONE };

    /// Whether there will be a backward pass.
    pub fn any(self) -> bool {
        self != Self::NONE
    }
}

/// As a list, such as `[q, v]`.
impl fmt::Display for Wanted {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { q, k, v, sinks, bias } = *self;
        let all = [("q", q), ("k", k), ("v", v), ("sinks", sinks), ("bias", bias)];
        let names = all.into_iter().filter_map(|(name, wanted)| wanted.then_some(name));
        write!(f, "[{}]", names.collect::<Vec<_>>().join(", "))
    }
}
