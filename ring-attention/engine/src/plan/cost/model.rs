//! The inputs of the cost model.

use super::{call_shape::CallShape, rates::Cluster};
use crate::spec::{Mask, Strategy};

/// What a cost depends on, besides the layout and the method that are being weighed.
pub(crate) struct Model<'a> {
    pub(crate) mask: &'a Mask<'a>,
    pub(crate) cluster: &'a Cluster,
    pub(crate) call: CallShape,
    /// The strategy that the user asked for, which may be `Auto`.
    pub(crate) strategy: Strategy,
    /// Whether the keys lie in a cache, from which no all-to-all can move them.
    pub(crate) cached: bool,
}
