//! Attention written the plain way, in f64, one query and one key at a time.

use super::{
    array::{Array, TOLERANCE},
    case::{Case, Results, SEED},
};
use crate::{
    Sequence,
    spec::reference::{QueryDropout, Reach},
};

pub(super) fn sees(sequence: &Sequence, entry: usize, query: usize, key: usize) -> bool {
    Reach::of(sequence, entry, query).sees(key)
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn magnitude(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| (a * b).abs()).sum()
}

pub(super) struct Solution {
    pub(super) exact: Results,
    /// What the error of f32 arithmetic in each result is in proportion to.
    pub(super) sizes: Results,
    /// The same for the error from weights that are rounded, where a kernel rounds them.
    pub(super) rounded: Results,
}

/// A key that a query sees.
struct Pair {
    key: usize,
    score: f64,
    /// The score's derivative by q·k.
    rate: f64,
    /// How far the score may be off.
    error: f64,
}

fn pairs(case: &Case, at @ [entry, head, query]: [usize; 3], kv_head: usize) -> Vec<Pair> {
    let (options, q) = (&case.options, case.q.row(at));
    let scale = options.scale.map_or(1.0 / (q.len() as f64).sqrt(), f64::from);
    let element = |array: &Option<Array>, key| {
        array.as_ref().map(|a| a.values[a.offset([entry, head, query, key])])
    };
    let reach = Reach::of(&case.sequence, entry, query);
    let seen = |&key: &usize| {
        reach.sees(key)
            && element(&options.visible, key) != Some(0.0)
            && element(&options.bias, key) != Some(f64::NEG_INFINITY)
    };
    let pair = |key| {
        let k = case.k.row([entry, kv_head, key]);
        let (mut score, mut rate) = (dot(q, k) * scale, scale);
        if let Some(cap) = options.softcap.map(f64::from) {
            (score, rate) = (cap * (score / cap).tanh(), scale / (score / cap).cosh().powi(2));
        }
        let distance = (reach.position - key as i128).abs() as f64;
        let slope = |slopes: &Vec<f32>| slopes[(entry * case.q.shape[1] + head) % slopes.len()];
        let penalty = f64::from(options.slopes.as_ref().map_or(0.0, slope)) * distance;
        let bias = element(&options.bias, key).unwrap_or(0.0);
        let size = magnitude(q, k) * scale.abs() + bias.abs() + penalty;
        let error = case.score_error.map_or(0.0, |share| share * size);
        Pair { key, score: score + bias - penalty, rate, error }
    };
    reach.keys.clone().filter(seen).map(pair).collect()
}

/// The softmax of some logits, and its log-sum-exp.
fn softmax(logits: impl Iterator<Item = f64> + Clone) -> (Vec<f64>, f64) {
    let max = logits.clone().fold(f64::MIN, f64::max);
    let total: f64 = logits.clone().map(|logit| (logit - max).exp()).sum();
    let weight = |logit: f64| if total > 0.0 { (logit - max).exp() / total } else { 0.0 };
    (logits.map(weight).collect(), max + total.ln())
}

/// How far each of the `weights` can move, if each logit is off by up to `error`. One that is far ahead
/// of the rest, or far behind, stays where it is.
fn slack(logits: &[f64], weights: &[f64], error: f64) -> Vec<f64> {
    let first = (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).unwrap_or(0);
    let others = logits.iter().enumerate().filter(|&(index, _)| index != first);
    let (runners_up, all) = (softmax(others.map(|(_, &x)| x)).1, softmax(logits.iter().copied()).1);
    let each = |(index, (&logit, &weight)): (usize, (&f64, &f64))| {
        let odds =
            if index == first { logit - runners_up } else { logit - all - (-weight).ln_1p() };
        let [most, least] = [2.0, -2.0].map(|way| 1.0 / (1.0 + (-odds - way * error).exp()));
        if error == 0.0 || odds.is_nan() { 0.0 } else { most - least }
    };
    logits.iter().zip(weights).enumerate().map(each).collect()
}

pub(super) fn solve(case: &Case) -> Solution {
    let ([batch, heads, queries, _], [_, kv_heads, _, value_dim]) = (case.q.shape, case.v.shape);
    let options = &case.options;
    let inputs = [
        Some(&case.q),
        Some(&case.k),
        Some(&case.v),
        options.sinks.as_ref(),
        options.bias.as_ref(),
    ];
    let wanted = case.training.as_ref().map_or([false; 5], |training| training.wanted);
    let mut all = [(); 3].map(|()| Results {
        out: Array::zeros([batch, heads, queries, value_dim]),
        lse: Array::zeros([batch, heads, queries, 1]),
        max_logits: Some(Array::column(&vec![f64::NEG_INFINITY; heads])),
        gradients: std::array::from_fn(|input| {
            inputs[input].filter(|_| wanted[input]).map(|input| Array::zeros(input.shape))
        }),
    });

    for at @ [entry, head, query] in case.q.indices() {
        let kv_head = head / (heads / kv_heads);
        let pairs = pairs(case, at, kv_head);
        let sink = options.sinks.as_ref().map_or(f64::NEG_INFINITY, |sinks| sinks.values[head]);
        let logits: Vec<_> = pairs.iter().map(|pair| pair.score).chain([sink]).collect();
        let (weights, lse) = softmax(logits.iter().copied());
        let error = pairs.iter().map(|pair| pair.error).fold(0.0, f64::max);
        let slacks = Vec::from_iter(slack(&logits, &weights, error).iter().map(|x| x / TOLERANCE));
        let dropout = QueryDropout::new(options.dropout, SEED, at);
        let boost = |key| dropout.factor(key);
        let value = |key| case.v.row([entry, kv_head, key]);

        let [exact, sizes, rounded] = &mut all;
        (exact.lse.row_mut(at)[0], sizes.lse.row_mut(at)[0]) = (lse, lse.abs() + error / TOLERANCE);
        let largest = pairs.iter().map(|pair| pair.score).fold(f64::NEG_INFINITY, f64::max);
        let size = if pairs.is_empty() { 0.0 } else { largest.abs() } + error / TOLERANCE;
        for (all, value) in [(&mut exact.max_logits, largest), (&mut sizes.max_logits, size)] {
            all.iter_mut().for_each(|all| all.values[head] = all.values[head].max(value));
        }
        for (index, &Pair { key, .. }) in pairs.iter().enumerate() {
            for (column, value) in value(key).iter().map(|x| x * boost(key)).enumerate() {
                exact.out.row_mut(at)[column] += weights[index] * value;
                sizes.out.row_mut(at)[column] += slacks[index] * value.abs();
                rounded.out.row_mut(at)[column] += weights[index] * value.abs();
            }
        }
        let out = exact.out.row(at).to_vec();
        sizes.out.row_mut(at).iter_mut().zip(&out).for_each(|(size, out)| *size += out.abs());

        let Some(training) = &case.training else { continue };
        let mut add =
            |input: usize, index: [usize; 4], [term, size, rounded]: [f64; 3], by: f64| {
                let terms = [term * by, size * by.abs(), rounded * by.abs()];
                for (results, term) in all.iter_mut().zip(terms) {
                    if let Some(gradient) = &mut results.gradients[input] {
                        let offset = gradient.offset(index);
                        gradient.values[offset] += term;
                    }
                }
            };
        let grad_out =
            training.grad_out.as_ref().map_or(vec![0.0; value_dim], |grad| grad.row(at).to_vec());
        let grad_lse = training.grad_lse.as_ref().map_or(0.0, |grad| grad.row(at)[0]);
        let delta = dot(&grad_out, &out) - grad_lse;
        // Where the numbers are near 1, the floor of the tolerance covers the terms that cancel.
        let far = f64::from(case.score_error.is_some());
        let products = Vec::from_iter(pairs.iter().map(|&Pair { key, .. }| {
            let product = boost(key) * dot(&grad_out, value(key));
            (product, product.abs().max(far * boost(key) * magnitude(&grad_out, value(key))))
        }));
        let mean_size =
            |weights: &[f64]| weights.iter().zip(&products).map(|(w, p)| w * p.1).sum::<f64>();
        let delta_size = delta.abs() + far * mean_size(&weights) + mean_size(&slacks);
        // Rounded weights move the output, and so δ, both in its terms and in their total.
        let drift = 2.0 * mean_size(&weights);

        let (of_sink, sink_slack) = (weights[pairs.len()], slacks[pairs.len()]);
        let sunk = [of_sink * delta, (of_sink + sink_slack) * delta_size, of_sink * drift];
        add(3, [0, 0, 0, head], sunk, -1.0);
        // A bias that all of a row's keys share moves the log-sum-exp, and the sink's weight.
        let flat = options.bias.as_ref().is_some_and(|bias| bias.shape[3] == 1);
        if flat && lse != f64::NEG_INFINITY {
            add(4, [entry, head, query, 0], sunk, 1.0);
            add(4, [entry, head, query, 0], [1.0, 1.0, 0.0], grad_lse);
        }
        for (index, &Pair { key, rate, .. }) in pairs.iter().enumerate() {
            let (weight, (product, product_size)) = (weights[index], products[index]);
            let size = (weight + slacks[index]) * (product_size + delta_size);
            let slope = [weight * (product - delta), size, size + weight * drift];
            let k = case.k.row([entry, kv_head, key]);
            for (column, (q, k)) in case.q.row(at).iter().zip(k).enumerate() {
                add(0, [entry, head, query, column], slope, rate * k);
                add(1, [entry, kv_head, key, column], slope, rate * q);
            }
            for (column, grad) in grad_out.iter().enumerate() {
                let weight = [weight, weight + slacks[index], weight];
                add(2, [entry, kv_head, key, column], weight, boost(key) * grad);
            }
            if !flat {
                add(4, [entry, head, query, key], [slope[0], size, weight * drift], 1.0);
            }
        }
    }
    let [exact, sizes, rounded] = all;
    Solution { exact, sizes, rounded }
}
