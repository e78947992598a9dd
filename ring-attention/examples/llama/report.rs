//! What the user is told.

use std::{
    fmt::Display,
    io::{self, Write},
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

/// A command's result, in both its forms.
pub(crate) struct Report {
    pub(crate) json: serde_json::Value,
    pub(crate) text: String,
}

/// An error that gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error(transparent)]
pub(crate) struct BadInput(pub(crate) anyhow::Error);

/// Writes a diagnostic to stderr, if that is still there.
pub(crate) fn note(text: impl Display) {
    writeln!(io::stderr(), "{text}").ok();
}

/// A bar on stderr, if it is to be `shown` and that is a terminal. It goes when it is dropped.
pub(crate) fn progress(shown: bool, what: &str, length: usize) -> ProgressBar {
    if !shown {
        return ProgressBar::hidden();
    }
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent:>3}%, {eta} left");
    let bar = ProgressBar::new(length as u64)
        .with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
        .with_message(what.to_owned())
        .with_finish(ProgressFinish::AndClear);
    bar.tick();
    bar
}
