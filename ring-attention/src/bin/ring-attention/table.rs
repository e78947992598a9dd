//! The rows of a table that has some figures for each rank.

/// With more ranks, a table has only the least, the mean and the most.
const LISTED: usize = 16;

pub(crate) struct Row<const N: usize> {
    /// A rank's number, or `least`, `mean` or `most`.
    pub(crate) name: String,
    pub(crate) figures: [f64; N],
}

pub(crate) fn rows<const N: usize>(ranks: &[[f64; N]]) -> Vec<Row<N>> {
    if ranks.len() <= LISTED {
        let row = |(rank, &figures): (usize, _)| Row { name: rank.to_string(), figures };
        return ranks.iter().enumerate().map(row).collect();
    }
    vec![
        Row { name: "least".into(), figures: reduce(ranks, f64::min) },
        Row { name: "mean".into(), figures: mean(ranks) },
        Row { name: "most".into(), figures: reduce(ranks, f64::max) },
    ]
}

/// Of each column.
pub(crate) fn mean<const N: usize>(rows: &[[f64; N]]) -> [f64; N] {
    reduce(rows, |a, b| a + b).map(|sum| sum / rows.len() as f64)
}

fn reduce<const N: usize>(rows: &[[f64; N]], combine: fn(f64, f64) -> f64) -> [f64; N] {
    std::array::from_fn(|column| rows.iter().map(|row| row[column]).reduce(combine).unwrap_or(0.0))
}
