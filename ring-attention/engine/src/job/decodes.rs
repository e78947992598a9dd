//! A cache's step that has both prefills and decodes, in two passes.
//!
//! A prefill wants the keys to travel, and a decode on a long cache wants its query to. So the step's
//! main pass hides all keys from the decodes, and a second pass, on a copy of their few queries, overwrites
//! their results.

use comm_core::{ElementType, segments};

use super::{attention::Attention, call::Call, forward::Forward, inputs::Inputs};
use crate::{
    cache::Apart,
    device::{Combine, Device, Outputs, View, ViewMut},
    error::Result,
    exec::spans,
    spec::{IntervalSet, Local},
};

/// The second pass.
pub(super) struct Decodes<'a> {
    pub(super) call: Call,
    /// Those of the rank's tokens that it has.
    rows: &'a IntervalSet<Local>,
}

impl<'a> Decodes<'a> {
    /// The calls of both passes, unless one would do as well. The `arguments` must have been checked.
    pub(super) fn plan<D: Device>(
        attention: &Attention,
        apart: &'a Apart,
        arguments: &Forward<D>,
    ) -> Result<Option<(Call, Self)>> {
        let Forward { device, inputs, ref scores, wanted, .. } = *arguments;
        // These options are defined over all of a step's queries.
        if inputs.bias.or(inputs.visible).is_some() || scores.dropout > 0.0 || scores.max_logits {
            return Ok(None);
        }
        let main = Call::new(attention, &apart.prefills, device, inputs, scores, wanted)?;
        let few = inputs.map(|mut view| {
            view.geometry.shape[2] = apart.rows.len();
            view
        });
        let call = Call::new(attention, &apart.decodes, device, few, scores, wanted)?;
        let differ = call.plan.method != main.plan.method;
        Ok(differ.then_some((main, Self { call, rows: &apart.rows })))
    }

    /// Has `pass` attend for its queries among the `inputs`, and puts the results among the `outputs`.
    pub(super) fn run<D: Device>(
        mut self,
        device: &D,
        inputs: Inputs<View<D::Memory>>,
        outputs: Outputs<ViewMut<D::Memory>>,
        pass: impl FnOnce(&mut Call, Inputs<View<D::Memory>>, Outputs<ViewMut<D::Memory>>) -> Result<()>,
    ) -> Result<()> {
        let dims = self.call.dims;
        let mut q = device.array(inputs.q.dtype(), dims.per_query(dims.head_dim))?;
        let mut out = device.array(inputs.q.dtype(), dims.per_query(dims.value_dim))?;
        let mut lse = device.array(ElementType::F32, dims.per_query(1))?;
        let taken = &mut segments(
            spans(inputs.q.geometry, 0..dims.heads, self.rows),
            q.geometry.all_spans(),
        );
        device.combine(Combine::Replace, q.view_mut().memory, inputs.q.memory, taken)?;
        let own = Outputs::new(out.view_mut(), lse.view_mut());
        pass(&mut self.call, Inputs { q: q.view(), ..inputs }, own)?;
        for (own, all) in [(out, outputs.out), (lse, outputs.lse)] {
            let placed = &mut segments(
                own.geometry.all_spans(),
                spans(all.geometry, 0..dims.heads, self.rows),
            );
            device.combine(Combine::Replace, all.memory, own.view().memory, placed)?;
        }
        Ok(())
    }
}
