//! The score options. One that is off is not compiled.

use cubecl::prelude::*;

use crate::spec::Dropout;

/// How many words one [`Facts`] takes in its table.
pub const FACTS: usize = 7;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Switches {
    pub softcap: bool,
    pub bias: bool,
    pub alibi: bool,
    pub visible: bool,
    pub dropout: bool,
}

impl Switches {
    pub fn is_dense(&self) -> bool {
        self.bias || self.visible
    }

    pub fn use_positions(&self) -> bool {
        self.bias || self.alibi || self.visible || self.dropout
    }
}

#[derive(CubeType, CubeLaunch)]
pub struct Scoring<B: Float, V: Int> {
    /// The [`Facts`] of each row of queries in the head chunk.
    pub facts: Box<[u32]>,
    pub bias: Box<[B]>,
    pub visible: Box<[V]>,
    /// The stride from one key's element to the next.
    pub bias_step: usize,
    pub visible_step: usize,
    pub scale: f32,
    pub softcap: f32,
    pub threshold: u32,
    pub boost: f32,
    /// Minus infinity is passed in, because WGSL has no literal for it.
    pub minus_infinity: f32,
    #[cube(comptime)]
    pub on: Switches,
}

/// What the options need to know of a query.
#[derive(CubeType)]
pub struct Facts {
    /// The two halves of its hash for dropout.
    low: u32,
    high: u32,
    slope: f32,
    place: i32,
    /// Where its rows of the bias and the dense mask start.
    bias: usize,
    visible: usize,
    /// The same in the gradient of the bias.
    pub grad_bias: usize,
}

#[cube]
impl<B: Float, V: Int> Scoring<B, V> {
    fn fact(&self, at: usize, #[comptime] needed: bool) -> u32 {
        let mut word = 0u32;
        if comptime!(needed) {
            word = self.facts[at];
        }
        word
    }

    pub fn facts(&self, row: usize) -> Facts {
        let on = comptime!(self.on);
        let at = row * FACTS;
        Facts {
            low: self.fact(at, on.dropout),
            high: self.fact(at + 1, on.dropout),
            slope: f32::reinterpret(self.fact(at + 2, on.alibi)),
            place: i32::reinterpret(self.fact(at + 3, on.alibi)),
            grad_bias: self.fact(at + 6, on.bias) as usize,
            bias: self.fact(at + 4, on.bias) as usize,
            visible: self.fact(at + 5, on.visible) as usize,
        }
    }

    /// From q·k, the score, which is -inf if the key is hidden; and the softcap's derivative.
    pub fn score(&self, product: f32, in_range: bool, query: &Facts, key: u32) -> (f32, f32) {
        let on = comptime!(self.on);
        let mut score = product * self.scale;
        let mut rate = 1.0f32;
        if comptime!(on.softcap) {
            let squashed = tanh(score / self.softcap);
            score = squashed * self.softcap;
            rate = 1.0 - squashed * squashed;
        }
        if comptime!(on.bias) {
            score += f32::cast_from(self.bias[query.bias + key as usize * self.bias_step]);
        }
        if comptime!(on.alibi) {
            score -= query.slope * f32::abs(f32::cast_from(query.place - key as i32));
        }
        (select(in_range && self.shows(query, key), score, self.minus_infinity), rate)
    }

    /// Whether neither the bias nor the dense mask hides the key.
    pub fn shows(&self, query: &Facts, key: u32) -> bool {
        let mut shows = true;
        if comptime!(self.on.bias) {
            shows =
                !is_hidden(f32::cast_from(self.bias[query.bias + key as usize * self.bias_step]));
        }
        if comptime!(self.on.visible) {
            let flag = self.visible[query.visible + key as usize * self.visible_step];
            shows = shows && u32::cast_from(flag) != 0;
        }
        shows
    }

    /// `value`, or 0 if [`Dropout`] drops this pair.
    pub fn kept(&self, value: f32, query: &Facts, key: u32) -> f32 {
        let mut kept = value;
        if comptime!(self.on.dropout) {
            let mut x = key * comptime!(Dropout::SPREAD);
            x = query.low + (x ^ (x >> 15));
            x = ((x ^ (x >> 16)) * comptime!(Dropout::FACTORS[0])) ^ query.high;
            x = (x ^ (x >> 15)) * comptime!(Dropout::FACTORS[1]);
            kept = select(x < self.threshold, 0.0f32, value);
        }
        kept
    }
}

/// Tests the bits, because a driver may assume that no number is infinite.
#[cube]
pub fn is_hidden(score: f32) -> bool {
    u32::reinterpret(score) == 0xff80_0000u32
}

/// Our own version, because a device's may be far less exact than f32, above all near 0.
#[cube]
fn tanh(x: f32) -> f32 {
    let square = x * x;
    let tail = 2.0f32 / 15.0 + square * (square * (62.0f32 / 2835.0) - 17.0f32 / 315.0);
    let near = x + x * square * (square * tail - 1.0f32 / 3.0);
    let far = 1.0f32 - 2.0f32 / (f32::exp(2.0f32 * select(x > 20.0, 20.0f32, x)) + 1.0f32);
    select(square < 0.09, near, far)
}
