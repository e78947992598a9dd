//! Pairs, for code that treats keys and values alike.

use crate::error::Result;

/// One thing for the keys, and one for the values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Kv<T> {
    pub(crate) k: T,
    pub(crate) v: T,
}

impl<T> Kv<T> {
    #[inline(always)]
    pub(crate) fn as_ref(&self) -> Kv<&T> {
        Kv { k: &self.k, v: &self.v }
    }

    #[inline(always)]
    pub(crate) fn as_mut(&mut self) -> Kv<&mut T> {
        Kv { k: &mut self.k, v: &mut self.v }
    }

    #[inline(always)]
    pub(crate) fn map<U>(self, mut change: impl FnMut(T) -> U) -> Kv<U> {
        Kv { k: change(self.k), v: change(self.v) }
    }

    pub(crate) fn try_map<U>(self, mut change: impl FnMut(T) -> Result<U>) -> Result<Kv<U>> {
        Ok(Kv { k: change(self.k)?, v: change(self.v)? })
    }

    pub(crate) fn zip<U>(self, other: Kv<U>) -> Kv<(T, U)> {
        Kv { k: (self.k, other.k), v: (self.v, other.v) }
    }
}

/// Yields `k`, and then `v`.
impl<T> IntoIterator for Kv<T> {
    type Item = T;
    type IntoIter = std::array::IntoIter<T, 2>;

    #[inline(always)]
    fn into_iter(self) -> Self::IntoIter {
        [self.k, self.v].into_iter()
    }
}
