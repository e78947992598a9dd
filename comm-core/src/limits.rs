use std::time::Duration;

/// The bounds on what a rank buffers, accepts and waits for.
///
/// ```
/// let mut limits = comm_core::Limits::default();
/// limits.buffering = 1 << 30;
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes from one sender that may wait unreceived; past this, its sends wait. Default 256 MiB.
    pub buffering: usize,
    /// Bytes in the largest message. Default 16 GiB.
    pub message: u64,
    /// The longest wait for ranks that are alive but [report](crate::Group::report_progress) no
    /// progress. It catches ranks that wait on each other; lost peers are found much sooner. Give
    /// all ranks the same, as it also sets the pace of their reports. Default 30 minutes.
    pub deadline: Duration,
}

impl Default for Limits {
    fn default() -> Self {
        Self { buffering: 256 << 20, message: 16 << 30, deadline: Duration::from_secs(30 * 60) }
    }
}
