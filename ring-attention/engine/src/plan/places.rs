//! Where the tokens of a cache's step are in their own sequences.
//!
//! A step is planned over *slots*: the keys of all its sequences, page after page, without the pages
//! that a window has dropped. Only score options need to know a key's true position.

/// The slots from `slot` on, up to the next run, have the positions from `position` on.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KeyRun {
    pub(crate) slot: usize,
    pub(crate) position: usize,
}

#[derive(Debug)]
pub(crate) struct Places {
    /// For each batch entry, the position of each of the step's tokens.
    pub(crate) queries: Vec<Vec<u32>>,
    /// For each batch entry, its runs of keys, which rise.
    pub(crate) keys: Vec<Vec<KeyRun>>,
    /// One past the last position of any token, which is how many keys a bias has.
    pub(crate) longest: usize,
    /// In a packed step, the token with which each sequence starts.
    pub(crate) starts: Vec<usize>,
}

impl Places {
    /// Replaces an entry's rising `slots` by their positions. An empty slot gets any below the longest.
    pub(super) fn locate_keys(&self, entry: usize, slots: &mut [u32]) {
        let (mut runs, mut run) = (&self.keys[entry][..], KeyRun { slot: 0, position: 0 });
        for key in slots {
            while let [next, rest @ ..] = runs
                && next.slot <= *key as usize
            {
                (run, runs) = (*next, rest);
            }
            *key = (run.position + (*key as usize - run.slot)).min(self.longest - 1) as u32;
        }
    }
}
