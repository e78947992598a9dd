//! A forecast as SVG: the mask coloured by rank, beside the timeline.

use std::{fmt, iter::repeat, ops::Range};

use super::timeline::{Activity, Phase, Timeline, Track};
use crate::{
    plan::{Lengths, Method, Partitions},
    spec::{Global, Interval, Layout, Mask, Runs, Strategy, Union},
};

/// The most queries, and keys, that are drawn.
const MAX_DRAWN: usize = 170;
/// The left and right edges of the two panels, and the top and the height of both.
const MASK: Range<f64> = 44.0..384.0;
const TIME: Range<f64> = 500.0..936.0;
const TOP: f64 = 76.0;
const SIDE: f64 = 340.0;
const TRANSFER: &str = "#3b4252";

#[derive(Clone, Debug)]
pub(super) struct Picture {
    title: String,
    lengths: Lengths,
    groups: usize,
    ulysses: usize,
    /// Whether a pair is computed where its key is, and not where its query is.
    by_key: bool,
    /// For evenly spaced queries, the Ulysses group that holds each.
    query_holders: Vec<usize>,
    /// The same for evenly spaced keys.
    key_holders: Vec<usize>,
    /// The visible keys of each of those queries, in the first batch entry.
    ranges: Vec<Runs<Global>>,
    tracks: Vec<Track>,
    seconds: f64,
}

impl Picture {
    pub(super) fn new(
        mask: &Mask,
        layout: Layout,
        partitions: &Partitions,
        method: Method,
        timeline: Timeline,
    ) -> Self {
        let (ranks, groups) = (partitions.ranks(), partitions.ranks() / method.ulysses);
        let spaced = |tokens: usize| {
            let count = tokens.min(MAX_DRAWN);
            (0..count).map(move |index| {
                ((2 * index + 1) as u64 * tokens as u64 / (2 * count) as u64) as usize
            })
        };
        let [query_holders, key_holders] =
            [&partitions.queries, &partitions.keys].map(|partition| {
                let shards: Vec<_> =
                    (0..groups).map(|group| partition.group_shard(group, method.ulysses)).collect();
                let holder = |token: usize| {
                    shards
                        .iter()
                        .position(|shard| !shard.rows(Interval::new(token, token + 1)).is_empty())
                };
                spaced(partition.tokens).filter_map(holder).collect()
            });
        let queries = spaced(mask.queries()).filter(|_| mask.batch().variants() > 0);
        // A gap of under half a pixel would not show.
        let drawn = |query| {
            let mut union = Union::default();
            union.add(mask.reader(0).seen(query));
            union.into_runs(mask.keys() / (2 * SIDE as usize))
        };
        let plural = if ranks == 1 { "" } else { "s" };
        Self {
            title: format!("{ranks} rank{plural}, {layout} layout, {method}"),
            lengths: Lengths { queries: mask.queries(), keys: mask.keys() },
            groups,
            ulysses: method.ulysses,
            by_key: method.strategy == Strategy::PassQ,
            query_holders,
            key_holders,
            ranges: queries.map(drawn).collect(),
            seconds: timeline.seconds(),
            tracks: timeline.tracks,
        }
    }

    fn colour(&self, group: usize) -> String {
        let hue = (210 + group * 330 / self.groups) % 360;
        format!("hsl({hue},62%,{}%)", if group.is_multiple_of(2) { 50 } else { 62 })
    }

    /// For each run of `holders` that are all one group, that group and the part of the axis, from
    /// 0 to 1, that the run covers.
    fn runs(holders: &[usize]) -> impl Iterator<Item = (usize, Range<f64>)> {
        holders.chunk_by(usize::eq).scan(0, |end, run| {
            let start = std::mem::replace(end, *end + run.len());
            let part = |index: usize| index as f64 / holders.len() as f64;
            Some((run[0], part(start)..part(*end)))
        })
    }

    fn mask(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Lengths { queries, keys } = self.lengths;
        let across =
            |part: Range<f64>| MASK.start + SIDE * part.start..MASK.start + SIDE * part.end;
        let down = |part: Range<f64>| TOP + SIDE * part.start..TOP + SIDE * part.end;
        rectangle(f, MASK, down(0.0..1.0), "#f0f1f4")?;
        for (index, (ranges, &group)) in self.ranges.iter().zip(&self.query_holders).enumerate() {
            let count = self.ranges.len() as f64;
            let rows = down(index as f64 / count..(index + 1) as f64 / count);
            let parts = if self.by_key {
                Self::runs(&self.key_holders).collect()
            } else {
                vec![(group, 0.0..1.0)]
            };
            for (range, (group, part)) in ranges.iter().flat_map(|range| repeat(range).zip(&parts))
            {
                let seen = range.start() as f64 / keys as f64..range.end() as f64 / keys as f64;
                let part = part.start.max(seen.start)..part.end.min(seen.end);
                if part.start < part.end {
                    rectangle(f, across(part), rows.clone(), &self.colour(*group))?;
                }
            }
        }
        for (group, part) in Self::runs(&self.query_holders) {
            rectangle(f, MASK.start - 11.0..MASK.start - 3.0, down(part), &self.colour(group))?;
        }
        for (group, part) in Self::runs(&self.key_holders) {
            rectangle(f, across(part), TOP + SIDE + 3.0..TOP + SIDE + 11.0, &self.colour(group))?;
        }
        text(f, [MASK.start, TOP - 12.0], "start", "The mask, by the rank that computes it")?;
        text(f, [MASK.start + SIDE / 2.0, TOP + SIDE + 29.0], "middle", &format!("keys ({keys})"))?;
        writeln!(f, "<g transform='rotate(-90)'>")?;
        let middle = [-TOP - SIDE / 2.0, MASK.start - 19.0];
        text(f, middle, "middle", &format!("queries ({queries})"))?;
        writeln!(f, "</g>")
    }

    fn timeline(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scale = (TIME.end - TIME.start) / self.seconds.max(f64::MIN_POSITIVE);
        let pitch = SIDE / self.tracks.len().max(4) as f64;
        for (number, Track { ranks, phases, .. }) in self.tracks.iter().enumerate() {
            let top = TOP + pitch * number as f64;
            let [compute, transfer] =
                [0.0..0.62, 0.66..0.8].map(|part| top + pitch * part.start..top + pitch * part.end);
            let name = match ranks.len() {
                1 => format!("rank {}", ranks.start),
                _ => format!("ranks {}–{}", ranks.start, ranks.end - 1),
            };
            text(f, [TIME.start - 16.0, top + pitch * 0.31 + 4.5], "end", &name)?;
            let colour = self.colour(ranks.start / self.ulysses);
            rectangle(f, TIME.start - 11.0..TIME.start - 3.0, compute.clone(), &colour)?;
            rectangle(f, TIME, compute.clone(), "#f0f1f4")?;

            // Phases too short to see are drawn together.
            let mut pending = [None, None];
            for Phase { activity, time } in phases {
                let (rows, colour, start) = match *activity {
                    Activity::Compute(owner) => {
                        (&compute, self.colour(owner / self.ulysses), &mut pending[0])
                    }
                    Activity::Transfer => (&transfer, TRANSFER.into(), &mut pending[1]),
                };
                let width = start.take().unwrap_or(0.0) + scale * (time.end - time.start);
                let right = TIME.start + scale * time.end;
                if width < 0.5 {
                    *start = Some(width);
                } else {
                    rectangle(f, right - width..right, rows.clone(), &colour)?;
                }
            }
        }
        let heading = "Compute, by whose keys it is on, with transfers below";
        text(f, [TIME.start, TOP - 12.0], "start", heading)?;
        rectangle(f, TIME, TOP + SIDE + 6.0..TOP + SIDE + 7.0, TRANSFER)?;
        let (unit, name) = match self.seconds {
            ..1e-3 => (1e-6, "µs"),
            ..1.0 => (1e-3, "ms"),
            _ => (1.0, "s"),
        };
        let base = TOP + SIDE + 29.0;
        text(f, [TIME.start, base], "start", "0")?;
        text(f, [(TIME.start + TIME.end) / 2.0, base], "middle", "predicted time")?;
        text(f, [TIME.end, base], "end", &format!("{:.1} {name}", self.seconds / unit))
    }
}

fn rectangle(f: &mut fmt::Formatter<'_>, x: Range<f64>, y: Range<f64>, fill: &str) -> fmt::Result {
    let (width, height) = (x.end - x.start, y.end - y.start);
    let place = format!("x='{:.1}' y='{:.1}'", x.start, y.start);
    writeln!(f, "<rect {place} width='{width:.1}' height='{height:.1}' fill='{fill}'/>")
}

fn text(f: &mut fmt::Formatter<'_>, [x, y]: [f64; 2], anchor: &str, content: &str) -> fmt::Result {
    writeln!(f, "<text x='{x:.1}' y='{y:.1}' text-anchor='{anchor}'>{content}</text>")
}

impl fmt::Display for Picture {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            f,
            "<svg xmlns='http://www.w3.org/2000/svg' width='960' height='460' viewBox='0 0 960 460' \
             font-family='sans-serif' font-size='13' fill='#22262e'>"
        )?;
        rectangle(f, 0.0..960.0, 0.0..460.0, "white")?;
        writeln!(f, "<text x='{}' y='32' font-size='18'>{}</text>", MASK.start, self.title)?;
        self.mask(f)?;
        self.timeline(f)?;
        writeln!(f, "</svg>")
    }
}
