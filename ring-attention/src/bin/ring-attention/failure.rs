//! Why a command failed, and the exit status that says so.

use std::{fmt, process::ExitCode};

use ring_attention_engine::{Error, comm_core::CommError};

pub(crate) type Result<T> = std::result::Result<T, Failure>;

/// In order of how well each explains a job's end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Kind {
    /// Bad flags or input.
    Input,
    Other,
    /// The job failed, maybe because another rank met one of the above.
    Job,
}

#[derive(Debug)]
pub(crate) struct Failure {
    pub(crate) kind: Kind,
    text: String,
    /// Whether another process tells the user.
    pub(crate) quiet: bool,
}

impl Failure {
    pub(crate) const BAD_INPUT: u8 = 2;

    pub(crate) fn input(text: impl Into<String>) -> Self {
        Self { kind: Kind::Input, text: text.into(), quiet: false }
    }

    pub(crate) fn other(text: impl Into<String>) -> Self {
        Self { kind: Kind::Other, ..Self::input(text) }
    }

    pub(crate) fn exit_code(&self) -> ExitCode {
        if self.kind == Kind::Input { Self::BAD_INPUT.into() } else { ExitCode::FAILURE }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::InvalidInput(_) | Error::Unsupported(_) => Kind::Input,
            Error::Comm(CommError::InvalidConfig(_)) => Kind::Input,
            Error::Comm(_) => Kind::Job,
            _ => Kind::Other,
        };
        Self { kind, ..Self::input(error.to_string()) }
    }
}

impl From<CommError> for Failure {
    fn from(error: CommError) -> Self {
        Error::from(error).into()
    }
}

/// Returns a [`Failure::input`] with the formatted text, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($text:tt)+) => {
        let holds: bool = $condition;
        if !holds {
            return Err($crate::failure::Failure::input(format!($($text)+)));
        }
    };
}
pub(crate) use require;
