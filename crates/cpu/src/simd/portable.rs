//! One quad in plain Rust, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use siskin_model::Float;

use super::{Codes, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; 4];
type Bytes = [u8; 16];

impl Simd for Portable {
    const LANES: usize = 4;
    const ROOMY: bool = false;
    const SIGNED_BYTES: bool = false;

    type Floats = Floats;
    type Bytes = Bytes;

    operations! {
        fn splat(value: f32) -> Floats { [value; 4] }
        fn add(a: Floats, b: Floats) -> Floats { from_fn(|at| a[at] + b[at]) }
        fn mul(a: Floats, b: Floats) -> Floats { from_fn(|at| a[at] * b[at]) }
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats { from_fn(|at| a[at] * b[at] + c[at]) }
        fn sum(values: Floats) -> f32 { values.iter().sum() }
        @unsafe fn load(float: Float, from: *const u8) -> Floats {
            let array = std::slice::from_raw_parts(from, 4 * float.bytes());
            from_fn(|at| float.get(array, at))
        }
        @unsafe fn store(to: *mut f32, values: Floats) { to.cast::<Floats>().write_unaligned(values) }

        @unsafe fn spread_blocks(from: *const f32) -> Floats { [from.read_unaligned(); 4] }
        @unsafe fn store_quads(to: *mut u8, _stride: usize, values: Floats) { to.cast::<Floats>().write_unaligned(values) }
        fn sum_quads(values: Floats) -> [f32; 4] { values }
        fn widen(float: Float, words: Bytes) -> Floats { from_fn(|lane| float.get(&words[4 * lane..], 0)) }

        fn zero() -> Bytes { [0; 16] }
        @unsafe fn load_bytes(from: *const u8) -> Bytes { from.cast::<Bytes>().read() }
        @unsafe fn store_bytes(to: *mut u8, bytes: Bytes) { to.cast::<Bytes>().write(bytes) }
        @unsafe fn splat_bytes(from: *const u8) -> Bytes { cast([from.cast::<[u8; 4]>().read(); 4]) }
        @unsafe fn load_quads(from: *const u8, _stride: usize) -> Bytes { from.cast::<Bytes>().read() }
        @unsafe fn gather(rows: [*const u8; 4], start: usize, _quads: [usize; 4]) -> Bytes {
            cast(rows.map(|row| row.add(start).cast::<[u8; 4]>().read()))
        }
        fn nibbles(bytes: Bytes) -> [Bytes; 2] { [bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)] }
        fn flip_sign(bytes: Bytes) -> Bytes { bytes.map(|byte| byte ^ 128) }
        fn transpose(rows: &mut [Bytes; MAX_LANES]) {
            let lanes: [[u32; 4]; 4] = from_fn(|row| cast(rows[row]));
            (0..4).for_each(|lane| rows[lane] = cast(lanes.map(|row| row[lane])));
        }

        fn dot(_size: Codes, total: Bytes, codes: Bytes, inputs: Bytes) -> Bytes {
            let product = |at: usize| i32::from(codes[at]) * i32::from(inputs[at].cast_signed());
            let total: [i32; 4] = cast(total);
            cast::<[i32; 4], _>(from_fn(|lane| total[lane] + (0..4).map(|at| product(4 * lane + at)).sum::<i32>()))
        }
        fn finish_dot(_size: Codes, total: Bytes) -> Floats { cast::<_, [i32; 4]>(total).map(|sum| sum as f32) }
        fn fold_dots(_size: Codes, totals: [Bytes; 4]) -> Floats {
            totals.map(|total| cast::<_, [i32; 4]>(total).iter().sum::<i32>() as f32)
        }

        fn prefetch(_address: *const u8) {}
    }
}
