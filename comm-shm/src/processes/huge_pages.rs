//! Moving the buffers that a rank keeps using into huge pages.
//!
//! For every single copy, the kernel looks up and pins each page again, which with small pages
//! takes a third of the copy's time. Moving a buffer into huge pages costs as much as several
//! transfers of it, so a buffer is moved only once it has been used that often. Its address and
//! contents stay as they are.
#![allow(unsafe_code)]

use std::{
    collections::HashMap,
    ffi::c_int,
    fs,
    ops::Range,
    ptr,
    sync::{Mutex, PoisonError},
};

use comm_core::transport::Transfer;

/// From Linux 6.1. Older kernels refuse it.
const MADV_COLLAPSE: c_int = 25;
/// A buffer is moved when it has been used this often, and again whenever the count doubles, since
/// the address may by then belong to a new allocation.
const USES: u64 = 8;
/// The counts start afresh when there are this many.
const MAX_BUFFERS: usize = 1024;

pub(super) struct HugePages {
    size: usize,
    /// By the addresses of a buffer's whole huge pages, how often it has been used.
    uses: Mutex<HashMap<Range<usize>, u64>>,
}

impl HugePages {
    /// `None` if the system has none, or has turned them off.
    pub(super) fn new() -> Option<Self> {
        let setting =
            |name| fs::read_to_string(format!("/sys/kernel/mm/transparent_hugepage/{name}")).ok();
        setting("enabled").filter(|choice| !choice.contains("[never]"))?;
        let size = setting("hpage_pmd_size")?.trim().parse().ok().filter(|&size| size > 0)?;
        Some(Self { size, uses: Mutex::default() })
    }

    /// Counts a use of the memory of `transfer`, and moves what is due.
    pub(super) fn note(&self, transfer: &Transfer) {
        let (memory, spans) = match transfer {
            Transfer::Send(send) => (send.message.memory(), send.message.spans()),
            Transfer::Recv(receive) => match receive.landing() {
                Some(landing) => (landing.memory(), landing.spans()),
                None => return,
            },
        };
        let long = spans.iter().filter(|span| span.len() >= self.size);
        for bytes in long.filter_map(|span| memory.host()?.get(span.clone())) {
            let start = bytes.as_ptr().addr();
            if let Some(pages) = self.due(start..start + bytes.len()) {
                let address = ptr::without_provenance_mut(pages.start);
                // SAFETY: the pages lie within `bytes`, and this advice changes nothing that the
                // process can read. If it fails, the small pages stay.
                unsafe { libc::madvise(address, pages.len(), MADV_COLLAPSE) };
            }
        }
    }

    /// Counts a use of these addresses. Returns their whole huge pages, if those are to be moved
    /// now.
    fn due(&self, addresses: Range<usize>) -> Option<Range<usize>> {
        let start = addresses.start.checked_next_multiple_of(self.size)?;
        let pages = Some(start..addresses.end / self.size * self.size).filter(|p| !p.is_empty())?;
        let mut uses = self.uses.lock().unwrap_or_else(PoisonError::into_inner);
        if uses.len() >= MAX_BUFFERS {
            uses.clear();
        }
        let count = uses.entry(pages.clone()).or_default();
        *count += 1;
        (*count >= USES && count.is_power_of_two()).then_some(pages)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_whole_pages_of_a_reused_buffer_are_moved_and_ever_more_seldom() {
        let pages = HugePages { size: 100, uses: Mutex::default() };
        let moves = (1..=40).filter_map(|uses| Some((uses, pages.due(150..499)?)));
        assert_eq!(moves.collect::<Vec<_>>(), [8, 16, 32].map(|uses| (uses, 200..400)));
        assert!((1..=40).all(|_| pages.due(101..299).is_none()));
    }
}
