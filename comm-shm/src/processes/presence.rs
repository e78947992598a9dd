//! A word in shared memory that says, without a system call, whether a rank's process still exists.
//!
//! It is a robust futex: it holds the id of a thread that does nothing else, and the kernel marks
//! it when that thread ends. This happens before the process id can be reused, so while the word is
//! unmarked, the id still names the same process.
#![allow(unsafe_code)]

use std::{
    marker::PhantomData,
    ptr,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
        mpsc,
    },
    thread,
};

use super::segment::Segment;

/// Whether a thread holds `word`, and has not ended.
pub(super) fn is_present(word: &AtomicU32) -> bool {
    const OWNER_DIED: u32 = 0x4000_0000;
    let value = word.load(SeqCst);
    value != 0 && value & OWNER_DIED == 0
}

/// Keeps a rank present until it is dropped.
pub(super) struct Presence {
    _stop: mpsc::Sender<()>,
}

impl Presence {
    /// If the system has no thread or no robust futex for it, the rank is never present.
    pub(super) fn start(segment: Arc<Segment>, own: usize) -> Self {
        let (_stop, stopped) = mpsc::channel();
        let hold = move || {
            let _held = Held::new(segment.presence(own));
            stopped.recv().ok();
        };
        drop(thread::Builder::new().name("comm-presence".into()).spawn(hold));
        Self { _stop }
    }
}

/// The kernel's `robust_list_head`, and then the one entry of its circular list.
#[repr(C)]
#[derive(Default)]
struct List {
    first: usize,
    /// From an entry to its futex.
    offset: usize,
    pending: usize,
    entry: usize,
}

/// A word that this thread holds, in place of any robust mutex of the C library.
struct Held<'a> {
    word: &'a AtomicU32,
    _list: Box<List>,
    _on_this_thread: PhantomData<*const ()>,
}

impl<'a> Held<'a> {
    fn new(word: &'a AtomicU32) -> Self {
        let mut list = Box::<List>::default();
        let [head, entry] = [&raw const list.first, &raw const list.entry];
        let [head, entry] = [head, entry].map(|field| field.expose_provenance());
        let offset = word.as_ptr().expose_provenance().wrapping_sub(entry);
        *list = List { first: entry, offset, pending: 0, entry: head };
        // SAFETY: the list and the word last until `drop` takes the list away from the kernel.
        if unsafe { set_robust_list(&raw const *list) } {
            word.store(rustix::thread::gettid().as_raw_pid() as u32, SeqCst);
        }
        Self { word, _list: list, _on_this_thread: PhantomData }
    }
}

impl Drop for Held<'_> {
    fn drop(&mut self) {
        self.word.store(0, SeqCst);
        // SAFETY: a null pointer registers no list, so the kernel has nothing to walk.
        unsafe { set_robust_list(ptr::null()) };
    }
}

/// # Safety
///
/// `list` must be null, or else it and its futexes must stay valid while it is registered. When
/// this thread ends, the kernel walks the list and writes to the futexes.
unsafe fn set_robust_list(list: *const List) -> bool {
    // SAFETY: the call only keeps the address, and the caller answers for what lies there.
    unsafe { libc::syscall(libc::SYS_set_robust_list, list, 3 * size_of::<usize>()) == 0 }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_holder_that_ends_without_letting_go_is_no_longer_present() {
        static WORD: AtomicU32 = AtomicU32::new(0);
        let die = || {
            std::mem::forget(Held::new(&WORD));
            is_present(&WORD)
        };
        assert!(thread::spawn(die).join().unwrap());
        assert!(!is_present(&WORD));
    }
}
