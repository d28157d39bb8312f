//! AVX-512: a vector is one register.

use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::{Avx2, LANES, Simd, Tiled, Vector, bf16_index};

/// Exists only on a CPU that has the F, DQ and BW extensions, and all that [`Avx2`] needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Avx512(Avx2);

/// Made only by an [`Avx512`], so it carries the same proof.
#[derive(Clone, Copy)]
pub struct Register(__m512);

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512bw");
        Avx2::detect().filter(|_| present).map(Self)
    }

    pub fn narrow(self) -> Avx2 {
        self.0
    }
}

impl Simd for Avx512 {
    type Vector = Register;

    // 24 registers of sums, six of the rows' values and one of weights.
    const TILE_ROWS: usize = 6;

    #[inline(always)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512dq,avx512bw")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn tile(self, rows: usize, work: impl Tiled) {
        match rows {
            1 => work.run::<_, 1, 4>(self),
            2 => work.run::<_, 2, 4>(self),
            3 => work.run::<_, 3, 4>(self),
            4 => work.run::<_, 4, 4>(self),
            5 => work.run::<_, 5, 4>(self),
            6 => work.run::<_, 6, 4>(self),
            _ => unreachable!("a tile has 1 to 6 rows"),
        }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Register {
        // SAFETY: `self` proves the features.
        Register(unsafe { _mm512_set1_ps(value) })
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Register {
        // SAFETY: `self` proves the features, and the load reads exactly `values`.
        Register(unsafe { _mm512_loadu_ps(values.as_ptr()) })
    }

    #[inline(always)]
    fn load_f16(self, values: &[f16; LANES]) -> Register {
        // SAFETY: `self` proves the features, and the load reads exactly `values`.
        Register(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(values.as_ptr().cast())) })
    }

    #[inline(always)]
    fn load_bf16(self, values: &[bf16; LANES]) -> Register {
        // For each lane, two zero bytes and then its value's two. Indices count within 128 bits.
        const SHUFFLE: [[u8; 4]; LANES] = {
            let (mut lanes, mut lane) = ([[0; 4]; LANES], 0);
            while lane < LANES {
                let low = bf16_index(lane) as u8 * 2 % 16;
                lanes[lane] = [0x80, 0x80, low, low + 1];
                lane += 1;
            }
            lanes
        };
        // SAFETY: `self` proves the features, and each load reads exactly its array.
        unsafe {
            let twice = _mm512_broadcast_i64x4(_mm256_loadu_si256(values.as_ptr().cast()));
            let widened = _mm512_shuffle_epi8(twice, _mm512_loadu_si512(SHUFFLE.as_ptr().cast()));
            Register(_mm512_castsi512_ps(widened))
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        self.0.prefetch(address);
    }
}

/// Defines a method that is one intrinsic.
macro_rules! intrinsic {
    ($method:ident($($operand:ident),*) = $intrinsic:ident) => {
        #[inline(always)]
        fn $method(self, $($operand: Self),*) -> Self {
            // SAFETY: a `Register` proves the features.
            Self(unsafe { $intrinsic(self.0, $($operand.0),*) })
        }
    };
}

impl Add for Register {
    type Output = Self;
    intrinsic!(add(other) = _mm512_add_ps);
}

impl Sub for Register {
    type Output = Self;
    intrinsic!(sub(other) = _mm512_sub_ps);
}

impl Mul for Register {
    type Output = Self;
    intrinsic!(mul(other) = _mm512_mul_ps);
}

impl Div for Register {
    type Output = Self;
    intrinsic!(div(other) = _mm512_div_ps);
}

impl Vector for Register {
    intrinsic!(mul_add(factor, addend) = _mm512_fmadd_ps);
    intrinsic!(max(other) = _mm512_max_ps);
    intrinsic!(min(other) = _mm512_min_ps);

    #[inline(always)]
    fn low_bits_as_exponent(self) -> Self {
        // SAFETY: a `Register` proves the features.
        Self(unsafe { _mm512_castsi512_ps(_mm512_slli_epi32::<23>(_mm512_castps_si512(self.0))) })
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        // SAFETY: both types are sixteen floats in order.
        unsafe { transmute(self.0) }
    }

    #[inline(always)]
    fn to_f16(self) -> [f16; LANES] {
        // SAFETY: a `Register` proves the features, and any 16 bits are an `f16`.
        unsafe { transmute(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0)) }
    }
}
