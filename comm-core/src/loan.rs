//! Lending the caller's slices to a transport for the length of a blocking call, with no copy.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ptr::NonNull,
    sync::atomic::{AtomicUsize, Ordering},
    thread,
};

use crate::Memory;

/// Makes loans of slices that live for `'a`.
pub(crate) struct Lender<'a> {
    outstanding: AtomicUsize,
    /// This makes the type invariant in `'a`, so that `'a` cannot shrink to let a shorter borrow
    /// in.
    borrows: PhantomData<&'a mut &'a ()>,
}

/// Runs `work`, and then blocks until all its loans are dropped, also if it panics.
pub(crate) fn lend<'a, T>(work: impl FnOnce(&Lender<'a>) -> T) -> T {
    struct WaitForLoans<'l>(&'l AtomicUsize);
    impl Drop for WaitForLoans<'_> {
        fn drop(&mut self) {
            // Pairs with the release in `Loan::drop`. After a failure, another thread may still be
            // finishing one copy.
            while self.0.load(Ordering::Acquire) > 0 {
                thread::yield_now();
            }
        }
    }
    let lender = Lender { outstanding: AtomicUsize::new(0), borrows: PhantomData };
    let _wait = WaitForLoans(&lender.outstanding);
    work(&lender)
}

impl<'a> Lender<'a> {
    pub(crate) fn readable(&self, bytes: &'a [u8]) -> Loan {
        Loan::new(bytes.into(), false, &self.outstanding)
    }

    pub(crate) fn writable(&self, bytes: &'a mut [u8]) -> Loan {
        Loan::new(bytes.into(), true, &self.outstanding)
    }
}

/// Bytes whose lender waits for this to be dropped.
pub(crate) struct Loan {
    bytes: NonNull<[u8]>,
    writable: bool,
    outstanding: NonNull<AtomicUsize>,
}

// SAFETY: a loan stands for a `&[u8]` or a `&mut [u8]`, and a `&AtomicUsize`, which are all `Send`.
unsafe impl Send for Loan {}
// SAFETY: the references that a loan stands for are all `Sync` too.
unsafe impl Sync for Loan {}

impl Loan {
    fn new(bytes: NonNull<[u8]>, writable: bool, outstanding: &AtomicUsize) -> Self {
        outstanding.fetch_add(1, Ordering::Relaxed);
        Self { bytes, writable, outstanding: outstanding.into() }
    }

    fn outstanding(&self) -> &AtomicUsize {
        // SAFETY: the count includes this loan, so `lend`, which owns it, has not returned.
        unsafe { self.outstanding.as_ref() }
    }

    /// Makes the loan read-only, so that it can be shared.
    pub(crate) fn frozen(mut self) -> Self {
        self.writable = false;
        self
    }

    /// Another loan of the same bytes, which must be [frozen](Self::frozen) or only readable.
    pub(crate) fn share(&self) -> Self {
        assert!(!self.writable, "a writable loan has one holder");
        Self::new(self.bytes, false, self.outstanding())
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        self.outstanding().fetch_sub(1, Ordering::Release);
    }
}

impl Memory for Loan {
    fn size(&self) -> usize {
        self.bytes.len()
    }

    fn host(&self) -> Option<&[u8]> {
        // SAFETY: the borrow outlives `lend`, which outlives this loan. Writing needs `&mut self`.
        Some(unsafe { self.bytes.as_ref() })
    }

    fn host_mut(&mut self) -> Option<&mut [u8]> {
        if !self.writable {
            return None;
        }
        // SAFETY: a writable loan came from a `&mut`, and is never shared.
        Some(unsafe { self.bytes.as_mut() })
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_lender_waits_for_a_loan_on_another_thread() {
        let mut bytes = [0; 3];
        lend(|lender| {
            let mut loan = lender.writable(&mut bytes);
            thread::spawn(move || {
                thread::sleep(Duration::from_millis(50));
                loan.host_mut().unwrap().fill(7);
            });
        });
        assert_eq!(bytes, [7; 3]);
        lend(|lender| assert!(lender.readable(&bytes).host_mut().is_none()));
    }
}
