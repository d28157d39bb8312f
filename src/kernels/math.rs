//! Functions of vectors, and reductions of slices, built on the operations in `simd`.

use std::f32::consts::{FRAC_2_SQRT_PI, LOG2_E, SQRT_2};

use super::simd::{LANES, Simd, Vector};

/// `e^x` to about two units in the last place; exactly 0 below -88, and infinite above 88.4.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Adding this rounds to an integer, and leaves it in the low bits with an exponent's bias.
    const ROUND: f32 = 1.5 * (1 << 23) as f32 + 127.0;
    // ln 2 in two parts; the first is short, so that its product with the integer is exact.
    const LN_2: [f32; 2] = [355.0 / 512.0, (std::f64::consts::LN_2 - 355.0 / 512.0) as f32];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];

    // e^x = 2^n * e^r, where |r| <= ln 2 / 2.
    let x = simd.splat(89.0).min(simd.splat(-88.0).max(x));
    let biased = x.mul_add(simd.splat(LOG2_E), simd.splat(ROUND));
    let n = biased - simd.splat(ROUND);
    let r = n.mul_add(simd.splat(-LN_2[1]), n.mul_add(simd.splat(-LN_2[0]), x));
    let mut series = simd.splat(TAYLOR[0]);
    for &coefficient in &TAYLOR[1..] {
        series = series.mul_add(r, simd.splat(coefficient));
    }
    series * biased.low_bits_as_exponent()
}

#[inline(always)]
pub fn silu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    x / (simd.splat(1.0) + exp(simd, simd.splat(0.0) - x))
}

/// GELU's tanh approximation, using `(1 + tanh u) / 2 = 1 / (1 + e^(-2u))`.
#[inline(always)]
pub fn gelu_tanh<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    const SCALE: f32 = -SQRT_2 * FRAC_2_SQRT_PI;
    let exponent = x * (x * x).mul_add(simd.splat(SCALE * 0.044715), simd.splat(SCALE));
    x / (simd.splat(1.0) + exp(simd, exponent))
}

/// Replaces each value with `cap * tanh(value * scale / cap)`, using `tanh u = 1 - 2 / (1 + e^(2u))`.
#[inline(always)]
pub fn soft_cap_in_place<S: Simd>(simd: S, values: &mut [f32], scale: f32, cap: f32) {
    let (slope, one) = (simd.splat(2.0 * scale / cap), simd.splat(1.0));
    for lanes in values.chunks_mut(LANES) {
        let power = exp(simd, simd.load_padded(lanes, 0.0) * slope);
        (simd.splat(cap) - simd.splat(2.0 * cap) / (one + power)).store(lanes);
    }
}

/// GELU by the error function, as `max(x, 0) - |x| * erfc(|x| / √2) / 2`.
#[inline(always)]
pub fn gelu<S: Simd>(simd: S, x: S::Vector) -> S::Vector {
    // Formula 7.1.26 of Abramowitz and Stegun gives erfc to within 1.5e-7.
    const SLOPE: f32 = 0.327_591_1 / SQRT_2;
    const SERIES: [f32; 5] = [1.061_405_4, -1.453_152_1, 1.421_413_8, -0.284_496_72, 0.254_829_6];

    let (zero, one) = (simd.splat(0.0), simd.splat(1.0));
    let size = x.max(zero - x);
    let t = one / size.mul_add(simd.splat(SLOPE), one);
    let mut series = zero;
    for &coefficient in &SERIES {
        series = (series + simd.splat(coefficient)) * t;
    }
    let less_half = size * simd.splat(-0.5);
    (less_half * series).mul_add(exp(simd, less_half * size), zero.max(x))
}

/// The largest value that isn't NaN, or minus infinity.
#[inline(always)]
pub fn max<S: Simd>(simd: S, values: &[f32]) -> f32 {
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut largest = simd.load_padded(rest, f32::NEG_INFINITY).max(simd.splat(f32::NEG_INFINITY));
    for lanes in whole {
        largest = simd.load(lanes).max(largest);
    }
    largest.reduce(|a, b| if a > b { a } else { b })
}

/// Replaces each value with `e^((value - shift) * scale)` and returns their sum. `scale` is positive.
#[inline(always)]
pub fn exp_in_place<S: Simd>(simd: S, values: &mut [f32], shift: f32, scale: f32) -> f32 {
    let (shift, scale) = (simd.splat(shift), simd.splat(scale));
    let (whole, rest) = values.as_chunks_mut::<LANES>();
    let mut sums = simd.splat(0.0);
    for lanes in whole {
        let powers = exp(simd, (simd.load(lanes) - shift) * scale);
        *lanes = powers.to_array();
        sums = sums + powers;
    }
    if !rest.is_empty() {
        let powers = exp(simd, (simd.load_padded(rest, f32::NEG_INFINITY) - shift) * scale);
        powers.store(rest);
        sums = sums + powers;
    }
    sums.reduce(|a, b| a + b)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::Isa;
    use crate::kernels::simd::dispatch;

    fn exp_of(x: f32) -> f32 {
        dispatch!(Isa::best(), |simd| exp(simd, simd.splat(x)).to_array()[0])
    }

    #[test]
    fn exp_is_accurate_over_its_range() {
        for x in (-8700..8800).map(|hundredths| hundredths as f32 / 100.0) {
            let error = f64::from(exp_of(x)) / f64::from(x).exp() - 1.0;
            assert!(error.abs() < 3e-7, "e^{x} is off by {error}");
        }
    }

    #[test]
    fn exp_saturates_and_keeps_nan() {
        assert_eq!([f32::NEG_INFINITY, -100.0, 0.0, 100.0].map(exp_of), [0.0, 0.0, 1.0, f32::INFINITY]);
        assert!(exp_of(f32::NAN).is_nan());
    }
}
