//! Attention written the plain way, in f64, one query and one key at a time.

use super::case::{Array, Case};
use crate::Sequence;

/// The key position of a query, and the keys of its document.
fn place(sequence: &Sequence, entry: usize, query: usize) -> (i128, std::ops::Range<usize>) {
    let Some(q_ends) = &sequence.cu_seqlens else {
        let offset = match &sequence.query_offset {
            Some(offsets) => offsets[entry].into(),
            None => sequence.keys as i128 - sequence.queries as i128,
        };
        return (query as i128 + offset, 0..sequence.keys);
    };
    let k_ends = sequence.cu_seqlens_k.as_ref().unwrap_or(q_ends);
    for (q, k) in q_ends.windows(2).zip(k_ends.windows(2)) {
        if q[0] <= query && query < q[1] {
            return ((query + k[1]) as i128 - q[1] as i128, k[0]..k[1]);
        }
    }
    (0, 0..0)
}

pub(super) fn sees(sequence: &Sequence, entry: usize, query: usize, key: usize) -> bool {
    let (position, document) = place(sequence, entry, query);
    let distance = position - key as i128;
    document.contains(&key)
        && (!sequence.causal || distance >= 0)
        && sequence.window_left.is_none_or(|left| distance <= left as i128)
        && sequence.window_right.is_none_or(|right| -distance <= right as i128)
        && sequence.key_lengths.as_ref().is_none_or(|lengths| key < lengths[entry])
        && sequence.key_ranges.as_ref().is_none_or(|r| r[entry % r.len()][query].contains(&key))
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

/// The output and the log-sum-exp.
pub(super) fn forward(case: &Case) -> [Array; 2] {
    let ([batch, heads, queries, head_dim], [_, kv_heads, keys, value_dim]) =
        (case.q.shape, case.v.shape);
    let scale = case.scale.map_or(1.0 / (head_dim as f64).sqrt(), f64::from);
    let mut out = Array::zeros([batch, heads, queries, value_dim]);
    let mut lse = Array::zeros([batch, heads, queries, 1]);
    for at @ [entry, head, query] in case.q.indices() {
        let key_at = |key| [entry, head / (heads / kv_heads), key];
        let scores: Vec<_> = (0..keys)
            .filter(|&key| sees(&case.sequence, entry, query, key))
            .map(|key| (key, dot(case.q.row(at), case.k.row(key_at(key))) * scale))
            .collect();
        let max = scores.iter().map(|&(_, score)| score).fold(f64::MIN, f64::max);
        let total: f64 = scores.iter().map(|(_, score)| (score - max).exp()).sum();
        lse.row_mut(at)[0] = max + total.ln();
        for (key, score) in scores {
            for (out, value) in out.row_mut(at).iter_mut().zip(case.v.row(key_at(key))) {
                *out += (score - max).exp() / total * value;
            }
        }
    }
    [out, lse]
}
