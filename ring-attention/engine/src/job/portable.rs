//! Saved state as plain arrays, for a framework whose operators can only return tensors, and must know
//! their shapes before they run.

use std::sync::Arc;

use comm_core::ElementType;

use super::{
    attention::Attention,
    call::{Call, check_array, check_output},
    inputs::{Inputs, Readable, copy},
    saved::Saved,
    ulysses::HeadSplits,
};
use crate::{
    device::{Combine, Device, Geometry, Strided, View, ViewMut},
    error::{Result, require},
    exec::AllToAll,
    spec::{Precision, ScoreOptions, Softmax, Wanted},
};

/// The f32 numbers for each query that [`Attention::export`] writes.
pub const SOFTMAX_COLUMNS: usize = Softmax::COLUMNS;

/// The arguments of [`Attention::import`]: a forward pass, described again.
#[derive(Debug)]
#[non_exhaustive]
pub struct Import<'a, D: Device> {
    /// Where the memory is, and the stream that the work joins.
    pub device: &'a D,
    /// What the forward pass read.
    pub inputs: Inputs<View<'a, D::Memory>>,
    /// Its options, with the [seed](crate::Outcome::seed) that it used.
    pub scores: ScoreOptions,
    /// The gradients that are wanted now. They need not be those of the forward pass.
    pub wanted: Wanted,
    /// What tells this call from others of the same shapes. Ranks compare it.
    pub number: u64,
    /// As it was exported.
    pub softmax: View<'a, D::Memory>,
    /// The output in f32: the forward pass's own, or else the one that was exported.
    pub out: View<'a, D::Memory>,
}

impl<'a, D: Device> Import<'a, D> {
    /// With the plain scores, the gradients of q, k and v, and the number 0.
    pub fn new(
        device: &'a D,
        inputs: Inputs<View<'a, D::Memory>>,
        softmax: View<'a, D::Memory>,
        out: View<'a, D::Memory>,
    ) -> Self {
        let (scores, wanted) = (ScoreOptions::default(), Wanted::QKV);
        Self { device, inputs, scores, wanted, number: 0, softmax, out }
    }
}

impl Attention {
    /// Writes what was `saved` for this rank's own queries, in shapes that no strategy changes. It is
    /// collective.
    ///
    /// `softmax` is `[batch, heads, queries, SOFTMAX_COLUMNS]` in f32. If the output has 16 bits,
    /// `unrounded` gets it in f32.
    pub fn export<D: Device>(
        &self,
        device: &D,
        saved: Saved<D::Buffer>,
        softmax: ViewMut<D::Memory>,
        unrounded: Option<ViewMut<D::Memory>>,
    ) -> Result<()> {
        let call = &*saved.call;
        let check = || {
            check_output(device, "softmax", &softmax, per_query(call, SOFTMAX_COLUMNS))?;
            require!(
                unrounded.is_some() == (call.precision != Precision::F32),
                "unrounded must be given if the output has 16 bits, and only then"
            );
            let like_out = per_query(call, call.dims.value_dim);
            unrounded
                .iter()
                .try_for_each(|out| check_output(device, "unrounded", out, like_out))?;
            Ok(format!("the export of call {}", saved.number))
        };
        let checked = check();
        device.on_stream(|| {
            let arrays = [Some((&saved.softmax, softmax)), saved.out.as_ref().zip(unrounded)];
            self.rank.linked(device, checked, |_, link| {
                arrays.into_iter().flatten().try_for_each(|(from, to)| match &call.plan.ulysses {
                    None => copy(device, from.view(), to),
                    Some(members) => {
                        let split = HeadSplits::new(call, members).of_queries();
                        let mut exchange = AllToAll { link: &mut *link, members };
                        exchange.gather_heads(&split, from.view(), to, Combine::Replace)
                    }
                })
            })
        })
    }

    /// The saved state of a call that was [exported](Self::export). It is collective. Give the
    /// backward pass the same inputs and f32 output. Under Ulysses they are exchanged a second time.
    pub fn import<D: Device>(&self, arguments: Import<D>) -> Result<Saved<D::Buffer>> {
        let _guard = self.rank.guard();
        let Import { device, inputs, ref scores, wanted, number, softmax, out } = arguments;
        let check = || {
            require!(wanted.any(), "no gradient is wanted");
            require!(
                scores.dropout == 0.0 || scores.seed.is_some(),
                "a call with dropout needs the seed that its forward pass used"
            );
            let call = Call::new(self, &self.sharded, device, inputs, scores, wanted)?;
            check_array(device, "softmax", softmax, per_query(&call, SOFTMAX_COLUMNS))?;
            check_array(device, "out", out, per_query(&call, call.dims.value_dim))?;
            Ok(call)
        };
        device.on_stream(|| {
            self.rank.linked(device, check(), |mut call, link| {
                let plan = call.plan.clone();
                let Some(members) = &plan.ulysses else {
                    let mut own = device.array(ElementType::F32, softmax.shape())?;
                    copy(device, softmax, own.view_mut())?;
                    let call = Arc::new(call);
                    return Ok(Saved { call, number, softmax: own, out: None, inputs: None });
                };
                let (mut exchange, splits) =
                    (AllToAll { link, members }, HeadSplits::new(&call, members));
                let readable = Readable::inputs(device, inputs)?;
                let given = readable.as_ref().map(Readable::view);
                let inputs = Some(splits.scatter_inputs(&mut exchange, given, &mut call)?);
                let mut scatter = |view: View<D::Memory>| -> Result<_> {
                    let array = exchange.scatter_heads(&splits.of_queries(), view)?;
                    // A member with no heads computes an empty batch.
                    let shape = call.computed().per_query(view.shape()[3]);
                    Ok(Strided::new(array.memory, ElementType::F32, shape))
                };
                let softmax = scatter(softmax)?;
                let out = Some(scatter(Readable::rows(device, out)?.view())?);
                Ok(Saved { call: Arc::new(call), number, softmax, out, inputs })
            })
        })
    }
}

fn per_query(call: &Call, columns: usize) -> Geometry {
    Geometry::contiguous(ElementType::F32, call.dims.per_query(columns))
}
