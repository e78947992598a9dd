//! Keeping a rank's sockets out of the processes that it forks.
//!
//! A connection stays open for as long as any process has its socket. If a data loader's workers
//! kept those of their rank, its peers would learn of its death only at the timeout.

use std::ops::{Deref, DerefMut};

#[cfg(not(unix))]
use other as system;
use system::Descriptor;
#[cfg(unix)]
use unix as system;

/// A socket that the child of a fork does not inherit.
pub(crate) struct NotInherited<S: Descriptor>(S);

impl<S: Descriptor> NotInherited<S> {
    pub(crate) fn new(socket: S) -> Self {
        system::mark(&socket, true);
        Self(socket)
    }
}

impl<S: Descriptor> Drop for NotInherited<S> {
    fn drop(&mut self) {
        system::mark(&self.0, false);
    }
}

impl<S: Descriptor> Deref for NotInherited<S> {
    type Target = S;

    fn deref(&self) -> &S {
        &self.0
    }
}

impl<S: Descriptor> DerefMut for NotInherited<S> {
    fn deref_mut(&mut self) -> &mut S {
        &mut self.0
    }
}

#[cfg(unix)]
#[allow(unsafe_code)]
mod unix {
    pub(crate) use std::os::fd::AsRawFd as Descriptor;
    use std::{
        ffi::c_int,
        sync::{
            Once,
            atomic::{AtomicU64, Ordering::Relaxed},
        },
    };

    use rustix::fs::{Mode, OFlags};

    /// A bit for each of the descriptors that Linux allows by default. It needs no lock, which a
    /// child could find taken by a thread that it does not have.
    static MARKED: [AtomicU64; 1 << 14] = [const { AtomicU64::new(0) }; 1 << 14];

    type Handler = Option<extern "C" fn()>;

    unsafe extern "C" {
        fn pthread_atfork(before: Handler, in_parent: Handler, in_child: Handler) -> c_int;
        fn dup2(from: c_int, to: c_int) -> c_int;
    }

    pub(super) fn mark(socket: &impl Descriptor, is_marked: bool) {
        static HANDLER: Once = Once::new();
        // SAFETY: the declaration matches POSIX, and the handler makes only calls that are allowed
        // after a fork.
        HANDLER.call_once(|| _ = unsafe { pthread_atfork(None, None, Some(let_go)) });
        let number = socket.as_raw_fd() as usize;
        let (Some(word), bit) = (MARKED.get(number / 64), 1 << (number % 64)) else { return };
        match is_marked {
            true => word.fetch_or(bit, Relaxed),
            false => word.fetch_and(!bit, Relaxed),
        };
    }

    /// The sockets are replaced, not closed, because the child's copies of their owners may still close
    /// those numbers.
    extern "C" fn let_go() {
        let Ok(null) = rustix::fs::open(c"/dev/null", OFlags::RDWR, Mode::empty()) else { return };
        for (index, word) in MARKED.iter().enumerate().filter(|(_, word)| word.load(Relaxed) != 0) {
            let bits = word.swap(0, Relaxed);
            for number in (0..64).filter(|bit| bits >> bit & 1 == 1).map(|bit| 64 * index + bit) {
                // SAFETY: the declaration matches POSIX. A marked number is that of an open socket,
                // whose owner's threads do not exist in this process.
                unsafe { dup2(null.as_raw_fd(), number as c_int) };
            }
        }
    }
}

/// Other systems have no fork.
#[cfg(not(unix))]
mod other {
    pub(crate) use std::marker::Send as Descriptor;

    pub(super) fn mark(_: &impl Descriptor, _: bool) {}
}
