//! Work on one row of activations, as plain loops that the compiler vectorizes.

use siskin_model::{Activation, Pairing};

use crate::simd::Isa;

/// Adding this rounds a small float to an integer, which is left in its low bits.
pub const ROUNDER: f32 = 12_582_912.0;

/// `e^x` to two units in the last place, without a branch. It stops at about `e^±87`.
#[inline(always)]
pub fn exp(x: f32) -> f32 {
    let x = x.clamp(-87.0, 87.0);
    let shifted = x * std::f32::consts::LOG2_E + ROUNDER;
    let power = shifted - ROUNDER;
    // The first part of ln 2 is short enough for an exact product.
    let rest = x - power * (355.0 / 512.0) + power * 2.121_944_4e-4;
    let mut series = 1.0 / 720.0;
    for term in [1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0] {
        series = series * rest + term;
    }
    series * f32::from_bits(shifted.to_bits().wrapping_add(127) << 23)
}

/// Combines values in 16 independent lanes, which the compiler may not do for floats by itself.
#[inline(always)]
pub fn reduce(
    values: &[f32],
    start: f32,
    map: impl Fn(f32) -> f32,
    join: impl Fn(f32, f32) -> f32,
) -> f32 {
    let mut lanes = [start; 16];
    let (chunks, rest) = values.as_chunks::<16>();
    for chunk in chunks {
        for lane in 0..16 {
            lanes[lane] = join(lanes[lane], map(chunk[lane]));
        }
    }
    let [all] =
        halve(halve::<4, 2>(halve::<8, 4>(halve::<16, 8>(lanes, &join), &join), &join), &join);
    rest.iter().fold(all, |all, &value| join(all, map(value)))
}

/// Joins the first half of some lanes with the second. As a loop over sizes it would go through memory.
#[inline(always)]
fn halve<const LANES: usize, const HALF: usize>(
    lanes: [f32; LANES],
    join: impl Fn(f32, f32) -> f32,
) -> [f32; HALF] {
    let mut halved = [0.0; HALF];
    for lane in 0..HALF {
        halved[lane] = join(lanes[lane], lanes[lane + HALF]);
    }
    halved
}

/// Applies an RMS norm in place.
pub fn norm(isa: Isa, values: &mut [f32], weights: Option<&[f32]>, epsilon: f32) {
    isa.vectorize(
        #[inline(always)]
        || {
            let squares = reduce(values, 0.0, |value| value * value, |a, b| a + b);
            let scale = (squares / values.len() as f32 + epsilon).sqrt().recip();
            match weights {
                Some(weights) => {
                    values.iter_mut().zip(weights).for_each(|(x, w)| *x = *x * scale * w)
                }
                None => values.iter_mut().for_each(|x| *x *= scale),
            }
        },
    );
}

/// `sum = (sum + weight * values) * scale`.
pub fn accumulate(isa: Isa, sum: &mut [f32], values: &[f32], weight: f32, scale: f32) {
    isa.vectorize(
        #[inline(always)]
        || {
            sum.iter_mut()
                .zip(values)
                .for_each(|(sum, value)| *sum = (*sum + weight * value) * scale)
        },
    );
}

#[inline(always)]
pub fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + exp(-x))
}

/// The standard normal distribution's, within 1e-7 (Abramowitz and Stegun, 7.1.26).
#[inline(always)]
pub fn normal_cdf(x: f32) -> f32 {
    let t = 1.0 / (1.0 + 0.231_641_9 * x.abs());
    let mut series = 0.530_702_7;
    for term in [-0.726_576, 0.710_706_9, -0.142_248_37, 0.127_414_8] {
        series = series * t + term;
    }
    let tail = series * t * exp((-0.5 * x * x).max(-60.0));
    if x < 0.0 { tail } else { 1.0 - tail }
}

/// Multiplies each value by a function of its gate.
pub fn scale_by(isa: Isa, values: &mut [f32], gates: &[f32], function: impl Fn(f32) -> f32) {
    isa.vectorize(
        #[inline(always)]
        || values.iter_mut().zip(gates).for_each(|(value, &gate)| *value *= function(gate)),
    );
}

/// Makes each hidden value from its gate and its up value.
pub fn gate(
    isa: Isa,
    activation: Activation,
    hidden: &mut [f32],
    pairs: impl Iterator<Item = [f32; 2]>,
) {
    let Activation { linear, cubic, shift, limit } = activation;
    // Unlike `min`, this keeps a NaN, which is how the engine learns of damaged weights.
    let cut = |x: f32| if x > limit { limit } else { x };
    isa.vectorize(
        #[inline(always)]
        || {
            for (hidden, [gate, up]) in hidden.iter_mut().zip(pairs) {
                let (x, up) = (cut(gate), -cut(-cut(up)));
                *hidden = x / (1.0 + exp(-x * (linear + cubic * x * x))) * (up + shift);
            }
        },
    );
}

/// Scales logits, and then limits them to `cap` with a tanh.
pub fn softcap(isa: Isa, logits: &mut [f32], scale: f32, cap: Option<f32>) {
    isa.vectorize(
        #[inline(always)]
        || match cap {
            None => logits.iter_mut().for_each(|logit| *logit *= scale),
            Some(cap) => {
                let scale = 2.0 * scale / cap;
                for logit in logits {
                    *logit = cap - 2.0 * cap / (exp(*logit * scale) + 1.0);
                }
            }
        },
    );
}

/// Turns the first pairs of a head, each by its cosine and sine.
pub fn rotate(isa: Isa, head: &mut [f32], pairing: Pairing, rotations: &[[f32; 2]]) {
    isa.vectorize(
        #[inline(always)]
        || match pairing {
            Pairing::Halves => turn_halves(head, rotations),
            Pairing::Quarters => {
                let (first, second) = head.split_at_mut(head.len() / 2);
                turn_halves(first, rotations);
                turn_halves(second, &rotations[rotations.len() / 2..]);
            }
            Pairing::Neighbours => {
                let pairs = head.as_chunks_mut().0.iter_mut();
                pairs.zip(rotations).for_each(|([a, b], by)| turn(a, b, by));
            }
        },
    );
}

#[inline(always)]
fn turn_halves(lanes: &mut [f32], rotations: &[[f32; 2]]) {
    let (first, second) = lanes.split_at_mut(lanes.len() / 2);
    first.iter_mut().zip(second).zip(rotations).for_each(|((a, b), by)| turn(a, b, by));
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, &[cosine, sine]: &[f32; 2]) {
    (*a, *b) = (*a * cosine - *b * sine, *b * cosine + *a * sine);
}
