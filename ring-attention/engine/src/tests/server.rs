//! A server that does random things to a cache, and checks each result against attention in f64 over
//! each sequence's whole past.

use std::collections::BTreeMap;

use super::{
    array::Array,
    placed::{Order, Placed, decode},
};
use crate::{
    Attention, Cache, CacheConfig, Device, ElementType, Error, Forward, Inputs, Quantization, Rank,
    Result, SequenceId, Side, Strategy, Tokens, Window,
};

/// A token is the seed of its rows. This one's are NaN.
const POISON: u64 = 0;
const HEADS: usize = 4;
const KV_HEADS: usize = 2;

#[derive(Clone, Debug)]
pub(super) struct Setup {
    /// For each layer, a distance and a number of first tokens.
    pub(super) windows: Vec<Option<(usize, usize)>>,
    pub(super) rollback: usize,
    /// Of a key, and of a value.
    pub(super) columns: [usize; 2],
    pub(super) dtype: ElementType,
    /// What the kernel rounds weights to.
    pub(super) weights: ElementType,
    pub(super) order: Order,
    pub(super) quantization: Option<Quantization>,
    pub(super) strategy: Strategy,
    pub(super) budget: Option<usize>,
    /// Whether scores depend on positions, through ALiBi and a bias.
    pub(super) positional: bool,
    pub(super) seed: u64,
}

#[derive(Clone, Default)]
struct Past {
    tokens: Vec<u64>,
    /// For each draft, the tokens on the path to it.
    drafts: Vec<Vec<u64>>,
    /// It has been promised that it can go back to this length.
    floor: usize,
}

/// One new token of a step: the keys that causality leaves it, among which it has this position.
#[derive(Clone)]
struct Query {
    keys: Vec<u64>,
    position: usize,
}

pub(super) struct Server<D: Device> {
    setup: Setup,
    device: D,
    cache: Cache,
    pasts: BTreeMap<SequenceId, Past>,
    state: u64,
    /// How often each thing has been done.
    pub(super) done: BTreeMap<&'static str, usize>,
}

impl Setup {
    pub(super) fn plain(windows: &[Option<(usize, usize)>]) -> Self {
        Self {
            windows: windows.into(),
            rollback: 5,
            columns: [32, 32],
            dtype: ElementType::F32,
            weights: ElementType::F32,
            order: Order::Contiguous,
            quantization: None,
            strategy: Strategy::Auto,
            budget: None,
            positional: false,
            seed: 1,
        }
    }

    fn config(&self) -> CacheConfig {
        let window = |(distance, first)| Window::new(distance).first_tokens(first);
        let config = CacheConfig::new(self.windows.len()).strategy(self.strategy);
        let config = config.windows(self.windows.iter().map(|it| it.map(window)));
        let config = self.quantization.into_iter().fold(config, CacheConfig::quantize);
        self.budget.into_iter().fold(config.rollback(self.rollback), CacheConfig::budget)
    }

    /// The q, k or v of the tokens of each entry.
    fn rows(&self, layer: usize, input: usize, entries: &[Vec<u64>]) -> Array {
        let (heads, columns) = (if input == 0 { HEADS } else { KV_HEADS }, self.columns[input / 2]);
        let mut all = Array::zeros([entries.len(), heads, entries[0].len(), columns]);
        for at @ [entry, head, row] in all.indices() {
            let token = entries[entry][row];
            let seed = token ^ ((layer * 3 + input) * HEADS + head) as u64;
            let values = Array::random([1, 1, 1, columns], self.dtype, seed);
            all.row_mut(at).copy_from_slice(
                &values.map(|x| if token == POISON { f64::NAN } else { x }).values,
            );
        }
        all
    }

    /// Keys or values, as the cache gives them back.
    fn stored(&self, layer: usize, input: usize, tokens: &[u64]) -> Array {
        let mut all = self.rows(layer, input, &[tokens.to_vec()]);
        let Some(format) = self.quantization else { return all };
        for at in all.indices() {
            let mut values: Vec<_> = all.row(at).iter().map(|&x| x as f32).collect();
            let mut row = vec![0; values.len() + 8];
            format.encode(&values, &mut row);
            format.decode(&row, &mut values);
            all.row_mut(at).iter_mut().zip(values).for_each(|(wide, x)| *wide = x.into());
        }
        all
    }

    fn sees(&self, layer: usize, position: usize, key: usize) -> bool {
        self.windows[layer]
            .is_none_or(|(distance, first)| key < first || key + distance >= position)
    }

    fn attend(&self, layer: usize, Query { keys, position }: &Query) -> Vec<f64> {
        let seen: Vec<_> =
            (0..keys.len()).filter(|&key| self.sees(layer, *position, key)).collect();
        let tokens: Vec<_> = seen.iter().map(|&key| keys[key]).collect();
        let q = self.rows(layer, 0, &[vec![keys[*position]]]);
        let [k, v] = [1, 2].map(|input| self.stored(layer, input, &tokens));
        let of_head = |head: usize| {
            let (kv_head, q) = (head / (HEADS / KV_HEADS), q.row([0, head, 0]));
            let weight = |(row, &key): (usize, &usize)| {
                let dot: f64 = q.iter().zip(k.row([0, kv_head, row])).map(|(a, b)| a * b).sum();
                let terms = bias(key) - f64::from(SLOPES[head]) * position.abs_diff(key) as f64;
                (dot / (q.len() as f64).sqrt() + if self.positional { terms } else { 0.0 }).exp()
            };
            let weights: Vec<_> = seen.iter().enumerate().map(weight).collect();
            let (total, v): (f64, _) = (weights.iter().sum(), &v);
            (0..self.columns[1]).map(move |column| {
                let term = |(row, weight): (usize, &f64)| weight * v.row([0, kv_head, row])[column];
                weights.iter().enumerate().map(term).sum::<f64>() / total
            })
        };
        (0..HEADS).flat_map(of_head).collect()
    }
}

const SLOPES: [f32; HEADS] = [0.25, 0.0625, 0.015_625, 0.0];

fn bias(key: usize) -> f64 {
    (key % 7) as f64 / 4.0
}

impl<D: Device> Server<D> {
    pub(super) fn new(rank: &Rank, device: D, setup: Setup) -> Self {
        let (cache, state) = (rank.cache(setup.config()).unwrap(), setup.seed);
        Self { setup, device, cache, pasts: BTreeMap::new(), state, done: BTreeMap::new() }
    }

    fn token(&mut self) -> u64 {
        self.state = self.state.wrapping_mul(0x5851_f42d_4c95_7f2d).wrapping_add(0x1405_7b7e);
        self.state | 1 << 63
    }

    fn below(&mut self, end: usize) -> usize {
        (self.token() >> 33) as usize % end
    }

    fn count(&mut self, what: &'static str) {
        *self.done.entry(what).or_default() += 1;
    }

    /// `None` if the change was over the budget.
    fn unless_full<T>(&mut self, outcome: Result<T>) -> Option<T> {
        if let Err(Error::CacheFull { needed, free }) = outcome {
            assert!(needed > free && Some(free) == self.cache.free_bytes());
            self.count("refused");
            return None;
        }
        Some(outcome.unwrap())
    }

    /// Does so many random things, and then removes every sequence.
    pub(super) fn run(&mut self, actions: usize) {
        for _ in 0..actions {
            if self.pasts.is_empty() || self.below(10) == 0 {
                self.pasts.insert(self.cache.add(), Past::default());
            }
            let index = self.below(self.pasts.len());
            let (id, past) =
                self.pasts.iter().nth(index).map(|(id, it)| (*id, it.clone())).unwrap();
            match self.below(12) {
                0 | 1 => {
                    self.pasts.insert(self.cache.fork(id).unwrap(), past);
                    self.count("fork");
                }
                2 => self.remove(id),
                3 => self.shorten(id, &past),
                4 if !past.tokens.is_empty() => self.copy(id, &past),
                5..=7 if !past.drafts.is_empty() => self.keep(id, &past),
                _ => self.step(),
            }
            for (&id, past) in &self.pasts {
                assert_eq!(self.cache.length(id).unwrap(), past.tokens.len());
            }
            if let Some(budget) = self.setup.budget {
                assert_eq!(self.cache.bytes() + self.cache.free_bytes().unwrap(), budget);
                assert!(self.cache.reserved_bytes() <= budget);
            }
        }
        self.pasts.clone().into_keys().for_each(|id| self.remove(id));
        assert_eq!((self.cache.bytes(), self.cache.reserved_bytes()), (0, 0));
    }

    /// Checks one step: a decode and a tree after so many `keys`, a `prefill`, and another decode. Returns
    /// how much `sent` has grown by in it.
    pub(super) fn mixed_step(
        &mut self,
        keys: usize,
        prefill: usize,
        sent: impl Fn() -> u64,
    ) -> u64 {
        let (tokens, setup) =
            (Vec::from_iter((0..keys + prefill).map(|_| self.token())), self.setup.clone());
        let past = self.cache.load(keys).unwrap();
        let [k, v] = [1, 2].map(|input| setup.rows(0, input, &[tokens[..keys].to_vec()]));
        let [k, v] = [k, v].map(|rows| Placed::new(&self.device, &rows, setup.dtype, setup.order));
        self.cache.write(&self.device, past, 0, k.view(), v.view()).unwrap();
        let ([tree, other], new) =
            ([(); 2].map(|()| self.cache.fork(past).unwrap()), self.cache.add());
        let drafts = Tokens::tree(tree, [None, None, Some(1)]);
        let step =
            self.cache.step([(past, 1).into(), drafts, (new, prefill).into(), (other, 1).into()]);

        let (old, more) = tokens.split_at(keys);
        let paths = [&more[..1], &more[1..2], &more[2..3], &more[2..4], &more[4..5]];
        let mut all = Vec::from(paths.map(|path| [old, path].concat()));
        all.splice(4..4, (1..=prefill).map(|end| more[..end].to_vec()));
        let queries = all.into_iter().map(|keys| Some(Query { position: keys.len() - 1, keys }));
        let before = sent();
        self.call(&step.unwrap(), 0, &[queries.collect()], keys + 2).unwrap();
        sent() - before
    }

    fn remove(&mut self, id: SequenceId) {
        self.cache.remove(id).unwrap();
        self.pasts.remove(&id);
    }

    fn shorten(&mut self, id: SequenceId, past: &Past) {
        let most = [3, 20, usize::MAX][self.below(3)].min(past.tokens.len());
        let length = past.tokens.len() - self.below(most + 1);
        if let Err(error) = self.cache.shorten(id, length) {
            assert!(0 < length && length < past.floor, "{error}");
            return self.count("too far back");
        }
        let tokens = past.tokens[..length].to_vec();
        self.pasts.insert(id, Past { tokens, drafts: Vec::new(), floor: past.floor.min(length) });
        self.count("shorten");
    }

    fn keep(&mut self, id: SequenceId, past: &Past) {
        let last = self.below(past.drafts.len());
        let kept = self.cache.keep(id, last);
        if self.unless_full(kept).is_some() {
            let tokens = [&past.tokens[..], &past.drafts[last]].concat();
            self.pasts.insert(id, Past { tokens, drafts: Vec::new(), floor: past.floor });
            self.count("keep");
        }
    }

    /// Reads a sequence out, and loads it as another: from what was read, or from all its tokens.
    fn copy(&mut self, id: SequenceId, past: &Past) {
        let (setup, length, whole) = (self.setup.clone(), past.tokens.len(), self.below(2) == 0);
        let layers = (0..setup.windows.len()).map(|layer| {
            let read = self.cache.read(id, layer).unwrap();
            let seen = (0..length).filter(|&key| setup.sees(layer, length, key));
            let tokens: Vec<_> = seen.map(|key| past.tokens[key]).collect();
            [(1, read.k), (2, read.v)].map(|(input, read)| {
                let (dtype, shape) = (read.dtype(), read.shape());
                let values =
                    read.into_memory().chunks(dtype.size()).map(|it| decode(dtype, it)).collect();
                let read = Array { shape, values };
                read.assert_near(&setup.stored(layer, input, &tokens), ElementType::F32, "read");
                let given = if whole {
                    setup.rows(layer, input, std::slice::from_ref(&past.tokens))
                } else {
                    read
                };
                Placed::new(&self.device, &given, dtype, setup.order)
            })
        });
        let (layers, loaded): (Vec<_>, _) = (layers.collect(), self.cache.load(length));
        let Some(copy) = self.unless_full(loaded) else { return };
        for (layer, [k, v]) in layers.iter().enumerate().rev() {
            self.cache.write(&self.device, copy, layer, k.view(), v.view()).unwrap();
        }
        self.pasts
            .insert(copy, Past { tokens: past.tokens.clone(), drafts: Vec::new(), floor: length });
        self.count("copy");
    }

    /// Some new tokens of a sequence, and what it is after them.
    fn grow(&mut self, id: SequenceId, may_branch: bool) -> (Tokens, Vec<Query>, Past) {
        let (mut past, count) =
            (self.pasts[&id].clone(), [0, 1, 1, 1, 2, 5, 13, 66][self.below(8)]);
        let start = past.tokens.len();
        past.floor = past.floor.max(start.saturating_sub(self.setup.rollback));
        if may_branch && self.below(3) == 0 {
            let parents: Vec<_> =
                (0..count).map(|draft| self.below(draft + 1).checked_sub(1)).collect();
            for parent in &parents {
                let path = parent.map_or(&[][..], |parent| &past.drafts[parent]);
                past.drafts.push([path, &[self.token()]].concat());
            }
            let query = |path: &Vec<u64>| Query {
                keys: [&past.tokens[..], path].concat(),
                position: start + path.len() - 1,
            };
            return (Tokens::tree(id, parents), past.drafts.iter().map(query).collect(), past);
        }
        past.tokens.extend((0..count).map(|_| self.token()));
        let span = if self.below(3) == 0 { count / 4..count - count / 3 } else { 0..0 };
        let query = |token: usize| {
            let end = start + if span.contains(&token) { span.end } else { token + 1 };
            Query { keys: past.tokens[..end].to_vec(), position: start + token }
        };
        let queries = (0..count).map(query).collect();
        (Tokens::new(id, count).bidirectional([span]), queries, past)
    }

    fn step(&mut self) {
        let (is_padded, is_abandoned) = (self.below(4) == 0, self.below(8) == 0);
        let mut ids: Vec<_> =
            self.pasts.iter().filter(|it| it.1.drafts.is_empty()).map(|it| *it.0).collect();
        let ids: Vec<_> =
            (0..ids.len().min(4)).map(|_| ids.swap_remove(self.below(ids.len()))).collect();
        let grown: Vec<_> = ids.iter().map(|&id| self.grow(id, !is_padded)).collect();
        let longest = grown.iter().map(|it| it.1.len()).max().unwrap_or(0);
        if longest == 0 {
            return;
        }
        let tokens = grown.iter().map(|it| it.0.clone());
        let (step, entries): (_, Vec<Vec<_>>) = if is_padded {
            let padded =
                |queries: &[Query]| (0..longest).map(|at| queries.get(at).cloned()).collect();
            (self.cache.padded_step(tokens), grown.iter().map(|it| padded(&it.1)).collect())
        } else {
            (
                self.cache.step(tokens),
                vec![grown.iter().flat_map(|it| it.1.clone()).map(Some).collect()],
            )
        };
        let Some(step) = self.unless_full(step) else { return };
        let keys = grown
            .iter()
            .flat_map(|it| it.1.iter().map(|query| query.keys.len()).chain([it.2.tokens.len()]));
        let (keys, layers) = (keys.max().unwrap(), self.setup.windows.len());
        let first = self.below(layers);
        for layer in (first..first + layers).skip(is_abandoned.into()).map(|it| it % layers) {
            let called = self.call(&step, layer, &entries, keys);
            if self.unless_full(called).is_none() {
                return;
            }
        }
        if is_abandoned {
            self.cache.abandon();
        }
        for (id, (_, _, after)) in ids.into_iter().zip(grown) {
            let past = self.pasts.get_mut(&id).unwrap();
            *past = if is_abandoned { Past { floor: after.floor, ..past.clone() } } else { after };
        }
        self.count(if is_abandoned {
            "abandon"
        } else if is_padded {
            "padded step"
        } else {
            "step"
        });
    }

    /// One layer's call, on `entries` in which `None` is padding.
    fn call(
        &self,
        step: &Attention,
        layer: usize,
        entries: &[Vec<Option<Query>>],
        keys: usize,
    ) -> Result<()> {
        let (Self { setup, device, .. }, all) = (self, entries[0].len());
        let slices = step.slices(Side::Queries, &[all], 0).unwrap();
        let own: Vec<_> =
            slices.iter().flat_map(|it| (it.start..it.end).step_by(it.step)).collect();
        let token =
            |query: &Option<Query>| query.as_ref().map_or(POISON, |it| it.keys[it.position]);
        let tokens: Vec<Vec<_>> =
            entries.iter().map(|it| own.iter().map(|&at| token(&it[at])).collect()).collect();
        let place = |array: &Array| Placed::new(device, array, setup.dtype, setup.order);
        let [q, k, v] = [0, 1, 2].map(|input| place(&setup.rows(layer, input, &tokens)));
        let terms = place(&Array { shape: [1, 1, 1, keys], values: (0..keys).map(bias).collect() });
        let shape = |columns| [entries.len(), HEADS, own.len(), columns];
        let mut out = Placed::blank(device, shape(setup.columns[1]), setup.dtype, setup.order);
        let mut lse = Placed::blank(device, shape(1), ElementType::F32, setup.order);

        let inputs = Inputs::new(q.view(), k.view(), v.view());
        let mut forward = Forward::new(device, inputs, out.view_mut(), lse.view_mut());
        if setup.positional {
            (forward.inputs.bias, forward.scores.alibi_slopes) =
                (Some(terms.view()), Some(SLOPES.into()));
        }
        step.layer(layer).unwrap().forward(forward)?;

        let (mut exact, positions) = (Array::zeros(shape(setup.columns[1])), step.position_ids());
        for (entry, queries) in entries.iter().enumerate() {
            for (row, query) in
                own.iter().enumerate().filter_map(|(row, &at)| Some((row, queries[at].as_ref()?)))
            {
                assert_eq!(positions[entry][row], query.position);
                for (head, values) in
                    setup.attend(layer, query).chunks(setup.columns[1]).enumerate()
                {
                    exact.row_mut([entry, head, row]).copy_from_slice(values);
                }
            }
        }
        // No value is larger.
        let terms = exact.clone().map(|_| 2.0);
        out.read().assert_near_weighted(
            &exact,
            [&exact, &terms],
            [setup.dtype, setup.weights],
            &format!("layer {layer} after {:?}", self.done),
        );
        Ok(())
    }
}
