//! What a job is: its masks, layouts, strategies, sizes, dtypes and score options.

mod dimensions;
mod dropout;
mod dtype;
mod interval;
mod key_ranges;
mod kv;
mod layout;
mod mask;
mod mask_checks;
mod page_table;
mod pattern;
mod quantization;
pub mod reference;
mod scores;
mod sequence;
mod softmax;
mod strategy;
mod wanted;
mod workload;

pub use dimensions::Dimensions;
pub(crate) use dropout::{Dropout, mix};
pub(crate) use dtype::{Precision, RowType};
pub(crate) use interval::{Global, Interval, IntervalSet, Local, Packed};
pub(crate) use key_ranges::{KeyRanges, RangeTable, Runs, Union};
pub(crate) use kv::Kv;
pub use layout::Layout;
pub use mask::fingerprint;
pub(crate) use mask::{Mask, MaskReader};
pub(crate) use mask_checks::BatchSize;
pub(crate) use page_table::{PAGE_ROWS, PageTable};
pub use pattern::{Branch, Pattern, Rectangle};
pub use quantization::Quantization;
#[cfg(target_arch = "x86_64")]
pub(crate) use quantization::ROUNDER;
pub(crate) use quantization::from_e4m3;
pub use scores::ScoreOptions;
pub use sequence::Sequence;
pub(crate) use sequence::of_entry;
pub(crate) use softmax::{Finalized, STATE_HEADER, Softmax};
pub use strategy::Strategy;
pub use wanted::Wanted;
pub use workload::Workload;
