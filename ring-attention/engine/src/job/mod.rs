//! What users hold: a rank of a job, the attention that it has planned, and the two passes.

mod attention;
mod backward;
mod builder;
mod cache;
mod call;
mod decodes;
mod forward;
mod inputs;
mod labels;
mod max_logits;
mod portable;
mod rank;
mod saved;
mod seeds;
mod sharding;
mod ulysses;

pub use attention::Attention;
pub use backward::{Backward, Gradients};
pub use builder::{Backend, Builder};
pub use cache::Cache;
pub use forward::{Forward, Outcome};
pub use inputs::Inputs;
pub use portable::{Import, SOFTMAX_COLUMNS};
pub use rank::{PanicGuard, Rank};
pub use saved::Saved;
pub use sharding::{Side, TokenSlice};
