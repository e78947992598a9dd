//! A job, in the words of our program and of the peers.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::{Value, json};

use crate::{
    bench::{Dtype, program},
    shell,
};

/// About so much work is timed in one turn, in at most so many calls.
const TURN: (f64, usize) = (2e10, 9);

#[derive(Clone, Copy)]
pub(super) struct Job {
    pub(super) batch: usize,
    pub(super) heads: usize,
    pub(super) kv_heads: usize,
    pub(super) queries: usize,
    pub(super) tokens: usize,
    pub(super) head_dim: usize,
    pub(super) dtype: Dtype,
    pub(super) causal: bool,
    pub(super) backward: bool,
    pub(super) threads: usize,
    /// Timed calls in a turn, if they are not to follow from the work.
    pub(super) repeat: Option<usize>,
}

impl Job {
    pub(super) fn new([heads, kv_heads]: [usize; 2], tokens: usize, head_dim: usize) -> Self {
        let (causal, backward) = (false, false);
        Self {
            batch: 1,
            heads,
            kv_heads,
            queries: tokens,
            tokens,
            head_dim,
            dtype: Dtype::F32,
            causal,
            backward,
            threads: 1,
            repeat: None,
        }
    }

    /// With no mask, causal, and causal with the backward pass.
    pub(super) fn variants(self) -> [Self; 3] {
        [self, self.causal(), self.causal().backward()]
    }

    pub(super) fn dtype(self, dtype: Dtype) -> Self {
        Self { dtype, ..self }
    }

    pub(super) fn causal(self) -> Self {
        Self { causal: true, ..self }
    }

    pub(super) fn backward(self) -> Self {
        Self { backward: true, ..self }
    }

    pub(super) fn passes(self) -> &'static str {
        match (self.causal, self.backward) {
            (false, false) => "no mask",
            (false, true) => "no mask, with backward",
            (true, false) => "causal",
            (true, true) => "causal, with backward",
        }
    }

    /// As `ring-attention bench` counts them.
    pub(super) fn flops(self) -> f64 {
        let keys = if self.causal { (self.tokens + 1) as f64 / 2.0 } else { self.tokens as f64 };
        let per_key = self.batch * self.heads * self.queries * self.head_dim;
        keys * per_key as f64 * if self.backward { 14.0 } else { 4.0 }
    }

    /// Timed calls in a turn, after a warm-up. The turn's time is their median.
    pub(super) fn repeat(self) -> usize {
        self.repeat.unwrap_or(((TURN.0 / self.flops()) as usize).clamp(1, TURN.1))
    }

    /// The arguments of our program, with `more` of them.
    pub(super) fn words(self, more: &str) -> String {
        let Self { batch, heads, kv_heads, queries, tokens, head_dim, dtype, threads, .. } = self;
        let flag = |on, name| if on { name } else { "" };
        let (causal, backward) = (flag(self.causal, "--causal"), flag(self.backward, "--backward"));
        let queries =
            if queries == tokens { String::new() } else { format!("--queries {queries}") };
        format!(
            "bench --json --batch {batch} --heads {heads} --kv-heads {kv_heads} {queries} \
             --tokens {tokens} --head-dim {head_dim} --dtype {dtype} --threads {threads} \
             --repeat {} {causal} {backward} {more}",
            self.repeat()
        )
    }

    pub(super) fn run(self, more: &str) -> Result<Report> {
        // The variable holds Burn's own operations to one thread.
        Report::of(shell::command(program(), &self.words(more)).env("RAYON_NUM_THREADS", "1"))
    }

    pub(super) fn seconds(self, more: &str) -> Result<f64> {
        self.run(more)?.number("seconds")
    }

    pub(super) fn request(self, engine: &str) -> Value {
        json!({
            "engine": engine, "batch": self.batch, "heads": self.heads, "kv_heads": self.kv_heads,
            "queries": self.queries, "tokens": self.tokens, "head_dim": self.head_dim,
            "causal": self.causal, "backward": self.backward, "threads": self.threads,
            "repeat": self.repeat(), "dtype": self.dtype.to_string(),
        })
    }
}

/// What one side says of one turn.
pub(super) struct Report(pub(super) Value);

impl Report {
    pub(super) fn of(command: &mut Command) -> Result<Self> {
        Ok(Self(serde_json::from_str(&shell::output(command)?)?))
    }

    pub(super) fn number(&self, field: &str) -> Result<f64> {
        self.0[field].as_f64().with_context(|| format!("no {field} in {}", self.0))
    }

    pub(super) fn text(&self, field: &str) -> Result<String> {
        Ok(self.0[field].as_str().with_context(|| format!("no {field} in {}", self.0))?.into())
    }
}
