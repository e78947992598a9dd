use crate::{
    error::{Result, require},
    spec::{Dimensions, Strategy},
};

/// The settings of a [`Cache`](crate::Cache). The heads, the dtype and the device of each layer are those of its
/// first call.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheConfig {
    pub(crate) layers: usize,
    pub(crate) batch: usize,
    pub(crate) window: Option<usize>,
    pub(crate) strategy: Strategy,
    /// The rows that a rank has of the first page, a power of two.
    pub(crate) first_page: usize,
}

impl CacheConfig {
    const MAX_LAYERS: usize = 1 << 16;

    /// For a model with so many layers of causal attention, and a batch of one.
    pub fn new(layers: usize) -> Self {
        Self { layers, batch: 1, window: None, strategy: Strategy::Auto, first_page: 512 }
    }

    /// Entries in the batch. Each has its own length.
    pub fn batch(mut self, batch: usize) -> Self {
        self.batch = batch;
        self
    }

    /// A query sees its own token and `distance` before it, and older keys are dropped. Where only
    /// some layers have a window, give them a cache of their own.
    pub fn window(mut self, distance: usize) -> Self {
        self.window = Some(distance);
        self
    }

    /// The ring, all-gather or pass-q for every step. The default is to choose for each.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.strategy = strategy;
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let Self { layers, batch, strategy, .. } = *self;
        for (count, what, limit) in
            [(layers, "layers", Self::MAX_LAYERS), (batch, "batch entries", Dimensions::MAX_HEADS)]
        {
            require!(
                (1..=limit).contains(&count),
                "the cache has {count} {what}, not 1 to {limit}"
            );
        }
        require!(
            !matches!(strategy, Strategy::Ulysses | Strategy::Hybrid),
            "the {strategy} strategy would copy the whole cache at each step: use auto, ring, \
             all-gather or pass-q"
        );
        Ok(())
    }
}
