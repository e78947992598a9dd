//! The instructions of AMX. Stable Rust has no intrinsics for them.
#![allow(unsafe_code)]

use std::{
    arch::{asm, x86_64::__cpuid_count},
    io,
    sync::LazyLock,
};

use super::{
    tiles::{Configuration, TILE_ROWS, TileInstructions},
    traits::LANES,
};
use crate::device::cpu::simd::Avx512;

/// The proof that this machine has AMX for bf16, and that this process may use it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Amx(());

impl Amx {
    /// The first call asks Linux for the tile registers, which makes every signal's frame 8 KiB larger.
    /// The vectors prove that the processor has the leaf of CPUID that is read.
    pub(in crate::device::cpu) fn detect(_: Avx512<true>) -> Option<Self> {
        static USABLE: LazyLock<bool> = LazyLock::new(|| {
            const BF16_AND_TILES: u32 = 1 << 22 | 1 << 24;
            const ARCH_REQ_XCOMP_PERM: libc::c_long = 0x1023;
            const XFEATURE_XTILEDATA: libc::c_long = 18;
            if __cpuid_count(7, 0).edx & BF16_AND_TILES != BF16_AND_TILES {
                return false;
            }
            // SAFETY: this request takes no pointer.
            let status = unsafe {
                libc::syscall(libc::SYS_arch_prctl, ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)
            };
            if status != 0 {
                let error = io::Error::last_os_error();
                tracing::warn!(%error, "the system refuses AMX, so bf16 will be slower");
            }
            status == 0
        });
        USABLE.then_some(Self(()))
    }
}

/// Checks that a slice holds the most that a register can load or store, whatever its shape.
#[inline(always)]
fn check_room(len: usize, stride: usize) {
    assert!(stride.saturating_mul(TILE_ROWS - 1).saturating_add(LANES) <= len);
}

// The compiler keeps nothing in the tile registers, and keeps these blocks in their order.
impl TileInstructions for Amx {
    #[inline(always)]
    fn configuration(self) -> Configuration {
        let mut current = Configuration::default();
        // SAFETY: `self` proves the instruction, which writes the 64 bytes of `current`.
        unsafe {
            asm!("sttilecfg [{}]", in(reg) &raw mut current, options(nostack, preserves_flags))
        };
        current
    }

    #[inline(always)]
    fn configure(self, configuration: &Configuration) {
        // SAFETY: `self` proves the instruction, which reads the 64 bytes of `configuration`.
        unsafe {
            asm!("ldtilecfg [{}]", in(reg) configuration, options(nostack, readonly, preserves_flags));
        }
    }

    #[inline(always)]
    fn zero<const TILE: usize>(self) {
        // SAFETY: `self` proves the instruction, which touches no memory.
        unsafe { asm!("tilezero tmm{}", const TILE, options(nostack, nomem, preserves_flags)) };
    }

    #[inline(always)]
    fn load<const TILE: usize>(self, from: &[f32], stride: usize) {
        check_room(from.len(), stride);
        // SAFETY: `self` proves the instruction, which reads only within `from`.
        unsafe {
            asm!(
                "tileloadd tmm{}, [{} + {} * 4]",
                const TILE,
                in(reg) from.as_ptr(),
                in(reg) stride,
                options(nostack, readonly, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn store<const TILE: usize>(self, to: &mut [f32], stride: usize) {
        check_room(to.len(), stride);
        // SAFETY: `self` proves the instruction, which writes only within `to`.
        unsafe {
            asm!(
                "tilestored [{} + {} * 4], tmm{}",
                in(reg) to.as_mut_ptr(),
                in(reg) stride,
                const TILE,
                options(nostack, preserves_flags),
            );
        }
    }

    #[inline(always)]
    fn add_products<const SUMS: usize, const LEFT: usize, const RIGHT: usize>(self) {
        // SAFETY: `self` proves the instruction, which touches no memory.
        unsafe {
            asm!(
                "tdpbf16ps tmm{}, tmm{}, tmm{}",
                const SUMS,
                const LEFT,
                const RIGHT,
                options(nostack, nomem, preserves_flags),
            );
        }
    }
}
