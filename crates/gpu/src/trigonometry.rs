//! The rotations of RoPE, for a device that is fast enough to wait for them.

use std::f64::consts::{FRAC_2_PI, FRAC_PI_2};

/// The system's functions take a tenth of a large card's prefill. This has no call and no branch, so
/// it vectorises, and has the same bits on every machine.
#[inline]
pub fn cos_sin(angle: f32) -> [f32; 2] {
    /// Adding it leaves the nearest integer in the low bits.
    const ROUNDER: f64 = (3u64 << 51) as f64;
    let shifted = f64::from(angle) * FRAC_2_PI + ROUNDER;
    let x = f64::from(angle) - (shifted - ROUNDER) * FRAC_PI_2;
    let series = |divisors: [f64; 5]| {
        divisors.into_iter().fold(1.0, |sum, it| 1.0 - sum * (x * x * it.recip()))
    };
    let cosine = series([90.0, 56.0, 30.0, 12.0, 2.0]) as f32;
    let sine = (x * series([110.0, 72.0, 42.0, 20.0, 6.0])) as f32;
    let quarter = shifted.to_bits() as u32;
    let turned = if quarter & 1 == 0 { [cosine, sine] } else { [-sine, cosine] };
    turned.map(|it| f32::from_bits(it.to_bits() ^ (quarter & 2) << 30))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cosines_and_sines_are_within_a_rounding_at_any_position() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..200_000 {
            let angle = random.u32(..1 << 22) as f32 * 1e-9f32.powf(random.f32());
            let (sine, cosine) = f64::from(angle).sin_cos();
            for (own, exact) in cos_sin(angle).into_iter().zip([cosine, sine]) {
                assert!((f64::from(own) - exact).abs() < 3.2e-8, "{angle}");
            }
        }
        assert_eq!(cos_sin(0.0), [1.0, 0.0]);
    }
}
