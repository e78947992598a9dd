//! Algorithms for a vector per rank, of any lengths.
//!
//! Small parts travel in bundles, through a logarithmic number of steps. Large ones go once, as
//! they are, with no copy.

use super::schedule::Tree;
use crate::{
    Batch, CommError, CommResult, Communicator, Element, Group, Message,
    group::{Neighbours, agreement::distances},
};

pub(super) type Parts<T> = Vec<Vec<T>>;

pub(super) fn gather_by_tree<T: Element>(
    group: &Group,
    own: Vec<T>,
    root: usize,
) -> CommResult<Option<Parts<T>>> {
    let tree = Tree::new(group.rank(), root, group.world_size());
    let mut parts = vec![own];
    for child in &tree.children {
        parts.extend(exchange_bundle::<T>(group, None, Some(child.rank))?);
    }
    if let Some(parent) = tree.parent {
        return exchange_bundle(group, Some((parent, &parts)), None).map(|_| None);
    }
    check_bundle(group, &parts, group.world_size())?;
    parts.rotate_right(root);
    Ok(Some(parts))
}

pub(super) fn gather_directly<T: Element>(
    group: &Group,
    own: Vec<T>,
    root: usize,
) -> CommResult<Option<Parts<T>>> {
    if group.rank() != root {
        return run::<T>(group, send(Batch::new(), root, own)).map(|_| None);
    }
    let mut parts =
        run(group, others(group).fold(Batch::new(), |batch, peer| batch.recv(peer, 0)))?;
    parts.insert(root, own);
    Ok(Some(parts))
}

pub(super) fn scatter_by_tree<T: Element>(
    group: &Group,
    mut parts: Parts<T>,
    root: usize,
) -> CommResult<Vec<T>> {
    let tree = Tree::new(group.rank(), root, group.world_size());
    match tree.parent {
        Some(parent) => parts = exchange_bundle(group, None, Some(parent))?,
        None => parts.rotate_left(root),
    }
    for child in tree.children.iter().rev() {
        let theirs = parts.split_off(child.distance.min(parts.len()));
        exchange_bundle(group, Some((child.rank, &theirs)), None)?;
    }
    check_bundle(group, &parts, 1)?;
    Ok(parts.remove(0))
}

pub(super) fn scatter_directly<T: Element>(
    group: &Group,
    mut parts: Parts<T>,
    root: usize,
) -> CommResult<Vec<T>> {
    if group.rank() != root {
        return Ok(run(group, Batch::new().recv(root, 0))?.remove(0));
    }
    let own = parts.remove(root);
    let batch = others(group).zip(parts).fold(Batch::new(), |b, (peer, part)| send(b, peer, part));
    run::<T>(group, batch).map(|_| own)
}

/// Passes each rank's part round the ring.
pub(super) fn all_gather_by_ring<T: Element>(group: &Group, own: Vec<T>) -> CommResult<Parts<T>> {
    let Neighbours { next, previous } = group.neighbours(1);
    let mut messages = vec![Message::from_vec(own)];
    for passed in 0..group.world_size() - 1 {
        let batch = Batch::new().send_unbuffered(next, messages[passed].clone()).recv(previous, 0);
        messages.extend(group.run(batch).map_err(|error| group.fail(error))?);
    }
    messages.reverse();
    messages.rotate_right(next);
    messages.into_iter().map(Message::into_vec).collect()
}

/// Bruck's algorithm: a part whose destination is d ranks ahead moves in the steps whose distances
/// add up to d.
pub(super) fn all_to_all_by_doubling<T: Element>(
    group: &Group,
    mut parts: Parts<T>,
) -> CommResult<Parts<T>> {
    let ranks = group.world_size();
    parts.rotate_left(group.rank());
    for distance in distances(ranks) {
        let Neighbours { next: to, previous: from } = group.neighbours(distance);
        let moving = || (0..ranks).filter(|places| places & distance != 0);
        let sent: Parts<T> = moving().map(|places| std::mem::take(&mut parts[places])).collect();
        let received = exchange_bundle(group, Some((to, &sent)), Some(from))?;
        check_bundle(group, &received, sent.len())?;
        moving().zip(received).for_each(|(places, part)| parts[places] = part);
    }
    parts.reverse();
    parts.rotate_right(group.neighbours(1).next);
    Ok(parts)
}

/// In each step every rank sends to one rank and receives from another, so that none is swamped.
pub(super) fn all_to_all_directly<T: Element>(
    group: &Group,
    mut parts: Parts<T>,
) -> CommResult<Parts<T>> {
    let mut received = vec![Vec::new(); parts.len()];
    received[group.rank()] = std::mem::take(&mut parts[group.rank()]);
    for distance in 1..group.world_size() {
        let Neighbours { next: to, previous: from } = group.neighbours(distance);
        let batch = send(Batch::new(), to, std::mem::take(&mut parts[to])).recv(from, 0);
        received[from] = run(group, batch)?.remove(0);
    }
    Ok(received)
}

fn others(group: &Group) -> impl Iterator<Item = usize> {
    (0..group.world_size()).filter(|&peer| peer != group.rank())
}

fn send<T: Element>(batch: Batch, peer: usize, part: Vec<T>) -> Batch {
    batch.send_unbuffered(peer, Message::from_vec(part))
}

fn run<T: Element>(group: &Group, batch: Batch) -> CommResult<Parts<T>> {
    let parts = group.run(batch).and_then(|all| all.into_iter().map(Message::into_vec).collect());
    // A rank that dropped out alone, say over a size limit, would leave the others waiting.
    parts.map_err(|error| group.fail(error))
}

/// Sends a bundle of parts and receives one, each as the lengths and then the values.
fn exchange_bundle<T: Element>(
    group: &Group,
    to: Option<(usize, &Parts<T>)>,
    from: Option<usize>,
) -> CommResult<Parts<T>> {
    let mut batch = Batch::new();
    if let Some((peer, parts)) = to {
        batch = send(batch, peer, parts.iter().map(|part| part.len() as u64).collect());
        batch = send(batch, peer, parts.concat());
    }
    let batch = from.into_iter().fold(batch, |batch, peer| batch.recv(peer, 0).recv(peer, 0));
    let unbundle = |messages: Vec<Message>| {
        let Ok([lengths, values]) = <[Message; 2]>::try_from(messages) else {
            return Ok(Vec::new());
        };
        let (lengths, values) = (lengths.into_vec::<u64>()?, values.into_vec::<T>()?);
        let mut rest = &values[..];
        let part = |length| Some(rest.split_off(..usize::try_from(length).ok()?)?.to_vec());
        lengths.into_iter().map(part).collect::<Option<_>>().ok_or_else(bad_bundle)
    };
    group.run(batch).and_then(unbundle).map_err(|error| group.fail(error))
}

fn check_bundle<T>(group: &Group, parts: &Parts<T>, expected: usize) -> CommResult<()> {
    if parts.len() == expected { Ok(()) } else { Err(group.fail(bad_bundle())) }
}

fn bad_bundle() -> CommError {
    CommError::Serialization("a bundle of parts does not add up".into())
}
