use comm_core::CommError;

/// The result of this crate's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A tensor or an option is wrong. The text says which, what was given and what was expected.
    #[error("{0}")]
    InvalidInput(String),

    /// This build cannot do what was asked.
    #[error("{0}")]
    Unsupported(String),

    /// Memory or threads ran out.
    #[error("{0}")]
    Exhausted(String),

    /// A change to a [`Cache`](crate::Cache) is over its budget. Every rank gets this, and the cache is
    /// as it was.
    #[error("the cache needs {needed} more bytes on each rank, but its budget has {free} left")]
    #[non_exhaustive]
    CacheFull {
        /// The bytes that the change would add. Before all layers have had a call, it is a lower bound.
        needed: usize,
        /// The bytes that are left.
        free: usize,
    },

    /// A GPU could not do its work.
    #[error("the GPU failed: {0}")]
    Device(String),

    /// A rank was lost, or the ranks disagree. The job is over, on every rank.
    #[error(transparent)]
    Comm(#[from] CommError),
}

/// Returns an [`Error::InvalidInput`] with the formatted text, unless the condition holds.
#[doc(hidden)]
#[macro_export]
macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::InvalidInput(format!($($text)+)));
        }
    };
}
pub(crate) use require;

fn no_memory<T>(axes: &[usize]) -> Error {
    let size = size_of::<T>();
    Error::Exhausted(format!("there is no memory for {axes:?} elements of {size} bytes"))
}

/// A zeroed vector with the product of `axes` as its length, or an error if it does not fit.
pub fn zeroed<T: bytemuck::Zeroable>(axes: &[usize]) -> Result<Vec<T>> {
    let length = axes.iter().try_fold(1usize, |length, &axis| length.checked_mul(axis));
    length
        .and_then(|length| bytemuck::try_zeroed_vec(length).ok())
        .ok_or_else(|| no_memory::<T>(axes))
}

/// Makes room for so many `more` elements. A list may have as many as 32 bits can number.
pub(crate) fn reserve<T>(list: &mut Vec<T>, more: usize) -> Result<()> {
    let length = list.len().saturating_add(more);
    let fits = u32::try_from(length).is_ok() && list.try_reserve(more).is_ok();
    if fits { Ok(()) } else { Err(no_memory::<T>(&[length])) }
}

/// A vector of at most `length` `items`, or an error if so many do not fit.
pub(crate) fn collected<T>(length: usize, items: impl Iterator<Item = T>) -> Result<Vec<T>> {
    let mut all = Vec::new();
    all.try_reserve_exact(length).map_err(|_| no_memory::<T>(&[length]))?;
    all.extend(items);
    Ok(all)
}
