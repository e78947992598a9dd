//! The limit on open files, which a large job can reach.

use std::io;

/// Whether a call failed because the process may open no more files.
#[cfg(unix)]
pub(crate) fn are_used_up(error: &io::Error) -> bool {
    rustix::io::Errno::from_io_error(error) == Some(rustix::io::Errno::MFILE)
}

#[cfg(not(unix))]
pub(crate) fn are_used_up(_: &io::Error) -> bool {
    false
}

/// The error, with the limit named if that is its cause.
pub(crate) fn explain(error: io::Error) -> io::Error {
    #[cfg(unix)]
    if are_used_up(&error)
        && let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current
    {
        return io::Error::other(format!(
            "the limit of {limit} open files is reached: raise it with `ulimit -n`, to some more \
             than there are ranks"
        ));
    }
    error
}
