//! The operations of a graph that work on one row lane by lane, as plain loops that the compiler vectorizes.

use half::f16;
use half::slice::HalfFloatSliceExt;
use siskin_model::Activation;
use siskin_model::graph::{Connect, Function, Pool, Pooling, Sum, View};

use super::rowwise::{exp, normal_cdf, sigmoid};
use crate::simd::Isa;

/// The lanes that are worked on at a time.
const RUN: usize = 256;

/// `rows` has the row of the value of each of [`Sum::views`].
pub fn map(isa: Isa, sum: &Sum, rows: &[&[f32]], to: View, output: &mut [f32]) {
    isa.vectorize(
        #[inline(always)]
        || {
            let [mut terms, mut others] = [[0.0; RUN]; 2];
            for group in 0..to.groups {
                for (first, totals) in
                    (0..).step_by(RUN).zip(output[to.group(group)].chunks_mut(RUN))
                {
                    let (terms, others) = (&mut terms[..totals.len()], &mut others[..totals.len()]);
                    totals.fill(0.0);
                    for term in 0..sum.terms {
                        fetch(sum.first, rows[0], [term, group, first], terms);
                        apply(sum.function, sum.scale, terms);
                        match sum.second {
                            Some(second) => fetch(second, rows[1], [term, group, first], others),
                            None => others.fill(1.0),
                        }
                        for ((total, term), other) in totals.iter_mut().zip(&*terms).zip(&*others) {
                            *total += term * other;
                        }
                    }
                    match sum.addend {
                        Some(addend) => {
                            fetch(addend, rows[rows.len() - 1], [0, group, first], others)
                        }
                        None => others.fill(0.0),
                    }
                    totals
                        .iter_mut()
                        .zip(others)
                        .for_each(|(total, other)| *total = *other + sum.gain * *total);
                }
            }
        },
    );
}

/// The lanes of one term and group, from the `first` on.
#[inline(always)]
fn fetch(view: View, row: &[f32], [term, group, first]: [usize; 3], lanes: &mut [f32]) {
    let start = view.group(group).start + term * view.step;
    match view.lanes {
        1 => lanes.fill(row[start]),
        _ => lanes.copy_from_slice(&row[start + first..][..lanes.len()]),
    }
}

#[inline(always)]
fn apply(function: Function, scale: f32, lanes: &mut [f32]) {
    let Activation { linear, cubic, .. } = Activation::GELU;
    lanes.iter_mut().for_each(|x| *x *= scale);
    let all = lanes.iter_mut();
    match function {
        Function::Identity => {}
        Function::Sigmoid => all.for_each(|x| *x = sigmoid(*x)),
        Function::Silu => all.for_each(|x| *x *= sigmoid(*x)),
        Function::Gelu => all.for_each(|x| *x *= sigmoid(*x * (linear + cubic * *x * *x))),
        Function::ExactGelu => all.for_each(|x| *x *= normal_cdf(*x)),
        Function::SigmoidOfRoot => all.for_each(|x| {
            let sign = if *x == 0.0 { 0.0 } else { x.signum() };
            *x = sigmoid(sign * x.abs().max(1e-6).sqrt());
        }),
    }
}

/// Adds the entries that are there, each with the number of its tap, to an `output` of zeros.
pub fn pool<'a>(
    isa: Isa,
    pool: &Pool,
    taps: impl Iterator<Item = (usize, &'a [f16])>,
    weights: &[f32],
    output: &mut [f32],
) {
    let lanes = output.len();
    let mut values = vec![0.0; lanes];
    let gated_lanes = if let Pooling::Gated(_) = pool.pooling { lanes } else { 0 };
    let [mut gates, mut peaks, mut totals] =
        [0.0, -1e30, 0.0].map(|start: f32| vec![start; gated_lanes]);
    for (tap, entry) in taps {
        let start = if gated_lanes > 0 { tap / pool.period * lanes } else { 0 };
        entry[start..start + lanes].convert_to_f32_slice(&mut values);
        entry[entry.len() / 2 + start..][..gated_lanes].convert_to_f32_slice(&mut gates);
        isa.vectorize(
            #[inline(always)]
            || {
                let pairs = output.iter_mut().zip(&values);
                match pool.pooling {
                    Pooling::Mean => {
                        pairs.for_each(|(sum, value)| *sum += value / pool.taps as f32)
                    }
                    Pooling::Convolution(_) => {
                        pairs
                            .zip(&weights[tap * lanes..])
                            .for_each(|((sum, value), weight)| *sum += value * weight);
                    }
                    Pooling::Gated(_) => {
                        let scores = gates
                            .iter()
                            .zip(&weights[tap % pool.period * entry.len() / 2 + start..]);
                        for (((sum, value), (gate, bias)), (peak, total)) in
                            pairs.zip(scores).zip(peaks.iter_mut().zip(&mut totals))
                        {
                            let highest = peak.max(gate + bias);
                            let (fade, weight) = (exp(*peak - highest), exp(gate + bias - highest));
                            (*sum, *total, *peak) =
                                (*sum * fade + value * weight, *total * fade + weight, highest);
                        }
                    }
                }
            },
        );
    }
    output.iter_mut().zip(totals).for_each(|(sum, total)| *sum /= total);
}

pub fn connect(
    &Connect { streams, iterations, epsilon, .. }: &Connect,
    scales: &[f32],
    biases: &[f32],
    logits: &mut [f32],
) {
    for (at, (logit, bias)) in logits.iter_mut().zip(biases).enumerate() {
        let part = (at / streams).min(2);
        let x = *logit * scales[part] + bias;
        *logit = [sigmoid(x) + epsilon, 2.0 * sigmoid(x), x][part];
    }
    let Some(square) = logits.get_mut(2 * streams..) else { return };
    for row in square.chunks_exact_mut(streams) {
        let peak = row.iter().copied().fold(f32::MIN, f32::max);
        let total: f32 = row.iter().map(|x| exp(x - peak)).sum();
        row.iter_mut().for_each(|x| *x = exp(*x - peak) / total + epsilon);
    }
    for turn in 1..2 * iterations {
        let [across, along] = if turn % 2 == 1 { [1, streams] } else { [streams, 1] };
        for line in 0..streams {
            let places = || (0..streams).map(|at| line * across + at * along);
            let total = places().map(|at| square[at]).sum::<f32>() + epsilon;
            places().for_each(|at| square[at] /= total);
        }
    }
}
