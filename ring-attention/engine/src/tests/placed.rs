//! Arrays in a device's memory, in the ways in which frameworks lay them out.

use std::borrow::Borrow;

use half::{bf16, f16};

use super::array::Array;
use crate::{Device, ElementType, Strided, View, ViewMut};

/// What every byte holds that is no part of an array. It is a NaN in each dtype.
const FILLER: u8 = 0xff;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum Order {
    #[default]
    Contiguous,
    /// `[batch, tokens, heads, columns]`.
    TokensFirst,
    /// The middle third of `[batch, tokens, 3, heads, columns]`.
    Fused,
    /// `[heads, batch, tokens, columns]`, with gaps of odd lengths before it and after each row.
    Ragged,
}

impl Order {
    pub(super) const ALL: [Self; 4] =
        [Self::Contiguous, Self::TokensFirst, Self::Fused, Self::Ragged];

    /// The strides, the offset and the elements of the memory.
    fn geometry(self, [batch, heads, tokens, columns]: [usize; 4]) -> ([usize; 3], usize, usize) {
        let (all, token) = (batch * heads * tokens * columns, heads * columns);
        match self {
            Self::Contiguous => ([tokens * token, tokens * columns, columns], 0, all),
            Self::TokensFirst => ([tokens * token, columns, token], 0, all),
            Self::Fused => ([3 * tokens * token, columns, 3 * token], token, 3 * all),
            Self::Ragged => {
                let row = columns + 3;
                ([tokens * row, batch * tokens * row, row], 5, 5 + batch * heads * tokens * row)
            }
        }
    }
}

pub(super) fn encode(dtype: ElementType, value: f64) -> Vec<u8> {
    match dtype {
        ElementType::F32 => (value as f32).to_ne_bytes().into(),
        ElementType::F16 => f16::from_f64(value).to_ne_bytes().into(),
        ElementType::BF16 => bf16::from_f64(value).to_ne_bytes().into(),
        _ => u32::from(value != 0.0).to_le_bytes()[..dtype.size()].into(),
    }
}

pub(super) fn decode(dtype: ElementType, bytes: &[u8]) -> f64 {
    match dtype {
        ElementType::F16 => bytemuck::pod_read_unaligned::<f16>(bytes).into(),
        ElementType::BF16 => bytemuck::pod_read_unaligned::<bf16>(bytes).into(),
        _ => bytemuck::pod_read_unaligned::<f32>(bytes).into(),
    }
}

pub(super) struct Placed<D: Device> {
    device: D,
    array: Strided<D::Buffer>,
    bytes: usize,
}

impl<D: Device> Placed<D> {
    pub(super) fn new(device: &D, values: &Array, dtype: ElementType, order: Order) -> Self {
        Self::with(device, values.shape, dtype, order, Some(values))
    }

    /// For a result, all of which must be written.
    pub(super) fn blank(device: &D, shape: [usize; 4], dtype: ElementType, order: Order) -> Self {
        Self::with(device, shape, dtype, order, None)
    }

    fn with(
        device: &D,
        shape: [usize; 4],
        dtype: ElementType,
        order: Order,
        values: Option<&Array>,
    ) -> Self {
        let ((strides, offset, elements), size) = (order.geometry(shape), dtype.size());
        let place = Strided::new((), dtype, shape).with_strides(strides).with_offset(offset);
        let mut memory = vec![FILLER; (elements * size).next_multiple_of(4)];
        for (index, values) in
            values.iter().flat_map(|values| values.indices().map(|at| (at, values.row(at))))
        {
            for (column, &value) in values.iter().enumerate() {
                let start = (place.geometry.start(index) + column) * size;
                memory[start..][..size].copy_from_slice(&encode(dtype, value));
            }
        }
        let array = place.map(|()| device.upload(&memory).unwrap());
        Self { device: device.clone(), array, bytes: memory.len() }
    }

    pub(super) fn view(&self) -> View<'_, D::Memory> {
        self.array.view()
    }

    pub(super) fn view_mut(&mut self) -> ViewMut<'_, D::Memory> {
        self.array.view_mut()
    }

    /// Its values. It asserts that nothing between its rows has been written.
    #[track_caller]
    pub(super) fn read(&self) -> Array {
        let mut memory = self.device.download(self.array.memory.borrow()).unwrap();
        let (dtype, mut values) = (self.array.dtype(), Array::zeros(self.array.shape()));
        for index in values.indices() {
            for (column, value) in values.row_mut(index).iter_mut().enumerate() {
                let start = (self.array.geometry.start(index) + column) * dtype.size();
                *value = decode(dtype, &memory[start..][..dtype.size()]);
                memory[start..][..dtype.size()].fill(FILLER);
            }
        }
        assert!(
            memory[..self.bytes].iter().all(|&byte| byte == FILLER),
            "{:?} spilled",
            self.array
        );
        values
    }
}
