//! What every collective is made of: agreeing on sizes, checking them, and moving slices.

use crate::{
    Batch, CommError, CommResult, Communicator, Descriptor, Element, Group, Landing,
    transfer::Stream,
};

/// Up to this many bytes a step, latency matters more than bandwidth, so a collective takes a
/// logarithmic number of steps. Past it, a collective moves as few bytes as it can.
const SMALL: usize = 64 << 10;

pub(super) const DIRECT: &str = "direct";
pub(super) const DOUBLING: &str = "doubling";
pub(super) const RING: &str = "ring";
pub(super) const TREE: &str = "tree";

/// Agrees on `intent`, and returns every rank's `sizes`.
pub(super) fn share<const N: usize>(
    group: &Group,
    intent: &str,
    sizes: [usize; N],
) -> CommResult<Vec<[usize; N]>> {
    let notes =
        group.disseminate(intent, sizes.map(|n| (n as u64).to_le_bytes()).as_flattened())?;
    let size = |word| usize::try_from(u64::from_le_bytes(word)).unwrap_or(usize::MAX);
    Ok(notes.as_chunks().0.as_chunks().0.iter().map(|words| words.map(size)).collect())
}

/// Sends and receives the slices, each of which comes with its peer. Empty ones are skipped, which
/// is safe because both ends know every length.
pub(super) fn transfer<'a, T: Element>(
    group: &Group,
    sends: impl IntoIterator<Item = (usize, &'a [T])>,
    receives: impl IntoIterator<Item = (usize, &'a mut [T])>,
) -> CommResult<()> {
    let sends = sends.into_iter().filter(|(_, values)| !values.is_empty());
    let receives = receives.into_iter().filter(|(_, buffer)| !buffer.is_empty());
    let batch = Batch::new().about("its part of a collective");
    // A rank that dropped out alone, say over a size limit, would leave the others waiting.
    group.exchange(batch, Batch::send_unbuffered, sends, receives).map_err(|e| group.fail(e))
}

/// Allocates a vector whose length another rank has given, so that is checked against the limit
/// first.
pub(super) fn allocate<T: Element>(group: &Group, length: usize) -> CommResult<Vec<T>> {
    let limit = group.limits().message;
    let allocated = Descriptor::new(T::TYPE, [length]).and_then(|descriptor| {
        let within = descriptor.bytes() as u64 <= limit;
        refuse_unless(within, || format!("{length} {} pass the limit of {limit} bytes", T::TYPE))?;
        Landing::allocate(descriptor)?.filled().into_vec()
    });
    allocated.map_err(|error| group.fail(error))
}

pub(super) fn total(lengths: &[usize]) -> usize {
    lengths.iter().fold(0, |sum, &length| sum.saturating_add(length))
}

pub(super) fn is_small<T>(length: usize) -> bool {
    length <= SMALL / size_of::<T>()
}

/// Counts as the ranks compare them: in full if they are few, else by a fingerprint.
pub(super) fn describe(counts: &[usize]) -> String {
    if counts.len() <= 32 {
        return format!("in blocks of {counts:?}");
    }
    let fingerprint = counts.iter().fold(Stream(0), |hash, &count| hash.child(count as u64));
    format!("in {} blocks with the fingerprint {:x}", counts.len(), fingerprint.0)
}

fn refuse_unless(holds: bool, text: impl FnOnce() -> String) -> CommResult<()> {
    if holds { Ok(()) } else { Err(CommError::InvalidConfig(text())) }
}

pub(super) fn check_root(group: &Group, root: usize) -> CommResult<usize> {
    let ranks = group.world_size();
    refuse_unless(root < ranks, || format!("there is no rank {root} in a group of {ranks}"))?;
    Ok(root)
}

pub(super) fn check_parts(group: &Group, rank: usize, count: usize) -> CommResult<()> {
    let ranks = group.world_size();
    refuse_unless(count == ranks, || format!("rank {rank} gave {count} parts for {ranks} ranks"))
}

pub(super) fn check_counts(group: &Group, counts: &[usize], length: usize) -> CommResult<()> {
    let (given, ranks, sum) = (counts.len(), group.world_size(), total(counts));
    refuse_unless(given == ranks, || format!("there are {given} counts for {ranks} ranks"))?;
    refuse_unless(sum == length, || {
        format!("the counts add up to {sum}, not to the {length} values")
    })
}
