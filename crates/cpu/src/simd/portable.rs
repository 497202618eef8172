//! One quad in plain Rust, for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use siskin_model::Float;

use super::{Codes, MAX_LANES, Simd};

#[derive(Clone, Copy)]
pub struct Portable;

type Floats = [f32; 4];
type Bytes = [u8; 16];

fn words(bytes: Bytes) -> [u32; 4] {
    cast(bytes)
}

fn transposed(rows: &[Bytes]) -> [Bytes; 4] {
    from_fn(|lane| cast::<[u32; 4], _>(from_fn(|row| words(rows[row])[lane])))
}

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
        @unsafe fn load_quads(from: *const u8, quads: [usize; 4]) -> Bytes { from.add(quads[0]).cast::<Bytes>().read() }
        @unsafe fn gather(rows: [*const u8; 4], start: usize, _quads: [usize; 4]) -> Bytes {
            cast(rows.map(|row| row.add(start).cast::<[u8; 4]>().read()))
        }
        fn splat_word(word: u32) -> Bytes { cast([word; 4]) }
        fn and(a: Bytes, b: Bytes) -> Bytes { from_fn(|at| a[at] & b[at]) }
        fn or(a: Bytes, b: Bytes) -> Bytes { from_fn(|at| a[at] | b[at]) }
        fn xor(a: Bytes, b: Bytes) -> Bytes { from_fn(|at| a[at] ^ b[at]) }
        fn shift_down(bytes: Bytes, counts: Bytes) -> Bytes {
            cast::<[u32; 4], _>(from_fn(|lane| words(bytes)[lane] >> words(counts)[lane]))
        }
        fn shift_up(bytes: Bytes, count: u32) -> Bytes { cast(words(bytes).map(|word| word << count)) }
        fn look_up(table: Bytes, indices: Bytes) -> Bytes { indices.map(|index| table[usize::from(index % 16)]) }
        fn flag_where(codes: Bytes, flag: u8, bytes: Bytes, masks: Bytes) -> Bytes {
            from_fn(|at| if bytes[at] & masks[at] == 0 { codes[at] } else { codes[at] | flag })
        }
        fn transpose_quads(rows: [Bytes; 4]) -> [Bytes; 4] { transposed(&rows) }
        fn transpose(rows: &mut [Bytes; MAX_LANES]) { [rows[0], rows[1], rows[2], rows[3]] = transposed(rows) }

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
