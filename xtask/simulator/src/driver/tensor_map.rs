//! Encodes tensor maps, with the checks that `cuda.h` lists.

use std::{array, slice};

use super::{INVALID_VALUE, refuse};
use crate::{
    Result,
    cuda::{NOT_SUPPORTED, card},
    machine::TensorMap,
    ptx::Type,
};

/// The type that a `CUtensorMapDataType` stands for.
fn element(code: u32) -> Result<Type> {
    let names = ["u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16"];
    let name =
        names.get(code as usize).ok_or(format!("data type {code}, which is not simulated"))?;
    Ok(Type::parse(name).unwrap())
}

fn check(map: &TensorMap) -> Result<()> {
    let TensorMap { address, rank, shape, strides, tile, swizzle, .. } = *map;
    let (shape, strides, tile) = (&shape[..rank], &strides[1..rank], &tile[..rank]);
    ensure!(address % 16 == 0, "the address {address:#x}, which is no multiple of 16");
    ensure!(shape.iter().all(|size| (1..=1 << 32).contains(size)), "the shape {shape:?}");
    ensure!(
        strides.iter().all(|&bytes| bytes % 16 == 0 && bytes < 1 << 40),
        "the strides {strides:?}"
    );
    ensure!(tile.iter().all(|size| (1..=256).contains(size)), "the box {tile:?}");
    let row = map.row();
    ensure!(row.is_multiple_of(16), "a box whose rows have {row} bytes");
    ensure!(swizzle == 0 || row <= swizzle, "rows of {row} bytes in a swizzle of {swizzle}");
    rule!(
        swizzle == 0 || row == swizzle,
        "a box that is narrower than its swizzle is not simulated"
    );
    Ok(())
}

export! {
    fn cuTensorMapEncodeTiled(
        target: *mut [u8; 128], data_type: u32, rank: u32, address: u64, shape: *const u64, strides: *const u64,
        tile: *const u32, steps: *const u32, interleave: u32, swizzle: u32, promotion: u32, fill: u32
    ) {
        if card().capability < 90 {
            return refuse(NOT_SUPPORTED, "this card has no tensor maps");
        }
        let rank = rank as usize;
        let encode = || {
            ensure!(target.addr().is_multiple_of(64), "a place that is no multiple of 64");
            ensure!((1..=5).contains(&rank), "{rank} dimensions");
            ensure!(swizzle <= 3 && promotion <= 3, "swizzle {swizzle} and promotion {promotion}");
            let plain = interleave == 0 && fill == 0 && slice::from_raw_parts(steps, rank).iter().all(|&step| step == 1);
            rule!(plain, "interleaving, element strides and filling with NaN are not simulated");
            let element = element(data_type)?;
            let map = TensorMap {
                address,
                element,
                rank,
                shape: array::from_fn(|i| if i < rank { *shape.add(i) } else { 1 }),
                strides: array::from_fn(|i| if (1..rank).contains(&i) { *strides.add(i - 1) } else { element.bytes() as u64 }),
                tile: array::from_fn(|i| if i < rank { *tile.add(i) } else { 1 }),
                swizzle: if swizzle == 0 { 0 } else { 16 << swizzle },
            };
            check(&map).map(|()| map.encode())
        };
        match encode() {
            Ok(bytes) => *target = bytes,
            Err(error) => return refuse(INVALID_VALUE, &format!("a tensor map has {error}")),
        }
    }
}
