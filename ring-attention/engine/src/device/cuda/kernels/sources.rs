//! The CUDA C++, and the macros that choose a variant of it.

use super::{
    super::{Source, SourceFile, source_file},
    arguments::Dtype,
};
use crate::spec::Precision;

pub(crate) type Defines = Vec<(&'static str, i64)>;

pub(crate) const HEADERS: [SourceFile; 12] = [
    source_file!("code/epilogue.cuh"),
    source_file!("code/numbers.cuh"),
    source_file!("code/parts.cuh"),
    source_file!("code/prepared.cuh"),
    source_file!("code/products.cuh"),
    source_file!("code/rows.cuh"),
    source_file!("code/scores.cuh"),
    source_file!("code/segments.cuh"),
    source_file!("code/softmax.cuh"),
    source_file!("code/table.cuh"),
    source_file!("code/tiles.cuh"),
    source_file!("code/turns.cuh"),
];

pub(super) const ARRAYS: SourceFile = source_file!("code/arrays.cu");
pub(super) const BACKWARD: SourceFile = source_file!("code/backward.cu");
pub(super) const FORWARD: SourceFile = source_file!("code/forward.cu");
pub(super) const PREPARE: SourceFile = source_file!("code/prepare.cu");
pub(super) const STATES: SourceFile = source_file!("code/states.cu");

/// The macros of the score options, in the order of [`Pass::defines`](super::Pass::defines).
pub(super) const OPTIONS: [&str; 5] = ["SOFTCAP", "ALIBI", "DROPOUT", "BIAS", "VISIBLE"];

pub(crate) fn source(
    file: SourceFile,
    mut defines: Defines,
    sizes: &[(&'static str, usize)],
) -> Source {
    defines.extend(sizes.iter().map(|&(name, size)| (name, size as i64)));
    Source { file, headers: &HEADERS, defines }
}

/// The macros of a kernel that makes no scores.
pub(crate) fn without_options(precision: Precision) -> Defines {
    let off = OPTIONS.map(|name| (name, 0));
    [("ELEMENT", Dtype::from(precision) as i64)].into_iter().chain(off).collect()
}
