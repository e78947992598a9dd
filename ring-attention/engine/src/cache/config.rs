use crate::{
    error::{Result, require},
    spec::{Dimensions, Quantization, Strategy},
};

/// The settings of a [`Cache`](crate::Cache). The heads, the dtype and the device of each layer are those of its
/// first call.
#[derive(Clone, Debug)]
#[must_use]
pub struct CacheConfig {
    pub(crate) layers: usize,
    pub(crate) batch: usize,
    /// One for all layers, or one for each.
    pub(super) windows: Vec<Option<Window>>,
    pub(super) rollback: usize,
    pub(super) strategy: Strategy,
    pub(super) quantization: Option<Quantization>,
    pub(super) budget: Option<usize>,
}

/// Which of the earlier keys a layer's queries see. The cache drops the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[must_use]
pub struct Window {
    pub(super) distance: usize,
    pub(super) first_tokens: usize,
}

impl Window {
    pub(super) const UNLIMITED: Self = Self { distance: usize::MAX, first_tokens: 0 };

    /// A query sees its own token and `distance` before it.
    pub fn new(distance: usize) -> Self {
        Self { distance, first_tokens: 0 }
    }

    /// It also sees the first `count` tokens of its sequence, which are never dropped.
    pub fn first_tokens(mut self, count: usize) -> Self {
        self.first_tokens = count;
        self
    }
}

impl CacheConfig {
    const MAX_LAYERS: usize = 1 << 16;

    /// For a model with so many layers of causal attention.
    pub fn new(layers: usize) -> Self {
        Self {
            layers,
            batch: 1,
            windows: vec![None],
            rollback: 64,
            strategy: Strategy::Auto,
            quantization: None,
            budget: None,
        }
    }

    /// The entries that [`append`](crate::Cache::append) adds to. Each has its own length. The default is 1.
    pub fn batch(mut self, batch: usize) -> Self {
        self.batch = batch;
        self
    }

    /// In every layer, a query sees its own token and `distance` before it, and older keys are dropped.
    pub fn window(self, distance: usize) -> Self {
        self.windows([Some(Window::new(distance))])
    }

    /// A window for each layer, or one for all. A layer with `None` keeps every key.
    pub fn windows(mut self, windows: impl IntoIterator<Item = Option<Window>>) -> Self {
        self.windows = windows.into_iter().take(Self::MAX_LAYERS + 1).collect();
        self
    }

    /// Keeps so many keys more than the windows need, so that a sequence can be shortened to that many
    /// tokens before the start of its latest step. The default is 64.
    pub fn rollback(mut self, tokens: usize) -> Self {
        self.rollback = tokens;
        self
    }

    /// The ring, all-gather or pass-q for every step. The default is to choose for each.
    pub fn strategy(mut self, strategy: Strategy) -> Self {
        self.strategy = strategy;
        self
    }

    /// Stores keys and values in 8 bits, which changes the results. The default is the dtype of the calls.
    pub fn quantize(mut self, format: Quantization) -> Self {
        self.quantization = Some(format);
        self
    }

    /// The most bytes that each rank's pages may take. A step that needs more gets
    /// [`Error::CacheFull`](crate::Error::CacheFull) on every rank, and changes nothing.
    pub fn budget(mut self, bytes: usize) -> Self {
        self.budget = Some(bytes);
        self
    }

    pub(super) fn window_of(&self, layer: usize) -> Window {
        self.windows[layer.min(self.windows.len() - 1)].unwrap_or(Window::UNLIMITED)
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
        let windows = self.windows.len();
        require!(
            windows == 1 || windows == layers,
            "there are {windows} windows, but the cache has {layers} layers"
        );
        require!(
            !matches!(strategy, Strategy::Ulysses | Strategy::Hybrid),
            "the {strategy} strategy would copy the whole cache at each step: use auto, ring, \
             all-gather or pass-q"
        );
        Ok(())
    }
}
