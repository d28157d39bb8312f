//! The noise of docs/manifest.md. It is a stored format: a key must give the same bits in every release.
//!
//! [`exact`] is the definition. The vector path [`estimate`]s normal elements with polynomials, keeps an estimate
//! only when every number within its error bound rounds to the same bits, and asks the definition otherwise.
//! Its loops are plain Rust, which the compiler vectorises once for each instruction set.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_PI_2, LN_2, TAU};

use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};
use parking_lot::Mutex;

use super::{Isa, openmp};
use crate::api::DType;

pub const GAMMA: u64 = 0x9E37_79B9_7F4A_7C15;
/// The shift and the factor of each round of [`mix`].
pub const MIX_ROUNDS: [(u32, u64); 2] = [(30, 0xBF58_476D_1CE4_E5B9), (27, 0x94D0_49BB_1331_11EB)];
pub const MIX_LAST_SHIFT: u32 = 31;

/// Elements that go through each stage together, in the L1 cache.
const BLOCK: usize = 256;
/// One more, for a block that begins in the middle of a pair. Rounded up to whole cache lines.
const BLOCK_PAIRS: usize = BLOCK / 2 + 8;
/// Elements that a thread takes at a time.
const TASK: usize = 32 * BLOCK;
/// Fewer elements than this do not repay waking other threads.
const LEAST_SHARED: usize = 4 * TASK;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distribution {
    Normal,
    Uniform,
}

/// Fills `out`, which is a row of little-endian floats for each of `keys`. A large one is shared among the threads
/// that the caller has given libtorch.
pub fn fill_noise(distribution: Distribution, dtype: DType, keys: &[u64], out: &mut [u8]) {
    Noise { distribution, dtype, isa: Isa::best() }.fill(keys, out);
}

#[derive(Clone, Copy)]
struct Noise {
    distribution: Distribution,
    dtype: DType,
    isa: Isa,
}

impl Noise {
    fn fill(self, keys: &[u64], out: &mut [u8]) {
        assert!(self.dtype.is_float(), "noise is made of floats");
        if out.is_empty() {
            return;
        }
        let size = self.dtype.size();
        assert!(out.len().is_multiple_of(keys.len() * size), "the rows are equal");
        let (width, is_large) = (out.len() / size / keys.len(), out.len() / size >= LEAST_SHARED);
        // Threads take tasks as they go, so one that has lost its core holds up little.
        let tasks = Mutex::new(out.chunks_mut(TASK * size).enumerate());
        let next_task = || tasks.lock().next();
        openmp::share(is_large, |_, _| {
            while let Some((task, mut rest)) = next_task() {
                let (mut row, mut first) = (task * TASK / width, task * TASK % width);
                while !rest.is_empty() {
                    let (piece, later) = rest.split_at_mut(rest.len().min((width - first) * size));
                    self.fill_piece(keys[row], first, piece);
                    (row, first, rest) = (row + 1, 0, later);
                }
            }
        });
    }

    /// Writes one row's elements from `first` on.
    fn fill_piece(self, key: u64, first: usize, out: &mut [u8]) {
        match self.isa {
            _ if self.dtype == DType::F64 => self.scalar(key, first, out),
            Isa::Plain => self.scalar(key, first, out),
            // SAFETY: an `Isa` proves the features.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2(_) => unsafe { self.avx2(key, first, out) },
            // SAFETY: likewise.
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512(_) => unsafe { self.avx512(key, first, out) },
        }
    }

    fn scalar(self, key: u64, first: usize, out: &mut [u8]) {
        let values = (first / 2..).flat_map(|pair| match self.distribution {
            Distribution::Normal => exact(words(key, pair)),
            Distribution::Uniform => words(key, pair).map(|word| fraction(word, uniform_bits(self.dtype))),
        });
        for (element, value) in out.chunks_exact_mut(self.dtype.size()).zip(values.skip(first % 2)) {
            match self.dtype {
                DType::F16 => element.copy_from_slice(&f16::from_f64(value).to_le_bytes()),
                DType::BF16 => element.copy_from_slice(&bf16::from_f64(value).to_le_bytes()),
                DType::F32 => element.copy_from_slice(&(value as f32).to_le_bytes()),
                _ => element.copy_from_slice(&value.to_le_bytes()),
            }
        }
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c")]
    fn avx2(self, key: u64, first: usize, out: &mut [u8]) {
        self.vector(key, first, out);
    }

    #[cfg(target_arch = "x86_64")]
    #[target_feature(enable = "avx2,fma,f16c,avx512f,avx512dq")]
    fn avx512(self, key: u64, first: usize, out: &mut [u8]) {
        self.vector(key, first, out);
    }

    #[inline(always)]
    fn vector(self, key: u64, first: usize, out: &mut [u8]) {
        let size = self.dtype.size();
        let mut pairs = [[0.0; 2]; BLOCK_PAIRS];
        let mut stages = Stages { radius_words: [0; _], angle_words: [0; _], radii: [0.0; _] };
        for (block, out) in out.chunks_mut(BLOCK * size).enumerate() {
            let (first, count) = (first + block * BLOCK, out.len() / size);
            let pairs = &mut pairs[..(first % 2 + count).div_ceil(2)];
            match self.distribution {
                Distribution::Normal => normal(key, first / 2, Narrowing::of(self.dtype), &mut stages, pairs),
                Distribution::Uniform => uniform(key, first / 2, uniform_bits(self.dtype), pairs),
            }
            store(self.dtype, &pairs.as_flattened()[first % 2..][..count], out);
        }
    }
}

/// SplitMix64's finaliser.
#[inline(always)]
pub fn mix(mut word: u64) -> u64 {
    let [first, second] = MIX_ROUNDS;
    word = (word ^ (word >> first.0)).wrapping_mul(first.1);
    word = (word ^ (word >> second.0)).wrapping_mul(second.1);
    word ^ (word >> MIX_LAST_SHIFT)
}

/// The bits in a uniform element: no more than the type holds, or rounding could reach 1.
pub fn uniform_bits(dtype: DType) -> u32 {
    match dtype {
        DType::BF16 => 8,
        DType::F16 => 11,
        DType::F32 => 24,
        _ => 53,
    }
}

/// What is mixed to give an element's random word.
#[inline(always)]
fn counter(key: u64, element: usize) -> u64 {
    key.wrapping_add((element as u64 + 1).wrapping_mul(GAMMA))
}

/// The random words of elements `2 * pair` and `2 * pair + 1`.
fn words(key: u64, pair: usize) -> [u64; 2] {
    [mix(counter(key, 2 * pair)), mix(counter(key, 2 * pair + 1))]
}

fn fraction(word: u64, bits: u32) -> f64 {
    (word >> (64 - bits)) as f64 / (1u64 << bits) as f64
}

/// Box-Muller, by libm's own functions: the system's differ in their last bits.
fn exact([radius_word, angle_word]: [u64; 2]) -> [f64; 2] {
    let radius = (-2.0 * libm::log(1.0 - fraction(radius_word, 53))).sqrt();
    let (sine, cosine) = libm::sincos(TAU * fraction(angle_word, 53));
    [radius * cosine, radius * sine]
}

#[inline(always)]
fn uniform(key: u64, first_pair: usize, bits: u32, pairs: &mut [[f32; 2]]) {
    let (mut next, scale) = (counter(key, 2 * first_pair), 1.0 / (1u32 << bits) as f32);
    for value in pairs.as_flattened_mut() {
        *value = (mix(next) >> (64 - bits)) as i32 as f32 * scale;
        next = next.wrapping_add(GAMMA);
    }
}

/// The first of the two roundings by which `half` takes a float64 to 16 bits, and the only one for float32.
/// It holds the bits of the float64 that count. It never reverses the order of two numbers.
#[derive(Clone, Copy)]
struct Narrowing(u64);

impl Narrowing {
    /// With F16C, which each vector path has, a float16 is rounded from the nearest float32.
    /// A bfloat16 is rounded from the upper half of the float64, which a float32 holds exactly.
    fn of(dtype: DType) -> Self {
        Self(if dtype == DType::BF16 { u64::MAX << 32 } else { u64::MAX })
    }

    #[inline(always)]
    fn apply(self, value: f64) -> f32 {
        f64::from_bits(value.to_bits() & self.0) as f32
    }
}

#[inline(always)]
fn store(dtype: DType, values: &[f32], out: &mut [u8]) {
    match dtype {
        DType::F16 => {
            let halves = &mut [f16::ZERO; BLOCK][..values.len()];
            halves.convert_from_f32_slice(values);
            for (element, half) in out.as_chunks_mut().0.iter_mut().zip(halves) {
                *element = half.to_le_bytes();
            }
        }
        DType::BF16 => {
            for (element, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                // To the nearest, and ties to even.
                let bits = value.to_bits();
                *element = (((bits + 0x7FFF + (bits >> 16 & 1)) >> 16) as u16).to_le_bytes();
            }
        }
        _ => {
            for (element, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                *element = value.to_le_bytes();
            }
        }
    }
}

/// What [`normal`] hands from one stage to the next. In one loop, the CPU could not overlap its rounds.
#[repr(align(64))]
struct Stages {
    radius_words: [u64; BLOCK_PAIRS],
    angle_words: [u64; BLOCK_PAIRS],
    radii: [f64; BLOCK_PAIRS],
}

/// Gives [`exact`]'s values, narrowed.
#[inline(always)]
fn normal(key: u64, first_pair: usize, narrowing: Narrowing, stages: &mut Stages, pairs: &mut [[f32; 2]]) {
    let count = pairs.len();
    let radius_words = &mut stages.radius_words[..count];
    let angle_words = &mut stages.angle_words[..count];
    let radii = &mut stages.radii[..count];
    let mut next = counter(key, 2 * first_pair);
    for index in 0..count {
        (radius_words[index], angle_words[index]) = (mix(next), mix(next.wrapping_add(GAMMA)));
        next = next.wrapping_add(GAMMA.wrapping_mul(2));
    }
    for index in 0..count {
        radii[index] = radius(radius_words[index]);
    }
    let mut any_in_doubt = false;
    for index in 0..count {
        let in_doubt;
        (pairs[index], in_doubt) = estimate(radii[index], angle_words[index], narrowing);
        any_in_doubt |= in_doubt;
    }
    if any_in_doubt {
        for (index, pair) in pairs.iter_mut().enumerate().filter(|(_, pair)| pair[0].is_nan()) {
            *pair = exact([radius_words[index], angle_words[index]]).map(|value| narrowing.apply(value));
        }
    }
}

/// How far an estimate may lie from [`exact`]'s value, as a share of the radius: 2⁻⁴⁰, or 9.1e-13.
///
/// Compare both with the real numbers `r cos t` and `r sin t`. With `ε = 2⁻⁵³ = 1.1e-16`, as shares of `r`:
///
/// | Source | At most |
/// |---|---|
/// | `exact`: its `log` (under an ulp) and root, `TAU` and the product with it (2π · 2ε), its `sincos` (under an ulp), the last product | 19ε |
/// | [`radius`]: half of the logarithm's relative error, and the root's rounding | 1.7e-14 + 12ε |
/// | [`direction`]: the terms left out, the angle's error and rounding | 3.9e-13 + 16ε |
/// | Their product, and adding the margin to it | 2ε |
///
/// The sum is under 4.2e-13, less than half of the bound. So the exact value lies between the estimate less the
/// margin and the estimate plus it. Narrowing keeps order, so if those two narrow to the same bits, it does too.
const TOLERANCE: f64 = 1.0 / (1u64 << 40) as f64;

/// A pair, and whether it is in doubt, in which case its first value is NaN. About one in 2,500 is.
#[inline(always)]
fn estimate(radius: f64, angle_word: u64, narrowing: Narrowing) -> ([f32; 2], bool) {
    // Never zero, so that a radius of zero is in doubt, and its zeros get their signs from the definition.
    let margin = radius.mul_add(TOLERANCE, f64::MIN_POSITIVE);
    let [cosine, sine] = direction(angle_word);
    let (x, y) = (radius * cosine, radius * sine);
    let low = [narrowing.apply(x - margin), narrowing.apply(y - margin)];
    let high = [narrowing.apply(x + margin), narrowing.apply(y + margin)];
    let in_doubt = (low[0].to_bits() ^ high[0].to_bits()) | (low[1].to_bits() ^ high[1].to_bits()) != 0;
    ([if in_doubt { f32::NAN } else { low[0] }, low[1]], in_doubt)
}

/// `1 + u`, where `u` is the top 52 bits of `word` as a fraction. AVX2 cannot convert 64-bit integers.
#[inline(always)]
fn one_plus_fraction(word: u64) -> f64 {
    f64::from_bits(word >> 12 | 1f64.to_bits())
}

/// Whole numbers that are added to this appear in the lowest bits of the sum, and fractions are rounded away.
const WHOLE: f64 = (1u64 << 52) as f64;

/// `sqrt(-2 ln x)`, where `x = 1 - u` is exact, and is split exactly into `2⁻ᵏ m` with `m` between `√½` and `√2`.
///
/// `ln m = 2s (1 + s²/3 + s⁴/5 + ...)`, where `s = (m - 1) / (m + 1)`, so that `s² < 0.0295`. The terms from `s¹⁶/17` on
/// are left out, and add up to less than 3.4e-14 of the whole. Rounding adds under 6ε of it, since `m - 1` is exact
/// and the terms are positive. `|ln m|` is at most half of `ln 2`, so it is no larger than `k ln 2 - ln m`, and `k ln 2`
/// is at most twice that. So the difference has a relative error under 3.4e-14 + 10ε, however near `x` is to 1.
#[inline(always)]
fn radius(word: u64) -> f64 {
    const SERIES: [f64; 8] = [1., 1. / 3., 1. / 5., 1. / 7., 1. / 9., 1. / 11., 1. / 13., 1. / 15.];
    let last_bit = if word & 1 << 11 == 0 { 0.0 } else { f64::EPSILON / 2.0 };
    let x = (2.0 - one_plus_fraction(word) - last_bit).to_bits();
    let k = (FRAC_1_SQRT_2.to_bits() + (1 << 52) - 1 - x) >> 52;
    let m = f64::from_bits(x + (k << 52));
    let k = f64::from_bits(k | WHOLE.to_bits()) - WHOLE;
    let s = (m - 1.0) / (m + 1.0);
    (-4.0 * s).mul_add(polynomial(s * s, SERIES), k * (2.0 * LN_2)).sqrt()
}

/// The cosine and sine of `2π u`, which is split exactly into quarter turns and a rest `a` within `π/4` of zero.
///
/// Taylor's series alternate, so each is off by less than the first term left out: `a¹⁴/14! < 3.9e-13` for the cosine,
/// and `a¹⁵/15! < 2.1e-14` for the sine. Ignoring the last bit of `u` moves the angle by 2πε, and rounding `a` by 2ε.
/// Rounding in the series adds under 6ε.
#[inline(always)]
fn direction(word: u64) -> [f64; 2] {
    const COSINE: [f64; 7] =
        [1., -1. / 2., 1. / 24., -1. / 720., 1. / 40320., -1. / 3628800., 1. / 479001600.];
    const SINE: [f64; 7] =
        [1., -1. / 6., 1. / 120., -1. / 5040., 1. / 362880., -1. / 39916800., 1. / 6227020800.];
    // The whole turn that this adds changes nothing.
    let turns = one_plus_fraction(word);
    let rounded = turns.mul_add(4.0, WHOLE);
    let a = turns.mul_add(4.0, WHOLE - rounded) * FRAC_PI_2;
    let (cosine, sine) = (polynomial(a * a, COSINE), a * polynomial(a * a, SINE));
    let quarters = rounded.to_bits();
    let (x, y) = if quarters & 1 == 0 { (cosine, sine) } else { (-sine, cosine) };
    let half_turn = quarters >> 1 << 63;
    [f64::from_bits(x.to_bits() ^ half_turn), f64::from_bits(y.to_bits() ^ half_turn)]
}

/// `terms[0] + terms[1] x + ...`, by Horner's rule.
#[inline(always)]
fn polynomial<const TERMS: usize>(x: f64, terms: [f64; TERMS]) -> f64 {
    let mut sum = terms[TERMS - 1];
    for index in (0..TERMS - 1).rev() {
        sum = sum.mul_add(x, terms[index]);
    }
    sum
}

#[cfg(test)]
mod tests;
