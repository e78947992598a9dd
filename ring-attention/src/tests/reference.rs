//! Attention written the plain way, in f64, one query and one key at a time.

use super::{
    array::Array,
    case::{Case, Results, SEED},
};
use crate::{Sequence, kernel::Dropout};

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

/// Whether dropout keeps a weight, by the formula that [`Dropout`] states.
fn kept(rate: f32, [entry, head, query]: [usize; 3], key: usize) -> bool {
    let dropout = Dropout {
        seed: SEED,
        threshold: 0,
        boost: 0.0,
        first_head: 0,
        queries: vec![query as u32],
    };
    let [a, b] = dropout.query([entry, head, 0]);
    let x = a.wrapping_add(Dropout::key(key as u32));
    let x = (x ^ x >> 16).wrapping_mul(Dropout::FACTORS[0]) ^ b;
    f64::from((x ^ x >> 15).wrapping_mul(Dropout::FACTORS[1]))
        >= (f64::from(rate) * 2f64.powi(32)).floor()
}

/// The results, and for the output and the gradients, the same sums over the magnitudes of their terms.
///
/// The backward pass starts from the `saved` output, as rounded, which is all that it is given.
pub(super) fn solve(case: &Case, saved: &Array) -> [Results; 2] {
    let ([batch, heads, queries, head_dim], [_, kv_heads, keys, value_dim]) =
        (case.q.shape, case.v.shape);
    let options = &case.options;
    let scale = options.scale.map_or(1.0 / (head_dim as f64).sqrt(), f64::from);
    let inputs = [
        Some(&case.q),
        Some(&case.k),
        Some(&case.v),
        options.sinks.as_ref(),
        options.bias.as_ref(),
    ];
    let mut gradients =
        [(); 2].map(|()| inputs.map(|input| input.map(|input| Array::zeros(input.shape))));
    let mut add = |input: usize, index: [usize; 4], term: f64, size: f64| {
        for (gradients, term) in gradients.iter_mut().zip([term, size]) {
            if let Some(gradient) = &mut gradients[input] {
                let offset = gradient.offset(index);
                gradient.values[offset] += term;
            }
        }
    };
    let mut out = Array::zeros([batch, heads, queries, value_dim]);
    let mut out_sizes = out.clone();
    let mut lse = Array::zeros([batch, heads, queries, 1]);

    for at @ [entry, head, query] in case.q.indices() {
        let kv_head = head / (heads / kv_heads);
        let element = |array: &Option<Array>, key| {
            array.as_ref().map(|a| a.values[a.offset([entry, head, query, key])])
        };
        let seen = |&key: &usize| {
            sees(&case.sequence, entry, query, key) && element(&options.visible, key) != Some(0.0)
        };
        // Each key with its score, and the score's derivative by q·k.
        let scores = (0..keys).filter(seen).map(|key| {
            let (mut score, mut rate) =
                (dot(case.q.row(at), case.k.row([entry, kv_head, key])) * scale, scale);
            if let Some(cap) = options.softcap.map(f64::from) {
                (score, rate) = (cap * (score / cap).tanh(), scale / (score / cap).cosh().powi(2));
            }
            let distance = (place(&case.sequence, entry, query).0 - key as i128).abs() as f64;
            let penalty =
                options.slopes.as_ref().map_or(0.0, |slopes| f64::from(slopes[head]) * distance);
            (key, score + element(&options.bias, key).unwrap_or(0.0) - penalty, rate)
        });
        let scores: Vec<_> = scores.filter(|&(_, score, _)| score != f64::NEG_INFINITY).collect();
        let sink = element(&options.sinks, head).unwrap_or(f64::NEG_INFINITY);
        let logits = || scores.iter().map(|&(_, score, _)| score).chain([sink]);
        let max = logits().fold(f64::MIN, f64::max);
        let total: f64 = logits().map(|logit| (logit - max).exp()).sum();
        lse.row_mut(at)[0] = max + total.ln();
        let weight = |logit: f64| if total > 0.0 { (logit - max).exp() / total } else { 0.0 };
        let boost =
            |key| f64::from(kept(options.dropout, at, key)) / (1.0 - f64::from(options.dropout));
        for &(key, score, _) in &scores {
            let sums = out.row_mut(at).iter_mut().zip(out_sizes.row_mut(at));
            for ((out, size), value) in sums.zip(case.v.row([entry, kv_head, key])) {
                let term = weight(score) * boost(key) * value;
                (*out, *size) = (*out + term, *size + term.abs());
            }
        }

        let Some(training) = &case.training else { continue };
        let grad_out =
            training.grad_out.as_ref().map_or(vec![0.0; value_dim], |grad| grad.row(at).to_vec());
        let delta = dot(&grad_out, saved.row(at)) - element(&training.grad_lse, 0).unwrap_or(0.0);
        add(3, [0, 0, 0, head], -weight(sink) * delta, weight(sink) * delta.abs());
        // A bias that all of a row's keys share moves the log-sum-exp, and the sink's weight.
        let flat = options.bias.as_ref().is_some_and(|bias| bias.shape[3] == 1);
        if flat && total > 0.0 {
            let (of_lse, of_sink) =
                (element(&training.grad_lse, 0).unwrap_or(0.0), weight(sink) * delta);
            add(4, [entry, head, query, 0], of_lse + of_sink, of_lse.abs() + of_sink.abs());
        }
        for &(key, score, rate) in &scores {
            let (weight, boost) = (weight(score), boost(key));
            let product = boost * dot(&grad_out, case.v.row([entry, kv_head, key]));
            let (slope, size) =
                (weight * (product - delta), weight * (product.abs() + delta.abs()));
            for (column, (q, k)) in
                case.q.row(at).iter().zip(case.k.row([entry, kv_head, key])).enumerate()
            {
                add(0, [entry, head, query, column], slope * rate * k, (size * rate * k).abs());
                add(1, [entry, kv_head, key, column], slope * rate * q, (size * rate * q).abs());
            }
            for (column, grad) in grad_out.iter().enumerate() {
                add(
                    2,
                    [entry, kv_head, key, column],
                    weight * boost * grad,
                    weight * boost * grad.abs(),
                );
            }
            if !flat {
                add(4, [entry, head, query, key], slope, size);
            }
        }
    }
    let [exact, sizes] = gradients;
    [(out, exact), (out_sizes, sizes)].map(|(out, mut gradients)| {
        let wanted = case.training.as_ref().map_or([false; 5], |training| training.wanted);
        gradients
            .iter_mut()
            .zip(wanted)
            .filter(|(_, wanted)| !wanted)
            .for_each(|(gradient, _)| *gradient = None);
        Results { out, lse: lse.clone(), gradients }
    })
}
