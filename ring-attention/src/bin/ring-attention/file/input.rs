//! What the tensors of an input file mean.

use std::path::Path;

use clap::ValueEnum;
use ring_attention::Dimensions;

use super::{Order, store::Store};
use crate::{
    array::{Array, Float},
    failure::{Failure, Result, require},
    flags::JobFlags,
    problem::{Masks, Operand, Problem, Selection, Source},
};

pub(crate) struct Input {
    store: Store,
    order: Order,
    pub(crate) problem: Problem,
    /// Notices and warnings for the user.
    pub(crate) remarks: Vec<String>,
}

impl Input {
    /// Checks all but the rows of q, k and v, which each rank reads for itself.
    pub(crate) fn open(path: &Path, order: Order, flags: &JobFlags) -> Result<Self> {
        let store = Store::open(path)?;
        let [q, k, v] = [store.need("q")?, store.need("k")?, store.need("v")?];
        let dtype = q.float()?;
        for other in [k, v] {
            let (name, given) = (&other.name, other.float()?);
            require!(given == dtype, "{name} is {given}, but {} is {dtype}", q.name);
        }
        let masks = masks(&store)?;

        let read_as = |order: Order| {
            let [q, k, v] = [q, k, v].map(|tensor| {
                let (name, shape, axes) = (&tensor.name, &tensor.shape, order.axes());
                let wrong = || Failure::input(format!("{name} has shape {shape:?}, not {axes}"));
                order.read(shape).ok_or_else(wrong)
            });
            Problem::new(Dimensions::new(q?, k?, v?)?, dtype, flags, masks.clone())
        };
        let mut others = Order::value_variants().iter().copied().filter(|&other| other != order);
        let mut alternative = || others.find(|&other| read_as(other).is_ok());
        let problem = read_as(order).map_err(|failure| match alternative() {
            Some(other) => Failure::input(format!(
                "read as {order}, {failure}. The shapes fit {}: pass --dims {other}",
                other.axes()
            )),
            None => failure,
        })?;

        let mut remarks = Vec::new();
        let Dimensions { heads, queries, keys, .. } = problem.dims;
        if heads > queries.max(keys)
            && let Some(other) = alternative()
        {
            remarks.push(format!(
                "warning: read as {order}, there are {heads} heads and only {keys} keys. If the \
                 axes are {}, pass --dims {other}",
                other.axes()
            ));
        }
        if let Some([first @ (1..), ..]) = problem.masks.cu_seqlens.as_deref() {
            remarks.push(format!(
                "warning: cu_seqlens starts at {first}, not 0, so the tokens before that belong to \
                 no document"
            ));
        }
        if dtype == Float::F64 {
            remarks.push(
                "notice: the input is f64; it is computed in f32, and out is written as f64".into(),
            );
        }
        Ok(Self { store, order, problem, remarks })
    }
}

fn masks(store: &Store) -> Result<Masks> {
    fn list<T: TryFrom<i64>>(store: &Store, name: &str) -> Result<Option<Vec<T>>> {
        let Some(tensor) = store.get(name) else { return Ok(None) };
        let (name, shape) = (&tensor.name, &tensor.shape);
        require!(shape.len() <= 1, "{name} has shape {shape:?}, but must have one axis");
        store.integers(tensor).map(Some)
    }
    let key_ranges = store.get("key_ranges").map(|tensor| {
        let &[lists @ ..=Dimensions::MAX_HEADS, queries, 2] = &tensor.shape[..] else {
            let (name, shape) = (&tensor.name, &tensor.shape);
            return Err(Failure::input(format!(
                "{name} has shape {shape:?}, not [batch or 1, queries, 2]"
            )));
        };
        let ends: Vec<usize> = store.integers(tensor)?;
        let mut ranges = ends.as_chunks().0.iter().map(|&[start, end]| start..end);
        Ok((0..lists).map(|_| ranges.by_ref().take(queries).collect()).collect())
    });
    Ok(Masks {
        cu_seqlens: list(store, "cu_seqlens")?,
        cu_seqlens_k: list(store, "cu_seqlens_k")?,
        key_lengths: list(store, "key_lengths")?,
        query_offset: list(store, "query_offset")?,
        key_ranges: key_ranges.transpose()?,
    })
}

impl Source for Input {
    fn rows(&self, operand: Operand, selection: &Selection) -> Result<Array> {
        let tensor = self.store.need(["q", "k", "v"][operand as usize])?;
        let (shape, stored) = (self.problem.shape(operand), self.problem.dtype);
        let mut reader = self.store.reader(tensor)?;
        let mut array = self.problem.zeros(operand, selection)?;
        let mut wide = vec![0; shape[3] * stored.size()];

        for index @ [entry, head, token] in self.order.rows(array.shape) {
            let place = [
                selection.entries.start + entry,
                selection.heads.start + head,
                selection.tokens[token],
            ];
            let offset = self.order.row(shape, place) * wide.len() as u64;
            if stored == array.dtype {
                reader.read(offset, array.row_mut(index))?;
                continue;
            }
            reader.read(offset, &mut wide)?;
            if let Some(huge) =
                stored.decode(&wide).find(|&x| x.is_finite() && (x as f32).is_infinite())
            {
                let name = &tensor.name;
                return Err(Failure::input(format!(
                    "{name} holds {huge:e}, which is too large for f32"
                )));
            }
            Float::F32.encode(stored.decode(&wide), array.row_mut(index));
        }
        Ok(array)
    }
}
