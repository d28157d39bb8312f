//! AVX2 with FMA and F16C: a vector is two 256-bit registers.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::{LANES, Simd, Tiled, Vector};

/// Exists only on a CPU that has all three extensions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx2(());

/// Made only by an [`Avx2`], so it carries the same proof.
#[derive(Clone, Copy)]
pub struct Pair(__m256, __m256);

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(()))
    }
}

impl Simd for Avx2 {
    type Vector = Pair;

    // Twelve registers of sums, two of weights, one for a row's value and one for the bf16 mask.
    const TILE_ROWS: usize = 6;

    #[inline(always)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn tile(self, rows: usize, work: impl Tiled) {
        // Few rows take several panels, or each FMA would wait for the one before it.
        match rows {
            1 => work.run::<_, 1, 4>(self),
            2 => work.run::<_, 2, 2>(self),
            3 => work.run::<_, 3, 1>(self),
            4 => work.run::<_, 4, 1>(self),
            5 => work.run::<_, 5, 1>(self),
            6 => work.run::<_, 6, 1>(self),
            _ => unreachable!("a tile has 1 to 6 rows"),
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Pair {
        // SAFETY: `self` proves the features.
        let half = unsafe { _mm256_set1_ps(value) };
        Pair(half, half)
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Pair {
        // SAFETY: `self` proves the features, and each load reads half of `values`.
        unsafe { Pair(_mm256_loadu_ps(values.as_ptr()), _mm256_loadu_ps(values.as_ptr().add(8))) }
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Pair {
        let halves = values.as_ptr().cast::<__m128i>();
        // SAFETY: `self` proves the features, and each load reads half of `values`.
        unsafe {
            Pair(_mm256_cvtph_ps(_mm_loadu_si128(halves)), _mm256_cvtph_ps(_mm_loadu_si128(halves.add(1))))
        }
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Pair {
        // SAFETY: `self` proves the features, and the load reads exactly `values`.
        unsafe {
            let words = _mm256_loadu_si256(values.as_ptr().cast());
            let low = _mm256_slli_epi32::<16>(words);
            let high = _mm256_and_si256(words, _mm256_set1_epi32(!0xffff));
            Pair(_mm256_castsi256_ps(low), _mm256_castsi256_ps(high))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, whatever the address.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}

/// Defines a method that applies an intrinsic to both halves.
macro_rules! on_halves {
    ($method:ident($($operand:ident),*) = $intrinsic:ident) => {
        #[inline(always)]
        fn $method(self, $($operand: Self),*) -> Self {
            // SAFETY: a `Pair` proves the features.
            unsafe { Self($intrinsic(self.0, $($operand.0),*), $intrinsic(self.1, $($operand.1),*)) }
        }
    };
}

impl Add for Pair {
    type Output = Self;
    on_halves!(add(other) = _mm256_add_ps);
}

impl Sub for Pair {
    type Output = Self;
    on_halves!(sub(other) = _mm256_sub_ps);
}

impl Mul for Pair {
    type Output = Self;
    on_halves!(mul(other) = _mm256_mul_ps);
}

impl Div for Pair {
    type Output = Self;
    on_halves!(div(other) = _mm256_div_ps);
}

impl Vector for Pair {
    on_halves!(mul_add(factor, addend) = _mm256_fmadd_ps);
    on_halves!(max(other) = _mm256_max_ps);
    on_halves!(min(other) = _mm256_min_ps);

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        // SAFETY: a `Pair` proves the features.
        unsafe {
            Self(
                _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.0))),
                _mm256_castsi256_ps(_mm256_slli_epi32::<23>(_mm256_castps_si256(self.1))),
            )
        }
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        // SAFETY: both types are sixteen floats in order.
        unsafe { transmute([self.0, self.1]) }
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; LANES] {
        const NEAREST: i32 = _MM_FROUND_TO_NEAREST_INT;
        // SAFETY: a `Pair` proves the features, and any 16 bits are an `f16`.
        unsafe { transmute([_mm256_cvtps_ph::<NEAREST>(self.0), _mm256_cvtps_ph::<NEAREST>(self.1)]) }
    }
}
