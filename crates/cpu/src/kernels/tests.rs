//! Every kernel, on every instruction set here, against scalar arithmetic in f64.

use std::ops::Range;

use half::f16;
use siskin_engine::Phase;
use siskin_model::testing::{formats, is_close, noise, random_planes};
use siskin_model::{Activation, Float, Format, Heads, Matrix, Pairing};
use siskin_pager::HostSlot;

use super::attend::{Query, attend, combine, partial_width};
use super::matmul::{Matmul, matmul};
use super::recur::{Update, recur};
use super::task::Weights;
use super::{q16, rowwise};
use crate::cache::{KeysAndValues, TILE};
use crate::kernels::q8::{BLOCK, Q8Block};
use crate::machine::{FloatKernel, Machine};
use crate::operand::Operand;
use crate::simd::Isa;
use crate::threads::Threads;

fn machine(isa: Isa, phase: Phase, float_kernel: FloatKernel) -> Machine {
    let (threads, vectors) = (Threads::new(2).unwrap(), Vec::new());
    let orders = [float_kernel != FloatKernel::Q16Gemm; 2];
    Machine { threads, isa, phase, vectors, hidden_size: 0, epsilon: 0.0, float_kernel, orders }
}

/// The values that a kernel for this format takes as its input.
fn as_seen(operand: &Operand, row: u32, format: Format) -> Vec<f32> {
    if format.block() == 1 {
        return operand.values(row).into();
    }
    let rounded = |values: &[f32; BLOCK]| {
        let Q8Block { halves, scale, .. } = super::q8::quantize(values);
        let rounded = bytemuck::cast::<_, [i8; BLOCK]>(halves).map(|code| scale * f32::from(code));
        assert!(rounded.iter().zip(values).all(|(a, b)| (a - b).abs() <= 0.501 * scale));
        rounded
    };
    operand.values(row).as_chunks().0.iter().flat_map(rounded).collect()
}

/// Whether a product is as near as [`q16`] promises. Rounding moves each value by half a step at most,
/// and sums of floats add their usual error.
fn is_close_in_16_bits(result: f32, weights: &[f32], inputs: &[f32]) -> bool {
    let (mut exact, mut bound) = (0.0, 0.0);
    for (weights, inputs) in weights.chunks(q16::BLOCK).zip(inputs.chunks(q16::BLOCK)) {
        let [weight_error, input_error] = [weights, inputs].map(|values| {
            values.iter().map(|&it| f64::from(it).powi(2)).sum::<f64>().sqrt() / 65534.0
        });
        for (&weight, &input) in weights.iter().zip(inputs) {
            let (weight, input) = (f64::from(weight), f64::from(input));
            exact += weight * input;
            bound += (weight.abs() + weight_error) * input_error + input.abs() * weight_error;
            bound += 16.0 * f64::from(f32::EPSILON) * (weight * input).abs();
        }
    }
    (f64::from(result) - exact).abs() <= bound
}

/// Returns the bits of the results.
fn check_product(machine: &Machine, matrix: Matrix, offset: usize) -> Vec<u32> {
    let Matrix { rows, columns, format, .. } = matrix;
    let planes = random_planes(&matrix, offset);
    let planes = planes.map(|plane| [plane, vec![0xff; HostSlot::OVERREAD]].concat());
    let weights = Weights::new(&matrix, planes.each_ref().map(|plane| &plane[offset..]));
    let mut operand = Operand::new(13 * columns).unwrap();
    operand.fill(machine, [13, columns], |row, values| match row {
        // The largest codes everywhere, which is where narrow sums would overflow.
        0 => values.fill(-3.0),
        1 => values.fill(0.0),
        _ => {
            values.copy_from_slice(&noise(row as u64, columns));
            values[row] *= 50.0;
        }
    });
    let product = |inputs: &[u32]| {
        let mut output = vec![f32::NAN; inputs.len() * (rows + 1)];
        matmul(
            machine,
            &operand,
            [Matmul { weights, inputs, output: &mut output, stride: rows + 1 }],
        );
        output
    };

    let inputs = [12, 0, 3, 1, 2, 4, 5, 6, 7, 8, 9, 10, 11];
    let label = format!("{} {:?} {matrix:?}", machine.isa.name(), machine.phase);
    let mut decoded = vec![0.0; columns];
    let is_q16 = machine.float_kernel.quantizes(columns) && format != Format::Float(Float::F32);
    let is_close = if is_q16 { is_close_in_16_bits } else { is_close };
    for (&input, output) in inputs.iter().zip(product(&inputs).chunks(rows + 1)) {
        assert!(output[rows].is_nan(), "{label} wrote past its rows");
        assert_eq!(output[..rows], product(&[input])[..rows], "{label} depends on other inputs");
        let seen = as_seen(&operand, input, format);
        for (row, &result) in output[..rows].iter().enumerate() {
            weights.decode_row(row, &mut decoded);
            assert!(is_close(result, &decoded, &seen), "{label}: row {row}, input {input}");
        }
    }
    product(&inputs).into_iter().map(f32::to_bits).collect()
}

#[test]
fn products_match_the_scalar_decoders_at_real_offsets_with_the_same_bits_in_both_phases() {
    for isa in Isa::available() {
        let machines =
            [Phase::Prefill, Phase::Decode].map(|it| machine(isa, it, FloatKernel::Rows));
        let encoders =
            [FloatKernel::Gemm, FloatKernel::Q16Gemm].map(|it| machine(isa, Phase::Prefill, it));
        for format in formats() {
            // Gemma's widths, and the odd offsets at which its published shards begin.
            let shapes = [
                (37, 704, 64_099),
                (8, 2816, 70_030),
                (65, 2112, 3),
                (3, 64, 1),
                (35, 256, 1),
                (7, 384, 5),
                (5, 32, 2),
                (33, 160, 1),
                (9, 224, 3),
                (34, 96, 1),
                (2, 24, 1),
                (131, 192, 3),
            ];
            for (rows, columns, offset) in shapes {
                if columns % format.block() == 0 {
                    let matrix = Matrix::plain(format, [rows, columns]);
                    let [prefilled, decoded] =
                        machines.each_ref().map(|machine| check_product(machine, matrix, offset));
                    assert!(prefilled == decoded, "{} {matrix:?}", isa.name());
                    if matches!(format, Format::Float(_)) {
                        for encoder in &encoders {
                            check_product(encoder, matrix, offset);
                        }
                    }
                }
            }
        }
    }
}

#[test]
fn products_in_16_bits_do_not_overflow_where_both_sides_are_parallel_and_keep_a_nan() {
    const COLUMNS: usize = 2 * q16::BLOCK;
    let spike = |at: usize| if at < 2 { -60_000.0 } else { 0.0 };
    let rows = [
        [-60_000.0; COLUMNS],
        [1e-7; COLUMNS],
        std::array::from_fn(spike),
        std::array::from_fn(|at| if at == 1 { 1.0 } else { 0.0 }),
        [f32::NAN; COLUMNS],
    ];
    let halves = rows.map(|row| row.map(f16::from_f32));
    let rows = halves.map(|row| row.map(f16::to_f32));
    let matrix = Matrix::plain(Format::Float(Float::F16), [rows.len(), COLUMNS]);
    let bytes = Vec::from_iter(halves.as_flattened().iter().flat_map(|it| it.to_le_bytes()));
    let planes = [&bytes[..], &[], &[]].map(|plane| [plane, &[0; HostSlot::OVERREAD]].concat());
    let weights = Weights::new(&matrix, planes.each_ref().map(Vec::as_slice));
    for isa in Isa::available() {
        let machine = machine(isa, Phase::Prefill, FloatKernel::Q16Gemm);
        let mut operand = Operand::new(5 * COLUMNS).unwrap();
        operand.fill(&machine, [5, COLUMNS], |row, values| values.copy_from_slice(&rows[row]));
        let (inputs, mut output) = (&[0, 1, 2, 3, 4], [0.0; 25]);
        matmul(&machine, &operand, [Matmul { weights, inputs, output: &mut output, stride: 5 }]);
        for (at, result) in output.into_iter().enumerate() {
            let (input, row) = (&rows[at / 5], &rows[at % 5]);
            let is_right = match input[0].is_nan() || row[0].is_nan() {
                true => result.is_nan(),
                false => is_close_in_16_bits(result, row, input),
            };
            assert!(is_right, "{} {at}: {result}", isa.name());
        }
    }
}

#[test]
fn attention_matches_a_plain_softmax_however_it_is_split() {
    let (length, scale) = (3 * TILE + 5, 0.7);
    for (isa, size) in Isa::available()
        .into_iter()
        .flat_map(|isa| [8, 24, 64, 72, 112, 512].map(|size| (isa, size)))
    {
        let heads = Heads { query_heads: 2, kv_heads: 2, size, gated: false };
        let mut cache = KeysAndValues::new(heads, None, length);
        cache.grow(length).unwrap();
        let rounded =
            |seed| Vec::from_iter(noise(seed, size).into_iter().map(|x| f16::from_f32(x).to_f32()));
        let pairs: Vec<_> =
            (0..length as u64).map(|at| (rounded(2 * at), rounded(2 * at + 1))).collect();
        for (position, (key, value)) in pairs.iter().enumerate() {
            cache.tile_mut(position).nth(1).unwrap().write(position, key, value);
        }

        let values = noise(999, 7 * size);
        let visible = [0..1, 0..length, 63..65, 70..130, 128..192, 190..length, 5..180];
        let queries =
            values.chunks(size).zip(visible).map(|(values, visible)| Query { values, visible });
        let queries: Vec<_> = queries.collect();
        let width = partial_width(size);
        let attended = |spans: &[Range<usize>]| {
            let mut partials = vec![f32::NAN; 7 * width];
            attend(isa, &queries, scale, cache.head(1), spans, &mut partials);
            partials
        };
        let spans = [0..1, 1..3, 3..4];
        let (apart, together) = (Vec::from_iter(spans.chunks(1).map(attended)), [attended(&spans)]);
        for (at, query) in queries.iter().enumerate() {
            let sink = (at % 2 == 1).then_some(at as f32);
            let combined = |parts: &[Vec<f32>]| {
                let mut output = vec![f32::NAN; size];
                let parts = parts.iter().map(|partials| &partials[at * width..][..width]);
                combine(isa, parts, sink, &mut output);
                output
            };
            let output = combined(&apart);
            assert_eq!(output, combined(&together), "{} {size} {at}", isa.name());
            let seen = &pairs[query.visible.clone()];
            let score = |key: &[f32]| {
                key.iter().zip(query.values).map(|(&a, &b)| f64::from(a * b * scale)).sum()
            };
            let weights: Vec<_> = seen.iter().map(|(key, _)| f64::exp(score(key))).collect();
            for (lane, &result) in output.iter().enumerate() {
                let sum: f64 =
                    seen.iter().zip(&weights).map(|(pair, w)| f64::from(pair.1[lane]) * w).sum();
                let exact = sum
                    / (weights.iter().sum::<f64>() + sink.map_or(0.0, |it| f64::from(it).exp()));
                assert!((f64::from(result) - exact).abs() < 2e-5, "{} {size} {at}", isa.name());
            }
        }
    }
}

#[test]
fn a_memory_follows_the_delta_rule() {
    const KEY: usize = 24;
    for (isa, lanes) in Isa::available().into_iter().flat_map(|isa| [(isa, 8), (isa, 32)]) {
        let rows = Vec::from_iter((0..9).map(|row| noise(row, 2 * KEY + lanes)));
        let updates = || {
            rows.iter().map(|row| {
                let (query, key, value) = (&row[..KEY], &row[KEY..2 * KEY], &row[2 * KEY..]);
                Update { query, key, value, decay: row[0].abs(), beta: row[1].abs() / 8.0 }
            })
        };
        let mut outputs = vec![f32::NAN; rows.len() * lanes];
        recur(isa, lanes, &mut vec![0.0; KEY * lanes], updates(), &mut outputs);

        let dot = |memory: &[f64], by: &[f32]| {
            memory.iter().zip(by).map(|(a, &b)| a * f64::from(b)).sum::<f64>()
        };
        for lane in 0..lanes {
            let mut memory = [0.0; KEY];
            for (row, Update { query, key, value, decay, beta }) in updates().enumerate() {
                memory = memory.map(|held| held * f64::from(decay));
                let change = f64::from(beta) * (f64::from(value[lane]) - dot(&memory, key));
                memory
                    .iter_mut()
                    .zip(key)
                    .for_each(|(held, &key)| *held += f64::from(key) * change);
                let error = f64::from(outputs[row * lanes + lane]) - dot(&memory, query);
                assert!(error.abs() < 1e-6, "{} {lanes}: {error}", isa.name());
            }
        }
    }
}

#[test]
fn row_kernels_match_their_formulas() {
    let (values, others) = (Vec::from_iter(noise(1, 712).iter().map(|x| 12.0 * x)), noise(2, 712));
    let check = |results: &[f32], exact: &dyn Fn(usize, f64, f64) -> f64| {
        for (at, &result) in results.iter().enumerate() {
            let exact = exact(at, values[at].into(), others[at].into());
            assert!(
                (f64::from(result) - exact).abs() < 5e-6 * exact.abs().max(1.0),
                "{result} {exact}"
            );
        }
    };
    let apply = |change: &dyn Fn(&mut [f32])| {
        let mut results = values.clone();
        change(&mut results);
        results
    };
    for isa in Isa::available() {
        let size = (values.iter().map(|&x| f64::from(x * x)).sum::<f64>() / 712.0 + 0.5).sqrt();
        check(&apply(&|x| rowwise::norm(isa, x, Some(&others), 0.5)), &|_, x, w| x / size * w);
        check(&apply(&|x| rowwise::accumulate(isa, x, &others, 0.25, 3.0)), &|_, x, y| {
            (x + y / 4.0) * 3.0
        });
        check(&apply(&|x| rowwise::softcap(isa, x, 2.0, Some(30.0))), &|_, x, _| {
            30.0 * (x / 15.0).tanh()
        });

        let gated = |activation| {
            apply(&|hidden| {
                rowwise::gate(
                    isa,
                    activation,
                    hidden,
                    values.iter().zip(&others).map(|(&x, &up)| [x, up]),
                )
            })
        };
        let clamped = Activation { linear: 1.702, shift: 1.0, limit: 0.5, ..Activation::SILU };
        check(&gated(clamped), &|_, x, up| {
            x.min(0.5) / (1.0 + (-1.702 * x.min(0.5)).exp()) * (up.clamp(-0.5, 0.5) + 1.0)
        });
        check(&gated(Activation::SILU), &|_, x, up| x / (1.0 + (-x).exp()) * up);
        let inner = |x: f64| (2.0 / std::f64::consts::PI).sqrt() * (x + 0.044715 * x.powi(3));
        check(&gated(Activation::GELU), &|_, x, up| 0.5 * x * (1.0 + inner(x).tanh()) * up);

        let quarter_turns =
            |pairing| apply(&|head| rowwise::rotate(isa, head, pairing, &[[0.0, 1.0]; 3]));
        check(&quarter_turns(Pairing::Halves), &|at, x, _| match at {
            0..3 => (-values[at + 356]).into(),
            356..359 => values[at - 356].into(),
            _ => x,
        });
        check(&quarter_turns(Pairing::Neighbours), &|at, x, _| match at {
            0 | 2 | 4 => (-values[at + 1]).into(),
            1 | 3 | 5 => values[at - 1].into(),
            _ => x,
        });
    }
}
