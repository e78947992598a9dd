use std::ops::Range;

use crate::{
    Batch, CommError, CommResult, Communicator, Element, Group, Message, agreement::agree,
};

/// How [`all_reduce`](Collectives::all_reduce) combines values. Integers wrap, and a NaN on any
/// rank gives NaN.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Reduction {
    Sum,
    Product,
    Min,
    Max,
}

impl Reduction {
    fn apply<T: Element>(self, a: T, b: T) -> T {
        let a_is_nan = || a.partial_cmp(&a).is_none();
        match self {
            Self::Sum => a.plus(b),
            Self::Product => a.times(b),
            Self::Min if a <= b || a_is_nan() => a,
            Self::Max if a >= b || a_is_nan() => a,
            Self::Min | Self::Max => b,
        }
    }
}

/// Calls that every rank of a group makes together, in the same order.
///
/// Ranks whose calls differ all get a [`CommError::Mismatch`]. None relies on buffering.
pub trait Collectives: Communicator {
    /// Gives every rank the values of `root`. What the others pass is ignored.
    fn broadcast<T: Element>(&self, values: Vec<T>, root: usize) -> CommResult<Vec<T>> {
        let group = begin(self, &format!("a broadcast of {} from rank {root}", T::TYPE))?;
        let ranks = check_root(&group, root)?;
        // The ranks that have the values double in each round.
        let place = (group.rank() + ranks - root) % ranks;
        let mut message = Message::from_vec(values);
        for distance in (0..usize::BITS).map(|round| 1 << round).take_while(|&d| d < ranks) {
            let (to, from) = group.ring(distance);
            if (distance..2 * distance).contains(&place) {
                message = exchange(&group, Batch::new().recv(from, 0))?.remove(0);
            } else if place < distance && place + distance < ranks {
                exchange(&group, Batch::new().send(to, message.clone()))?;
            }
        }
        message.into_vec()
    }

    /// Gives `root` the values of every rank, in rank order, and the others `None`. Lengths may
    /// differ between ranks.
    fn gather<T: Element>(&self, values: Vec<T>, root: usize) -> CommResult<Option<Vec<Vec<T>>>> {
        let group = begin(self, &format!("a gather of {} to rank {root}", T::TYPE))?;
        let (rank, ranks) = (group.rank(), check_root(&group, root)?);
        if rank != root {
            exchange(&group, Batch::new().send_unbuffered(root, Message::from_vec(values)))?;
            return Ok(None);
        }
        let others = (0..ranks).filter(|&peer| peer != rank);
        let batch = others.fold(Batch::new(), |batch, peer| batch.recv(peer, 0));
        let mut parts = unpack(exchange(&group, batch)?)?;
        parts.insert(rank, values);
        Ok(Some(parts))
    }

    /// Gives every rank the values of every rank, in rank order. Lengths may differ between ranks.
    fn all_gather<T: Element>(&self, values: Vec<T>) -> CommResult<Vec<Vec<T>>> {
        let group = begin(self, &format!("an all-gather of {}", T::TYPE))?;
        unpack(circulate(&group, Message::from_vec(values))?)
    }

    /// Replaces `values` by their reduction over all ranks, with the same bits on every rank.
    fn all_reduce<T: Element>(&self, values: &mut [T], reduction: Reduction) -> CommResult<()> {
        let count = values.len();
        let group = begin(self, &format!("an all-reduce ({reduction:?}) of {count} {}", T::TYPE))?;
        let ranks = group.world_size();
        let part = |owner: usize| -> Range<usize> {
            let start = |owner: usize| owner * (count / ranks) + owner.min(count % ranks);
            start(owner)..start(owner + 1)
        };

        // Each part goes once round the ring and ends, reduced, at its owner.
        let mut partial = values[part(group.ring(1).1)].to_vec();
        for distance in 2..=ranks {
            partial = shift(&group, Message::from_vec(partial))?.into_vec()?;
            for (sum, &own) in partial.iter_mut().zip(&values[part(group.ring(distance).1)]) {
                *sum = reduction.apply(*sum, own);
            }
        }
        let reduced = unpack::<T>(circulate(&group, Message::from_vec(partial))?)?;
        for (owner, reduced) in reduced.iter().enumerate() {
            let target = &mut values[part(owner)];
            if reduced.len() != target.len() {
                let text = format!("rank {owner} reduced a part of the wrong length");
                return Err(group.fail(CommError::Serialization(text)));
            }
            target.copy_from_slice(reduced);
        }
        Ok(())
    }
}

impl<C: Communicator + ?Sized> Collectives for C {}

fn begin<C: Communicator + ?Sized>(comm: &C, intent: &str) -> CommResult<Group> {
    let group = comm.group().for_collectives();
    agree(&group, intent)?;
    Ok(group)
}

/// Returns the number of ranks.
fn check_root(group: &Group, root: usize) -> CommResult<usize> {
    let ranks = group.world_size();
    if root >= ranks {
        let text = format!("there is no rank {root} in a group of {ranks}");
        return Err(CommError::InvalidConfig(text));
    }
    Ok(ranks)
}

fn exchange(group: &Group, batch: Batch) -> CommResult<Vec<Message>> {
    // A rank that dropped out alone, say over a size limit, would leave the others waiting.
    group.post(batch).wait().map_err(|error| group.fail(error))
}

/// Sends to the next rank, and returns what the previous one sent.
fn shift(group: &Group, message: Message) -> CommResult<Message> {
    let (next, previous) = group.ring(1);
    Ok(exchange(group, Batch::new().recv(previous, 0).send(next, message))?.remove(0))
}

/// Passes each rank's message round the ring, and returns them all in rank order.
fn circulate(group: &Group, own: Message) -> CommResult<Vec<Message>> {
    let mut messages = vec![own];
    for passed in 0..group.world_size() - 1 {
        messages.push(shift(group, messages[passed].clone())?);
    }
    messages.reverse();
    messages.rotate_right(group.ring(1).0);
    Ok(messages)
}

fn unpack<T: Element>(messages: Vec<Message>) -> CommResult<Vec<Vec<T>>> {
    messages.into_iter().map(Message::into_vec).collect()
}
