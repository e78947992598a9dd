//! Compares results with f64, allowing the error that f32 arithmetic and the dtype explain.

mod approx;
mod checker;
mod columns;
mod finite;
mod query;
mod rows;
mod softmax;
mod tally;
#[cfg(test)]
#[cfg(feature = "shm")]
mod tests;
mod verdict;

pub(crate) use checker::Checker;
pub(crate) use finite::input_not_finite;
pub(crate) use verdict::Verdict;
