//! The gradients that follow from each query's softmax alone.

use super::{outputs::KernelGradients, params::Params};
use crate::{
    error::{Result, zeroed},
    spec::Softmax,
};

/// What [`RowGradients`] needs of a query.
pub(crate) struct RowTerms {
    pub(crate) softmax: Softmax,
    /// The output times its gradient.
    pub(crate) product: f64,
    pub(crate) grad_lse: f32,
}

/// The gradients that need no pass over the keys, where they are wanted.
#[derive(Default)]
pub(crate) struct RowGradients {
    sinks: Vec<f32>,
    /// Of a bias with one element for all the keys of a query.
    pub(crate) flat_bias: Option<Vec<f32>>,
}

impl RowGradients {
    /// `terms` makes a function from each `[entry, head, row]` to its terms. It is called only if they
    /// are needed, because on a GPU it waits for the device.
    pub(crate) fn new<M: ?Sized, F: Fn([usize; 3]) -> RowTerms>(
        params: &Params<M>,
        wanted: &KernelGradients<M>,
        terms: impl FnOnce() -> Result<F>,
    ) -> Result<Self> {
        let dims = &params.dims;
        let flat = params.bias.as_ref().filter(|bias| wanted.bias.is_some() && bias.is_flat());
        if wanted.sinks.is_none() && flat.is_none() {
            return Ok(Self::default());
        }
        let mut of_sinks = zeroed::<f64>(&[dims.heads])?;
        let mut of_bias = zeroed::<f64>(&flat.map_or([0; 4], |bias| bias.view.shape()))?;
        let terms = terms()?;
        for row in 0..dims.batch * dims.heads * dims.queries {
            let (entry, head) = (row / dims.queries / dims.heads, row / dims.queries % dims.heads);
            let query = [entry, head, row % dims.queries];
            let terms = terms(query);
            let (sink, grad_lse) = (f64::from(terms.softmax.sink), f64::from(terms.grad_lse));
            // What has no weight takes no part, whatever the row's gradients hold.
            let sees_keys = terms.softmax.factor != 0.0;
            let product = if sees_keys { terms.product } else { 0.0 };
            if sink != 0.0 {
                of_sinks[head] += sink * (grad_lse - product);
            }
            // To raise all of a row's scores is to lower its sink, and to raise its log-sum-exp.
            if let Some(flat) = flat.filter(|_| sees_keys) {
                of_bias[flat.gradient_start(query)] += grad_lse - sink * (grad_lse - product);
            }
        }
        let narrow = |sums: Vec<f64>| sums.into_iter().map(|sum| sum as f32).collect();
        Ok(Self { sinks: narrow(of_sinks), flat_bias: flat.map(|_| narrow(of_bias)) })
    }

    /// Puts those of the sinks where they are `wanted`, if they are.
    pub(crate) fn write_sinks<M: ?Sized>(&self, wanted: &mut KernelGradients<M>) {
        let results = wanted.sinks.iter_mut().flat_map(|results| results.iter_mut());
        results.zip(&self.sinks).for_each(|(result, sum)| *result = *sum);
    }
}
