//! Timing several sides in turns.

use std::fmt;

use anyhow::Result;

use crate::bench::spread;

/// One side's time in each round.
pub(super) struct Times(Vec<f64>);

/// A side does its work once, and gives the seconds.
pub(super) type Side<'a> = &'a mut dyn FnMut() -> Result<f64>;

/// Every other round runs backwards, so that a drift in the machine's speed favours no side.
pub(super) fn alternate<const N: usize>(rounds: u32, sides: [Side; N]) -> Result<[Times; N]> {
    let mut times = [(); N].map(|()| Times(Vec::new()));
    for round in 0..rounds {
        for side in (0..N).map(|turn| if round % 2 == 0 { turn } else { N - 1 - turn }) {
            times[side].0.push(sides[side]()?);
        }
    }
    Ok(times)
}

impl Times {
    pub(super) fn median(&self) -> f64 {
        spread(self.0.clone())[1]
    }

    /// These times over the `other`'s, round by round.
    pub(super) fn over(&self, other: &Self) -> Ratio {
        Ratio(spread(self.0.iter().zip(&other.0).map(|(own, other)| own / other).collect()))
    }
}

/// The least, the median and the greatest over the rounds.
#[derive(Clone, Copy)]
pub(super) struct Ratio(pub(super) [f64; 3]);

impl Ratio {
    pub(super) fn median(self) -> f64 {
        self.0[1]
    }
}

/// A factor, or with `#` a share.
impl fmt::Display for Ratio {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (scale, digits, unit) = if f.alternate() { (100.0, 0, '%') } else { (1.0, 2, '×') };
        let [least, median, most] = self.0.map(|ratio| format!("{:.digits$}", ratio * scale));
        write!(f, "{median}{unit} ({least} to {most})")
    }
}
