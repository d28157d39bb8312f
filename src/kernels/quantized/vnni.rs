//! Sixteen lanes in a 512-bit register, where one instruction adds four products to each.

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{BitAnd, BitOr, Mul, Shl, Shr};

use half::f16;

use super::lanes::{GROUP, Lanes, intrinsics};
use crate::kernels::simd::Avx512;

/// Exists only on a CPU that has the VNNI extension, and all that [`Avx512`] needs.
#[derive(Clone, Copy)]
pub struct Vnni(Avx512);

/// Made only by a [`Vnni`], so it carries the same proof.
#[derive(Clone, Copy)]
pub struct Word(__m512i);

/// As for [`Word`].
#[derive(Clone, Copy)]
pub struct Float(__m512);

impl Vnni {
    pub fn detect(avx512: Avx512) -> Option<Self> {
        is_x86_feature_detected!("avx512vnni").then_some(Self(avx512))
    }
}

impl Lanes for Vnni {
    const COUNT: usize = 16;
    const HAS_WIDE_SUMS: bool = true;

    type Simd = Avx512;
    type Word = Word;
    type Float = Float;

    #[inline(always)]
    fn simd(self) -> Avx512 {
        self.0
    }

    #[inline(always)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512dq,avx512bw,avx512vnni")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: `self` proves the features.
        unsafe { enabled(body) }
    }

    intrinsics! {
        fn word(self, value: u32) -> Word { Word(_mm512_set1_epi32(value as i32)) }
        fn float(self, value: f32) -> Float { Float(_mm512_set1_ps(value)) }
        fn finish_sum(self, sums: Word, multiplier: Word) -> Word { Word(_mm512_mullo_epi32(sums.0, multiplier.0)) }
        fn multiplier_at(self, word: Word, index: usize) -> Word {
            Word(_mm512_srai_epi32::<24>((word << (24 - 8 * index)).0))
        }
        fn add(self, a: Word, b: Word) -> Word { Word(_mm512_add_epi32(a.0, b.0)) }
        fn to_float(self, word: Word) -> Float { Float(_mm512_cvtepi32_ps(word.0)) }
        fn mul_add(self, a: Float, b: Float, addend: Float) -> Float { Float(_mm512_fmadd_ps(a.0, b.0, addend.0)) }
    }

    #[inline(always)]
    fn multiply_bytes(self, unsigned: Word, signed: Word) -> Word {
        self.add_byte_products(self.word(0), unsigned, signed)
    }

    #[inline(always)]
    fn add_byte_products(self, sums: Word, unsigned: Word, signed: Word) -> Word {
        /// In assembly for the same reason as with AVX2.
        #[inline]
        #[target_feature(enable = "avx512f,avx512vnni")]
        fn in_order(mut sums: __m512i, unsigned: __m512i, signed: __m512i) -> __m512i {
            // SAFETY: the instruction is VNNI's, and touches only these registers.
            unsafe {
                asm!(
                    "vpdpbusd {sums}, {unsigned}, {signed}",
                    sums = inout(zmm_reg) sums,
                    unsigned = in(zmm_reg) unsigned,
                    signed = in(zmm_reg) signed,
                    options(nostack, preserves_flags),
                );
            }
            sums
        }
        // SAFETY: `self` proves the features.
        Word(unsafe { in_order(sums.0, unsigned.0, signed.0) })
    }

    #[inline(always)]
    fn load_word(self, values: &[u32]) -> Word {
        // SAFETY: `self` proves the features, and the load reads exactly the slice.
        Word(unsafe { _mm512_loadu_si512(values[..16].as_ptr().cast()) })
    }

    #[inline(always)]
    fn load_half(self, values: &[f16]) -> Float {
        // SAFETY: as above.
        Float(unsafe { _mm512_cvtph_ps(_mm256_loadu_si256(values[..16].as_ptr().cast())) })
    }

    #[inline(always)]
    fn load_float(self, values: &[f32]) -> Float {
        // SAFETY: as above.
        Float(unsafe { _mm512_loadu_ps(values[..16].as_ptr()) })
    }

    #[inline(always)]
    fn store_float(self, value: Float, out: &mut [f32]) {
        // SAFETY: `self` proves the features, and the store writes exactly the slice.
        unsafe { _mm512_storeu_ps(out[..16].as_mut_ptr(), value.0) }
    }

    #[inline(always)]
    fn largest_magnitude(self, values: &[f32; GROUP]) -> f32 {
        self.0.narrow().largest_magnitude(values)
    }

    #[inline(always)]
    fn round(self, values: &[f32; GROUP], factor: f32) -> [i8; GROUP] {
        self.0.narrow().round(values, factor)
    }

    #[inline(always)]
    fn sum_halves(self, codes: &[i8; GROUP]) -> [[i16; 2]; 2] {
        self.0.narrow().sum_halves(codes)
    }
}

impl BitAnd<u32> for Word {
    type Output = Self;
    intrinsics! { fn bitand(self, mask: u32) -> Self { Self(_mm512_and_si512(self.0, _mm512_set1_epi32(mask as i32))) } }
}

impl BitOr for Word {
    type Output = Self;
    intrinsics! { fn bitor(self, other: Self) -> Self { Self(_mm512_or_si512(self.0, other.0)) } }
}

impl Shl<usize> for Word {
    type Output = Self;
    intrinsics! { fn shl(self, bits: usize) -> Self { Self(_mm512_sllv_epi32(self.0, _mm512_set1_epi32(bits as i32))) } }
}

impl Shr<usize> for Word {
    type Output = Self;
    intrinsics! { fn shr(self, bits: usize) -> Self { Self(_mm512_srlv_epi32(self.0, _mm512_set1_epi32(bits as i32))) } }
}

impl Mul for Float {
    type Output = Self;
    intrinsics! { fn mul(self, other: Self) -> Self { Self(_mm512_mul_ps(self.0, other.0)) } }
}
