//! Overrides of the kernels' own choices, with which tile sizes are swept.

use std::{env, sync::Arc};

use crate::error::{Error, Result};

#[derive(Clone, Debug, Default)]
pub(super) struct Tuning(Arc<[(String, usize)]>);

impl Tuning {
    pub(super) fn from_environment() -> Result<Self> {
        Self::parse(&env::var_os("RING_ATTENTION_TUNING").unwrap_or_default().to_string_lossy())
    }

    /// From `name=number,name=number`.
    pub(super) fn parse(text: &str) -> Result<Self> {
        let parse = |setting: &str| {
            let (name, value) = setting.split_once('=')?;
            Some((name.trim().to_owned(), value.trim().parse().ok()?))
        };
        let settings = text.split(',').filter(|setting| !setting.trim().is_empty()).map(parse);
        settings.collect::<Option<_>>().map(Self).ok_or_else(|| {
            Error::InvalidInput(format!(
                "RING_ATTENTION_TUNING is {text:?}, but must be like name=64,name=128"
            ))
        })
    }

    pub(super) fn with(&self, name: &str, value: usize) -> Self {
        Self(self.0.iter().cloned().chain([(name.to_owned(), value)]).collect())
    }

    /// The last value that it gives for `name`.
    pub(super) fn get(&self, name: &str) -> Option<usize> {
        self.0.iter().rfind(|(given, _)| given == name).map(|&(_, value)| value)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tuning_is_a_list_of_numbers_by_name_and_anything_else_is_refused() {
        let tuning = Tuning::parse("a=1, b = 64,a=2,").unwrap();
        assert_eq!(["a", "b", "c"].map(|name| tuning.get(name)), [Some(2), Some(64), None]);
        for text in ["a", "a=", "a=-1", "a=1;b=2"] {
            assert!(Tuning::parse(text).unwrap_err().to_string().contains(text));
        }
    }
}
