//! The integer tensors of an input file.

use ring_attention_engine::{Dimensions, Pattern};

use super::store::Store;
use crate::{
    failure::{Failure, Result, require},
    memory,
    problem::Masks,
};

pub(super) fn read(store: &Store) -> Result<Masks> {
    let mut masks = Masks {
        cu_seqlens: list(store, "cu_seqlens")?,
        cu_seqlens_k: list(store, "cu_seqlens_k")?,
        key_lengths: list(store, "key_lengths")?,
        query_offset: list(store, "query_offset")?,
        token_ranks: list(store, "token_ranks")?,
        position_ids: position_ids(store)?,
        ..Masks::default()
    };
    let Some(tensor) = store.get("key_ranges") else { return Ok(masks) };
    let (name, shape) = (&tensor.name, &tensor.shape);
    let (entries, queries, each) = match shape[..] {
        [entries, queries, 2] => (entries, queries, None),
        [entries, queries, each, 2] if each > 0 => (entries, queries, Some(each)),
        _ => {
            return Err(Failure::input(format!(
                "{name} has shape {shape:?}, not [batch or 1, queries, 2] or [batch or 1, queries, ranges, 2]"
            )));
        }
    };
    admit_entries(name, entries)?;
    let ends: Vec<usize> = store.integers(tensor)?;
    let range = |&[start, end]: &[usize; 2]| start..end;
    let mut ranges = ends.as_chunks().0.chunks(each.unwrap_or(1));
    if each.is_none() {
        let of_entry = |_| ranges.by_ref().take(queries).flatten().map(range).collect();
        masks.key_ranges = Some((0..entries).map(of_entry).collect());
        return Ok(masks);
    }
    let of_entry = |entry| {
        let pattern =
            Pattern::ranges(ranges.by_ref().take(queries).map(|own| own.iter().map(range)));
        pattern.map_err(|error| {
            Failure::input(format!("in {name}[{entry}], {}", Failure::from(error)))
        })
    };
    masks.patterns = Some((0..entries).map(of_entry).collect::<Result<_>>()?);
    Ok(masks)
}

fn list<T: TryFrom<i64>>(store: &Store, name: &str) -> Result<Option<Vec<T>>> {
    let Some(tensor) = store.get(name) else { return Ok(None) };
    let (name, shape) = (&tensor.name, &tensor.shape);
    require!(shape.len() <= 1, "{name} has shape {shape:?}, but must have one axis");
    store.integers(tensor).map(Some)
}

fn position_ids(store: &Store) -> Result<Option<Vec<Vec<i64>>>> {
    let Some(tensor) = store.get("position_ids") else { return Ok(None) };
    let (name, shape) = (&tensor.name, &tensor.shape);
    let (entries, tokens) = match shape[..] {
        [tokens] => (1, tokens),
        [entries, tokens] => (entries, tokens),
        _ => {
            return Err(Failure::input(format!(
                "{name} has shape {shape:?}, not [batch or 1, tokens]"
            )));
        }
    };
    admit_entries(name, entries)?;
    let ids: Vec<i64> = store.integers(tensor)?;
    Ok(Some((0..entries).map(|entry| ids[entry * tokens..][..tokens].to_vec()).collect()))
}

/// An entry's list takes memory even if it is empty, and there are a few copies of each.
fn admit_entries(name: &str, entries: usize) -> Result<()> {
    let limit = Dimensions::MAX_HEADS;
    require!(entries <= limit, "{name} has {entries} batch entries, past the limit of {limit}");
    memory::admit_reading(name, (8 * entries * size_of::<Vec<()>>()) as f64)
}
