use crate::{Result, error::require};

/// How one call turns queries and keys into scores.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Scores {
    scale: Option<f32>,
}

impl Scores {
    /// The plain score: q·k / √(head size).
    pub fn new() -> Self {
        Self::default()
    }

    /// Multiplies q·k by `scale` instead. It must be finite.
    pub fn scale(mut self, scale: f32) -> Self {
        self.scale = Some(scale);
        self
    }

    pub(crate) fn resolve_scale(&self, head_dim: usize) -> Result<f32> {
        let scale = self.scale.unwrap_or((head_dim as f64).sqrt().recip() as f32);
        require!(scale.is_finite(), "the scale is {scale}, but must be finite");
        Ok(scale)
    }
}
