//! Refuses a job that memory cannot hold, before it is planned or read.
//!
//! A failed allocation aborts the process, and one that the system has overcommitted gets it killed
//! later, so neither can be left to report the trouble. Sizes are f64, which no product overflows.

mod limits;
mod need;
mod room;

pub(crate) use limits::peak_rss;
pub(crate) use need::{Uses, admit_job};
pub(crate) use room::{Room, admit_reading};
