//! Eight lanes in a 256-bit register.

use std::arch::asm;
use std::arch::x86_64::*;
use std::mem::transmute;
use std::ops::{BitAnd, BitOr, Mul, Shl, Shr};

use half::f16;

use super::lanes::{GROUP, GROUP_WORDS, Lanes, intrinsics};
use crate::kernels::simd::Avx2;
use crate::kernels::tile::array;

/// Made only by an [`Avx2`], so it carries the same proof.
#[derive(Clone, Copy)]
pub struct Word(__m256i);

/// As for [`Word`].
#[derive(Clone, Copy)]
pub struct Float(__m256);

impl Lanes for Avx2 {
    const COUNT: usize = 8;

    type Simd = Self;
    type Word = Word;
    type Float = Float;

    #[inline(always)]
    fn simd(self) -> Self {
        self
    }

    intrinsics! {
        fn word(self, value: u32) -> Word { Word(_mm256_set1_epi32(value as i32)) }
        fn float(self, value: f32) -> Float { Float(_mm256_set1_ps(value)) }
        fn multiply_bytes(self, unsigned: Word, signed: Word) -> Word { Word(_mm256_maddubs_epi16(unsigned.0, signed.0)) }
        fn finish_sum(self, sums: Word, multiplier: Word) -> Word { Word(_mm256_madd_epi16(sums.0, multiplier.0)) }
        fn add(self, a: Word, b: Word) -> Word { Word(_mm256_add_epi32(a.0, b.0)) }
        fn to_float(self, word: Word) -> Float { Float(_mm256_cvtepi32_ps(word.0)) }
        fn mul_add(self, a: Float, b: Float, addend: Float) -> Float { Float(_mm256_fmadd_ps(a.0, b.0, addend.0)) }
        fn multiplier_at(self, word: Word, index: usize) -> Word {{
            let top = (word >> (8 * index)) << 24;
            Word(_mm256_srai_epi16::<8>((top | top >> 16).0))
        }}
    }

    #[inline(always)]
    fn add_byte_products(self, sums: Word, unsigned: Word, signed: Word) -> Word {
        /// In assembly that may touch memory, so that the compiler keeps a tile's loads and sums in their order. It
        /// would otherwise finish one row before it began the next, or load so far ahead that registers spill.
        #[inline]
        #[target_feature(enable = "avx2")]
        fn in_order(mut sums: __m256i, unsigned: __m256i, signed: __m256i) -> __m256i {
            // SAFETY: the instructions are AVX2's, and touch only these registers.
            unsafe {
                asm!(
                    "vpmaddubsw {signed}, {unsigned}, {signed}",
                    "vpaddw {sums}, {sums}, {signed}",
                    sums = inout(ymm_reg) sums,
                    unsigned = in(ymm_reg) unsigned,
                    signed = inout(ymm_reg) signed => _,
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
        Word(unsafe { _mm256_loadu_si256(values[..8].as_ptr().cast()) })
    }

    #[inline(always)]
    fn load_half(self, values: &[f16]) -> Float {
        // SAFETY: as above.
        Float(unsafe { _mm256_cvtph_ps(_mm_loadu_si128(values[..8].as_ptr().cast())) })
    }

    #[inline(always)]
    fn load_float(self, values: &[f32]) -> Float {
        // SAFETY: as above.
        Float(unsafe { _mm256_loadu_ps(values[..8].as_ptr()) })
    }

    #[inline(always)]
    fn store_float(self, value: Float, out: &mut [f32]) {
        // SAFETY: `self` proves the features, and the store writes exactly the slice.
        unsafe { _mm256_storeu_ps(out[..8].as_mut_ptr(), value.0) }
    }

    #[inline(always)]
    fn largest_magnitude(self, values: &[f32; GROUP]) -> f32 {
        // SAFETY: `self` proves the features, and any bits are integers.
        unsafe {
            // As integers, among which a NaN is the largest.
            let words = transmute::<[f32; GROUP], [Word; 4]>(*values);
            let [a, b, c, d] = array(
                #[inline(always)]
                |at| (words[at] & 0x7fff_ffff).0,
            );
            let eight = _mm256_max_epi32(_mm256_max_epi32(a, b), _mm256_max_epi32(c, d));
            let four = _mm_max_epi32(_mm256_castsi256_si128(eight), _mm256_extracti128_si256::<1>(eight));
            let two = _mm_max_epi32(four, _mm_shuffle_epi32::<0x4e>(four));
            _mm_cvtss_f32(_mm_castsi128_ps(_mm_max_epi32(two, _mm_shuffle_epi32::<0xb1>(two))))
        }
    }

    #[inline(always)]
    fn round(self, values: &[f32; GROUP], factor: f32) -> [i8; GROUP] {
        // SAFETY: as above.
        unsafe {
            let floats = transmute::<[f32; GROUP], [Float; 4]>(*values);
            let [a, b, c, d] = array(
                #[inline(always)]
                |at| _mm256_cvtps_epi32((floats[at] * self.float(factor)).0),
            );
            let bytes = _mm256_packs_epi16(_mm256_packs_epi32(a, b), _mm256_packs_epi32(c, d));
            // Packing keeps to each half of a register.
            transmute(_mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7)))
        }
    }

    #[inline(always)]
    fn sum_halves(self, codes: &[i8; GROUP]) -> [[i16; 2]; 2] {
        // SAFETY: as above.
        unsafe {
            let words = _mm256_maddubs_epi16(_mm256_set1_epi8(1), transmute::<[i8; GROUP], __m256i>(*codes));
            let pairs = _mm256_add_epi16(words, _mm256_shuffle_epi32::<0x4e>(words));
            let halves: [[i16; 2]; GROUP_WORDS] =
                transmute(_mm256_add_epi16(pairs, _mm256_shuffle_epi32::<0xb1>(pairs)));
            [halves[0], halves[GROUP_WORDS / 2]]
        }
    }
}

impl BitAnd<u32> for Word {
    type Output = Self;
    intrinsics! { fn bitand(self, mask: u32) -> Self { Self(_mm256_and_si256(self.0, _mm256_set1_epi32(mask as i32))) } }
}

impl BitOr for Word {
    type Output = Self;
    intrinsics! { fn bitor(self, other: Self) -> Self { Self(_mm256_or_si256(self.0, other.0)) } }
}

impl Shl<usize> for Word {
    type Output = Self;
    intrinsics! { fn shl(self, bits: usize) -> Self { Self(_mm256_sllv_epi32(self.0, _mm256_set1_epi32(bits as i32))) } }
}

impl Shr<usize> for Word {
    type Output = Self;
    intrinsics! { fn shr(self, bits: usize) -> Self { Self(_mm256_srlv_epi32(self.0, _mm256_set1_epi32(bits as i32))) } }
}

impl Mul for Float {
    type Output = Self;
    intrinsics! { fn mul(self, other: Self) -> Self { Self(_mm256_mul_ps(self.0, other.0)) } }
}
