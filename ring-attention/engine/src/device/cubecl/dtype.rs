use cubecl::ir::{ElemType, FloatKind};

use crate::spec::Precision;

/// CubeCL's name for a dtype.
pub(super) fn float(precision: Precision) -> ElemType {
    ElemType::Float(match precision {
        Precision::F32 => FloatKind::F32,
        Precision::F16 => FloatKind::F16,
        Precision::BF16 => FloatKind::BF16,
    })
}
