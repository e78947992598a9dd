//! What the tensors of an input file mean.

use std::path::Path;

use clap::ValueEnum;
use ring_attention_engine::{Dimensions, Rank};

use super::{
    masks,
    output::Entry,
    shapes::{spec, stored_shape},
    store::{Reader, Store},
};
use crate::{
    array::{Array, Scalar},
    failure::{Failure, Result, require},
    flags::JobFlags,
    order::Order,
    problem::{Operand, Problem, Selection, Source, Spec},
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
        let masks = masks::read(&store)?;

        require!(
            store.get("grad_out").is_some() || store.get("grad_lse").is_none(),
            "grad_lse is given without grad_out: add a grad_out of zeros"
        );

        let read_as = |order: Order| -> Result<Problem> {
            let [q, k, v] = [q, k, v].map(|tensor| {
                let (name, shape, axes) = (&tensor.name, &tensor.shape, order.axes());
                let wrong = || Failure::input(format!("{name} has shape {shape:?}, not {axes}"));
                order.read(shape).ok_or_else(wrong)
            });
            let mut problem =
                Problem::new(Dimensions::new(q?, k?, v?)?, dtype, flags, masks.clone())?;
            for operand in Operand::ALL.into_iter().skip(3) {
                if let Some(tensor) = store.get(operand.name()) {
                    problem.operands.insert(operand, spec(&problem, order, operand, tensor)?);
                }
            }
            Ok(problem)
        };
        // Other ways to read the axes, for when this one fails or looks wrong.
        let advice = || {
            let others = Order::value_variants().iter().filter(|&&other| other != order);
            let fitting = others.filter_map(|&other| {
                let Dimensions { heads, queries, .. } = read_as(other).ok()?.dims;
                Some(format!(
                    "If the axes are {}, so that q has {queries} tokens of {heads} heads, pass \
                     --dims {other}",
                    other.axes()
                ))
            });
            fitting.chain(without_batch(&q.shape)).collect::<Vec<_>>().join(". ")
        };
        let problem = read_as(order).map_err(|failure| match advice() {
            advice if advice.is_empty() => failure,
            advice => Failure::input(format!("read as {order}, {failure}. {advice}")),
        })?;

        let mut remarks = Vec::new();
        let Dimensions { heads, queries, keys, .. } = problem.dims;
        if heads > queries.max(keys) {
            let odd =
                format!("warning: read as {order}, there are {heads} heads and only {keys} keys.");
            remarks.push(format!("{odd} {}", advice()).trim_end().into());
        }
        if let Some([first @ (1..), ..]) = problem.masks.cu_seqlens.as_deref() {
            remarks.push(format!(
                "warning: cu_seqlens starts at {first}, not 0, so the tokens before that belong to \
                 no document"
            ));
        }
        if dtype == Scalar::F64 {
            remarks.push(
                "notice: the input is f64; it is computed in f32, and the results but lse are written as f64".into(),
            );
        }
        Ok(Self { store, order, problem, remarks })
    }

    /// Collective. Fails unless all ranks have the same input.
    pub(crate) fn compare_copies(&self, engine: &Rank) -> Result<()> {
        self.store.file.compare_copies(engine)
    }

    /// A result, to be written in the shape and order that `like` has, or would have.
    pub(crate) fn entry(&self, name: String, like: Operand, array: Array) -> Entry {
        let shape = match self.store.get(like.name()) {
            Some(tensor) => tensor.shape.clone(),
            None => stored_shape(self.order, like, array.shape),
        };
        Entry { name, shape, order: like.order(self.order), array }
    }
}

/// The usual cause of three axes besides `--dims thd`, for a tensor of this shape.
fn without_batch(shape: &[usize]) -> Option<String> {
    let &[first, tokens, size] = shape else { return None };
    Some(format!(
        "If q has {tokens} tokens, add the axis that it lacks: [1, {first}, {tokens}, {size}] for \
         {first} heads, or [{first}, 1, {tokens}, {size}] for a batch of {first}"
    ))
}

impl Source for Input {
    fn rows(&self, operand: Operand, selection: &Selection) -> Result<Array> {
        let tensor = self.store.need(operand.name())?;
        self.store.read(tensor, |reader| self.read_rows(reader, operand, selection))
    }
}

impl Input {
    fn read_rows(
        &self,
        mut reader: Reader,
        operand: Operand,
        selection: &Selection,
    ) -> Result<Array> {
        let order = operand.order(self.order);
        let Spec { shape, dtype: stored } = self.problem.operands[&operand];
        let mut array = self.problem.zeros(operand, selection)?;
        let (computed, mut row) = (array.dtype, vec![0; shape[3] * stored.size()]);

        for index @ [entry, head, token] in order.rows(array.shape) {
            let place = [
                selection.entries.start + entry,
                selection.heads.start + head,
                selection.tokens[token],
            ];
            let offset = order.row(shape, place) * row.len() as u64;
            if stored == computed {
                reader.read(offset, array.row_mut(index))?;
                continue;
            }
            reader.read(offset, &mut row)?;
            // The lowest f64 is how an additive mask is written, and becomes the lowest f32.
            let floor = if operand == Operand::Bias { f32::MIN.into() } else { f64::MIN };
            let values =
                || stored.decode(&row).map(|x| if x.is_finite() { x.max(floor) } else { x });
            let (fits, expected): (fn(&f64) -> bool, _) = match computed {
                Scalar::Bool => (|&x| x == 0.0 || x == 1.0, "is neither 0 nor 1"),
                _ => (|&x| (x as f32).is_finite() == x.is_finite(), "is too large for f32"),
            };
            if let Some(odd) = values().find(|x| !fits(x)) {
                return Err(Failure::input(format!(
                    "{} holds {odd:?}, which {expected}",
                    reader.tensor.name
                )));
            }
            computed.encode(values(), array.row_mut(index));
        }
        Ok(array)
    }
}
