//! The options of `Ring.prepare`, as the engine's.

use std::{fmt::Display, ops::Range};

use pyo3::prelude::*;
use ring_attention_engine::{
    self as engine, Dimensions, ElementType, Error, Layout, Pattern, Result, Strategy,
    support::require,
};

use crate::{errors::raise, tensor::Tensor};

/// A Python object with these attributes. Each tensor is contiguous and int64.
#[derive(FromPyObject)]
struct Options<'py> {
    tokens: usize,
    queries: usize,
    causal: bool,
    window_left: Option<usize>,
    window_right: Option<usize>,
    first_tokens: usize,
    layout: String,
    strategy: String,
    cu_seqlens: Option<Bound<'py, PyAny>>,
    cu_seqlens_k: Option<Bound<'py, PyAny>>,
    position_ids: Option<Bound<'py, PyAny>>,
    key_lengths: Option<Bound<'py, PyAny>>,
    left_padding: Option<Bound<'py, PyAny>>,
    query_offset: Option<Bound<'py, PyAny>>,
    key_ranges: Option<Bound<'py, PyAny>>,
    token_ranks: Option<Bound<'py, PyAny>>,
}

#[pyclass(frozen, module = "ring_attention._native")]
pub(crate) struct Sequence(pub(crate) engine::Sequence);

#[pymethods]
impl Sequence {
    #[new]
    fn new(options: Options) -> PyResult<Self> {
        options.sequence().map(Self).map_err(raise)
    }
}

impl Options<'_> {
    fn sequence(&self) -> Result<engine::Sequence> {
        use engine::Sequence as S;
        let layouts =
            [Layout::Auto, Layout::Contiguous, Layout::Zigzag, Layout::Striped, Layout::Balanced];
        let strategies = {
            use Strategy::*;
            [Auto, Ring, AllGather, Ulysses, Hybrid, PassQ]
        };
        let mut sequence = S::new(self.tokens)
            .queries(self.queries)
            .first_tokens(self.first_tokens)
            .layout(named("layout", &self.layout, &layouts)?)
            .strategy(named("strategy", &self.strategy, &strategies)?);
        sequence = if self.causal { sequence.causal() } else { sequence };
        sequence = self.window_left.into_iter().fold(sequence, S::window_left);
        sequence = self.window_right.into_iter().fold(sequence, S::window_right);

        type Setter = fn(S, Vec<usize>) -> S;
        let lists: [(_, _, Setter); 5] = [
            ("cu_seqlens", &self.cu_seqlens, S::documents),
            ("cu_seqlens_k", &self.cu_seqlens_k, S::key_documents),
            ("key_lengths", &self.key_lengths, S::key_lengths),
            ("left_padding", &self.left_padding, S::left_padding),
            ("token_ranks", &self.token_ranks, S::token_ranks),
        ];
        for (name, tensor, set) in lists {
            if let Some(tensor) = Tensor::optional(name, tensor)? {
                sequence = set(sequence, counts(name, list(name, &tensor)?)?);
            }
        }
        if let Some(tensor) = Tensor::optional("query_offset", &self.query_offset)? {
            sequence = sequence.query_offset(list("query_offset", &tensor)?);
        }
        if let Some(tensor) = Tensor::optional("position_ids", &self.position_ids)? {
            require!(
                self.cu_seqlens.is_none(),
                "cu_seqlens and position_ids both give documents: pass one"
            );
            sequence = self.with_position_ids(sequence, &tensor)?;
        }
        match Tensor::optional("key_ranges", &self.key_ranges)? {
            Some(tensor) => self.with_key_ranges(sequence, &tensor),
            None => Ok(sequence),
        }
    }

    fn with_position_ids(
        &self,
        sequence: engine::Sequence,
        ids: &Tensor,
    ) -> Result<engine::Sequence> {
        let (shape, tokens) = (&ids.shape, self.tokens);
        let entries = match shape[..] {
            [given] if given == tokens => 1,
            [entries @ 1..=Dimensions::MAX_HEADS, given] if given == tokens => entries,
            _ => {
                return Err(wrong_shape(
                    "position_ids",
                    shape,
                    format!("[{tokens}] or [batch or 1, {tokens}]"),
                ));
            }
        };
        let ids = ids.values_of::<i64>(ElementType::I64)?;
        Ok(sequence.position_ids((0..entries).map(|entry| &ids[entry * tokens..][..tokens])))
    }

    fn with_key_ranges(
        &self,
        sequence: engine::Sequence,
        ranges: &Tensor,
    ) -> Result<engine::Sequence> {
        let (shape, queries) = (&ranges.shape, self.queries);
        let (entries, each) = match shape[..] {
            [entries @ 1..=Dimensions::MAX_HEADS, given, 2] if given == queries => (entries, 1),
            [entries @ 1..=Dimensions::MAX_HEADS, given, each @ (1..), 2] if given == queries => {
                (entries, each)
            }
            _ => {
                let expected =
                    format!("[batch or 1, {queries}, 2] or [batch or 1, {queries}, ranges, 2]");
                return Err(wrong_shape("key_ranges", shape, expected));
            }
        };
        let ends = counts("key_ranges", ranges.values_of(ElementType::I64)?)?;
        let of_entry = |entry| &ends.as_chunks().0[entry * queries * each..][..queries * each];
        let range = |&[start, end]: &[usize; 2]| -> Range<usize> { start..end };
        if each == 1 {
            let lists = (0..entries).map(|entry| of_entry(entry).iter().map(range).collect());
            return Ok(sequence.key_ranges(lists.collect()));
        }
        let pattern = |entry| {
            Pattern::ranges(of_entry(entry).chunks(each).map(|own| own.iter().map(range)))
                .map_err(|error| Error::InvalidInput(format!("in key_ranges[{entry}], {error}")))
        };
        Ok(sequence.patterns((0..entries).map(pattern).collect::<Result<_>>()?))
    }
}

pub(crate) fn named<T: Copy + Display>(option: &str, name: &str, all: &[T]) -> Result<T> {
    all.iter().copied().find(|value| value.to_string() == name).ok_or_else(|| {
        let names = Vec::from_iter(all.iter().map(T::to_string));
        Error::InvalidInput(format!("{option} is {name:?}, not one of {names:?}"))
    })
}

fn wrong_shape(name: &str, shape: &[usize], expected: impl Display) -> Error {
    Error::InvalidInput(format!("{name} has shape {shape:?}, not {expected}"))
}

fn list<'a>(name: &str, tensor: &'a Tensor) -> Result<&'a [i64]> {
    require!(
        tensor.shape.len() <= 1,
        "{name} has shape {:?}, but must have one axis",
        tensor.shape
    );
    tensor.values_of(ElementType::I64)
}

fn counts(name: &str, values: &[i64]) -> Result<Vec<usize>> {
    let negative = |value| Error::InvalidInput(format!("{name} holds {value}, which is negative"));
    values.iter().map(|&value| usize::try_from(value).map_err(|_| negative(value))).collect()
}
