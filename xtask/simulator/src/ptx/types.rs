//! The types that instructions and declarations name.

#[derive(Clone, Copy, PartialEq, Debug)]
pub(crate) enum Kind {
    Predicate,
    /// Plain bits, too.
    Unsigned,
    Signed,
    F16,
    Bf16,
    Tf32,
    F32,
    F64,
    E4m3,
    E5m2,
}

#[derive(Clone, Copy, PartialEq, Debug)]
pub(crate) struct Type {
    pub(crate) kind: Kind,
    /// Of one element.
    pub(crate) bits: u32,
    /// Two in a packed type such as `f16x2`.
    pub(crate) count: u32,
}

impl Type {
    pub(crate) const PREDICATE: Self = Self::new(Kind::Predicate, 1);
    pub(crate) const U32: Self = Self::new(Kind::Unsigned, 32);
    pub(crate) const U64: Self = Self::new(Kind::Unsigned, 64);
    pub(crate) const F32: Self = Self::new(Kind::F32, 32);

    pub(crate) const fn new(kind: Kind, bits: u32) -> Self {
        Self { kind, bits, count: 1 }
    }

    pub(crate) fn parse(name: &str) -> Option<Self> {
        if let Some(element) = name.strip_suffix("x2") {
            return Some(Self { count: 2, ..Self::parse(element)? });
        }
        Some(match name {
            "pred" => Self::PREDICATE,
            "f16" => Self::new(Kind::F16, 16),
            "bf16" => Self::new(Kind::Bf16, 16),
            "tf32" => Self::new(Kind::Tf32, 32),
            "f32" => Self::F32,
            "f64" => Self::new(Kind::F64, 64),
            "e4m3" => Self::new(Kind::E4m3, 8),
            "e5m2" => Self::new(Kind::E5m2, 8),
            _ => match name.split_at_checked(1)? {
                ("b" | "u", bits @ ("8" | "16" | "32" | "64")) => {
                    Self::new(Kind::Unsigned, bits.parse().ok()?)
                }
                ("s", bits @ ("8" | "16" | "32" | "64")) => {
                    Self::new(Kind::Signed, bits.parse().ok()?)
                }
                _ => return None,
            },
        })
    }

    pub(crate) fn bytes(self) -> usize {
        (self.bits * self.count).div_ceil(8) as usize
    }

    pub(crate) fn is_float(self) -> bool {
        !matches!(self.kind, Kind::Predicate | Kind::Unsigned | Kind::Signed)
    }

    pub(crate) fn is_signed(self) -> bool {
        self.kind == Kind::Signed
    }

    /// The low bits of `value`, extended to 64 as this type extends them.
    #[inline]
    pub(crate) fn extend(self, value: u64) -> u64 {
        let unused = 64 - self.bits * self.count;
        match self.kind {
            Kind::Signed => ((value << unused) as i64 >> unused) as u64,
            _ => value << unused >> unused,
        }
    }
}
