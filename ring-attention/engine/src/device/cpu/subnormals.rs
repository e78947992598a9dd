//! Arithmetic without subnormal numbers.
//!
//! The weights of unlikely keys, and their products with small gradients, fall below 2⁻¹²⁶. Many
//! x86 cores take a hundred times as long over each instruction that meets such a number. Arm's do
//! not.

/// Runs `work` with subnormal numbers as zeros, and then puts back the thread's floating-point
/// mode.
#[inline(always)]
pub(super) fn flushed<T>(work: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    let _restore = x86::Mode::FLUSH.enter();
    // The compiler does not know about the mode, so the work is hidden from it. Otherwise it could
    // move arithmetic to before the mode is set, or to after it is restored.
    std::hint::black_box(apart(work))
}

#[inline(never)]
fn apart<T>(work: impl FnOnce() -> T) -> T {
    work()
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
mod x86 {
    use std::arch::asm;

    /// A value of the register MXCSR.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(super) struct Mode(u32);

    /// Sets this mode when it is dropped.
    pub(super) struct Restore(Mode);

    impl Mode {
        /// Rounds to the nearest and raises no exception, as Rust expects (0x1f80), but with zeros
        /// for subnormal results (0x8000) and operands (0x40).
        pub(super) const FLUSH: Self = Self(0x1f80 | 0x8000 | 0x40);

        pub(super) fn current() -> Self {
            let mut bits = 0u32;
            // SAFETY: every x86-64 core has the instruction, which writes the four bytes of `bits`.
            unsafe { asm!("stmxcsr [{}]", in(reg) &raw mut bits, options(nostack)) };
            Self(bits)
        }

        pub(super) fn enter(self) -> Restore {
            let before = Restore(Self::current());
            self.set();
            before
        }

        fn set(self) {
            // SAFETY: the value is `FLUSH` or one that the register has held, so no reserved bit is
            // set. Under `FLUSH` only the kernel runs. What the compiler folds there may differ
            // from what the core computes by a subnormal number, and no index or length depends on
            // one.
            unsafe { asm!("ldmxcsr [{}]", in(reg) &raw const self.0, options(nostack)) };
        }
    }

    impl Drop for Restore {
        fn drop(&mut self) {
            self.0.set();
        }
    }
}

#[cfg(all(test, target_arch = "x86_64"))]
mod tests {
    use std::{hint::black_box, panic};

    use super::{flushed, x86::Mode};

    #[test]
    fn the_mode_holds_within_and_is_put_back_even_after_a_panic() {
        let halve = || black_box(f32::MIN_POSITIVE) / black_box(2.0);
        assert!(halve().is_subnormal());
        let before = Mode::current();
        assert_eq!(flushed(halve).to_bits(), 0);
        assert_eq!(Mode::current(), before);
        assert!(panic::catch_unwind(|| flushed(|| panic::resume_unwind(Box::new(())))).is_err());
        assert!(halve().is_subnormal());
    }
}
