//! Reading a sequence's keys and values out, and putting them in.
//!
//! A layer's plain arrays have the tokens that the sequence's next query would see, in order.

use std::ops::Range;

use comm_core::{Collectives, CommError, Group as Ranks};

use super::{
    group::{Group, Pages},
    history::History,
    layer::{Rows, copy, quantized},
    pool::RowCopy,
    store::Store,
    tokens::SequenceId,
};
use crate::{
    device::{Device, Geometry, Strided, View},
    error::{Error, Result, require, zeroed},
    spec::{Dimensions, Kv, Precision, Quantization, Sequence},
};

/// One layer's keys and values of a sequence, from [`Cache::read`](crate::Cache::read).
#[derive(Debug)]
#[non_exhaustive]
pub struct KeysAndValues {
    /// `[1, K/V heads, tokens, head size]`, as contiguous bytes on the host.
    pub k: Strided<Vec<u8>>,
    /// `[1, K/V heads, tokens, value size]`.
    pub v: Strided<Vec<u8>>,
}

/// One layer of one sequence.
struct Held {
    group: Group,
    pages: Pages,
    length: usize,
    /// The positions that the next query would see.
    seen: [Range<usize>; 2],
}

impl Held {
    fn tokens(&self) -> usize {
        self.seen.iter().map(Range::len).sum()
    }
}

impl Store {
    fn held(&self, id: SequenceId, layer: usize) -> Result<Held> {
        self.check_layer(layer)?;
        let (history, number) = (self.ledger.history(id)?, self.ledger.group_of[layer]);
        let (group, length) = (self.ledger.groups[number], history.length);
        Ok(Held {
            group,
            pages: history.pages[number].clone(),
            length,
            seen: group.seen(length, length),
        })
    }

    /// Makes a sequence of this `length`, whose layers are then all to be written.
    pub(crate) fn load(&mut self, length: usize) -> Result<SequenceId> {
        self.check_finished()?;
        let (id, limit, groups) =
            (self.ledger.next_id(), Sequence::MAX_TOKENS, &self.ledger.groups);
        require!(length <= limit, "{length} tokens are past the limit of {limit}");
        let (mut change, mut history) =
            (self.ledger.begin([].into_iter())?, History::new(groups.len()));
        history.forget(length, groups, &mut change.pools);
        history.record(id);
        history.cut(length, groups, &mut change.pools);
        change.histories.push((id, history));
        self.ledger.check(&change)?;
        self.add();
        self.commit(change);
        self.await_layers(vec![(id, 0)], true);
        Ok(id)
    }

    /// Checks a write of `given` keys and values, and returns it as text for the ranks to compare.
    pub(crate) fn check_write<D: Device>(
        &mut self,
        id: SequenceId,
        layer: usize,
        device: &D,
        given: Kv<Geometry>,
    ) -> Result<String> {
        let (held, [batch, _, tokens, _]) = (self.held(id, layer)?, given.k.shape);
        self.check_loading(id, layer)?;
        let dtype = Precision::of("k", given.k.dtype)?.element();
        require!(given.v.dtype == dtype, "v is {}, but k is {dtype}", given.v.dtype);
        require!(batch == 1, "k has a batch of {batch}, but a sequence has one of 1");
        Dimensions::new(given.k.shape, given.k.shape, given.v.shape)?;
        require!(
            tokens == held.length || tokens == held.tokens(),
            "k has {tokens} tokens, but {id} has {}, of which layer {layer} keeps {}",
            held.length,
            held.tokens()
        );
        self.admit(layer, device, given)?;
        Ok(format!("a write of {dtype} {:?} to layer {layer} of {id}", given.map(|it| it.shape)))
    }

    fn check_loading(&self, id: SequenceId, layer: usize) -> Result<()> {
        let unfinished = &self.unfinished;
        require!(
            unfinished.is_load
                && unfinished.starts[0].0 == id
                && unfinished.layers.contains(&layer),
            "layer {layer} of {id} cannot be written: each layer is written once, after a load"
        );
        Ok(())
    }

    /// Stores this rank's rows of keys and values that have been [checked](Self::check_write).
    pub(crate) fn write<D: Device>(
        &mut self,
        id: SequenceId,
        layer: usize,
        device: &D,
        given: Kv<View<D::Memory>>,
    ) -> Result<()> {
        self.check_loading(id, layer)?;
        let (held, format) = (self.held(id, layer)?, self.config().quantization);
        let (Held { group, pages, length, seen }, tokens) = (&held, given.k.shape()[2]);
        let arrays = self.open(layer, device, given.map(|view| view.geometry))?;
        for (array, whole) in arrays.as_mut().zip(given) {
            // The recent positions end where the arrays do.
            for (positions, missing) in seen.iter().zip([0, length - tokens]) {
                let [start, end] = [positions.start, positions.end].map(|at| group.rows_before(at));
                if start == end {
                    continue;
                }
                let own = every(
                    whole,
                    start * group.ranks + group.rank - missing,
                    group.ranks,
                    end - start,
                );
                let quantized = quantized(device, own, format)?;
                let copies = group.rows(pages, positions.clone()).scan(0, |from, run| {
                    let from = std::mem::replace(from, *from + run.len());
                    Some((0, RowCopy { from, to: run.start, rows: run.len() }))
                });
                copy(device, array, quantized.as_ref().map_or(own, Strided::view), copies)?;
            }
        }
        Ok(())
    }

    /// Checks a read, and returns it as text for the ranks to compare.
    pub(crate) fn check_read(&self, id: SequenceId, layer: usize) -> Result<String> {
        self.check_finished()?;
        let (held, lineage) = (self.held(id, layer)?, self.ledger.history(id)?.lineage);
        require!(self.layers[layer].is_some(), "layer {layer} has had no call, so it has no keys");
        Ok(format!("a read of {} tokens from layer {layer} of {id} #{lineage:016x}", held.tokens()))
    }

    pub(crate) fn read(
        &mut self,
        id: SequenceId,
        layer: usize,
        ranks: &Ranks,
    ) -> Result<KeysAndValues> {
        let (held, format) = (self.held(id, layer)?, self.config().quantization);
        let runs = held.seen.iter().flat_map(|seen| held.group.rows(&held.pages, seen.clone()));
        let missing = || Error::InvalidInput(format!("layer {layer} has no keys"));
        let layer = self.layers[layer].as_mut().ok_or_else(missing)?;
        let own = layer.download(&runs.collect::<Vec<_>>())?;
        let Kv { k, v } = own
            .zip(layer.rows())
            .try_map(|(own, rows)| interleave(&ranks.all_gather(own)?, &held, rows, format))?;
        Ok(KeysAndValues { k, v })
    }
}

/// So many `tokens` of a view: the `first`, and then one in each `step`.
fn every<M: ?Sized>(
    mut view: View<'_, M>,
    first: usize,
    step: usize,
    tokens: usize,
) -> View<'_, M> {
    let [entry, head, token] = view.strides();
    view.geometry.offset += first * token;
    view.geometry.shape[2] = tokens;
    view.with_strides([entry, head, token * step])
}

/// Puts the rows that each rank has downloaded in the order of their positions.
fn interleave(
    parts: &[Vec<u8>],
    held: &Held,
    Rows { heads, plain, stored }: Rows,
    format: Option<Quantization>,
) -> Result<Strided<Vec<u8>>> {
    let (shape, row) = ([1, heads, held.tokens(), plain.columns], plain.bytes(1));
    let (mut whole, mut wide) =
        (zeroed::<u8>(&[heads, held.tokens(), row])?, vec![0.0; plain.columns]);
    let mut parts: Vec<_> = parts.iter().map(|part| part.chunks_exact(stored.bytes(1))).collect();
    let short = || CommError::Serialization("a rank sent too few rows of the cache".into());
    let positions = held.seen.iter().cloned().flatten().cycle();
    for (out, position) in whole.chunks_exact_mut(row).zip(positions) {
        let source = parts[position % held.group.ranks].next().ok_or_else(short)?;
        match format {
            Some(format) => {
                format.decode(source, &mut wide);
                out.copy_from_slice(bytemuck::cast_slice(&wide));
            }
            None => out.copy_from_slice(source),
        }
    }
    Ok(Strided::new(whole, plain.dtype, shape))
}
