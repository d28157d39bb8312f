//! The integer operations that quantised kernels are written in. Each lane is 32 bits, and belongs to one output.

use std::ops::{BitAnd, BitOr, Mul, Shl, Shr};

use half::f16;

use crate::kernels::simd::{Plain, Simd};

/// Weights that share a scale, and inputs that are rounded together.
pub const GROUP: usize = 32;
pub const GROUP_WORDS: usize = GROUP / 4;

/// An instruction set's integer operations. It is the only source of its words.
pub trait Lanes: Copy + Sync {
    const COUNT: usize;
    /// Whether a lane's partial sum is one `i32`. Otherwise it is two `i16`s, which wrap.
    const HAS_WIDE_SUMS: bool = false;

    type Simd: Simd;
    type Word: Copy
        + BitAnd<u32, Output = Self::Word>
        + BitOr<Output = Self::Word>
        + Shl<usize, Output = Self::Word>
        + Shr<usize, Output = Self::Word>;
    type Float: Copy + Mul<Output = Self::Float>;

    fn simd(self) -> Self::Simd;

    /// As [`Simd::enter`].
    #[inline(always)]
    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        self.simd().enter(body)
    }

    fn word(self, value: u32) -> Self::Word;
    fn float(self, value: f32) -> Self::Float;

    /// These read or write the first [`Self::COUNT`] elements.
    fn load_word(self, values: &[u32]) -> Self::Word;
    fn load_half(self, values: &[f16]) -> Self::Float;
    fn load_float(self, values: &[f32]) -> Self::Float;
    fn store_float(self, value: Self::Float, out: &mut [f32]);

    /// Multiplies four unsigned bytes by four signed ones, into a partial sum. Two products must fit in an `i16`.
    fn multiply_bytes(self, unsigned: Self::Word, signed: Self::Word) -> Self::Word;
    /// Adds [`Self::multiply_bytes`] to a partial sum.
    fn add_byte_products(self, sums: Self::Word, unsigned: Self::Word, signed: Self::Word) -> Self::Word;
    /// A partial sum times a multiplier, as an `i32`.
    fn finish_sum(self, sums: Self::Word, multiplier: Self::Word) -> Self::Word;
    /// A multiplier from the byte at `index`, which is signed.
    fn multiplier_at(self, word: Self::Word, index: usize) -> Self::Word;

    #[inline(always)]
    fn multiplier(self, value: u8) -> Self::Word {
        self.word(if Self::HAS_WIDE_SUMS { value.into() } else { from_shorts([value.into(); 2]) })
    }

    fn add(self, a: Self::Word, b: Self::Word) -> Self::Word;

    /// From an `i32`.
    fn to_float(self, word: Self::Word) -> Self::Float;
    /// `a * b + addend`, rounded once.
    fn mul_add(self, a: Self::Float, b: Self::Float, addend: Self::Float) -> Self::Float;

    /// NaN if any is.
    fn largest_magnitude(self, values: &[f32; GROUP]) -> f32;
    /// Each `value * factor`, to the nearest integer, with ties to even. They must fit, or else be NaN.
    fn round(self, values: &[f32; GROUP], factor: f32) -> [i8; GROUP];
    /// For each half of `codes`, the partial sum in two `i16`s that weights of 1 would reach.
    fn sum_halves(self, codes: &[i8; GROUP]) -> [[i16; 2]; 2];
}

pub fn shorts(word: u32) -> [i16; 2] {
    [word as i16, (word >> 16) as i16]
}

/// Defines methods whose bodies are intrinsics that touch no memory.
#[cfg(target_arch = "x86_64")]
macro_rules! intrinsics {
    ($(fn $name:ident($this:ident $(, $operand:ident: $type:ty)*) -> $output:ty { $body:expr })*) => {$(
        #[inline(always)]
        fn $name($this $(, $operand: $type)*) -> $output {
            // SAFETY: `self` proves the features.
            unsafe { $body }
        }
    )*};
}
#[cfg(target_arch = "x86_64")]
pub(super) use intrinsics;

#[inline(always)]
pub const fn from_shorts([low, high]: [i16; 2]) -> u32 {
    low as u16 as u32 | (high as u16 as u32) << 16
}

/// One lane in ordinary Rust: the definition of what every instruction set must compute.
impl Lanes for Plain {
    const COUNT: usize = 1;

    type Simd = Self;
    type Word = u32;
    type Float = f32;

    fn simd(self) -> Self {
        self
    }

    fn word(self, value: u32) -> u32 {
        value
    }

    fn float(self, value: f32) -> f32 {
        value
    }

    fn load_word(self, values: &[u32]) -> u32 {
        values[0]
    }

    fn load_half(self, values: &[f16]) -> f32 {
        values[0].to_f32()
    }

    fn load_float(self, values: &[f32]) -> f32 {
        values[0]
    }

    fn store_float(self, value: f32, out: &mut [f32]) {
        out[0] = value;
    }

    fn multiply_bytes(self, unsigned: u32, signed: u32) -> u32 {
        let product =
            |at: usize| i16::from(unsigned.to_le_bytes()[at]) * i16::from(signed.to_le_bytes()[at] as i8);
        from_shorts([product(0) + product(1), product(2) + product(3)])
    }

    fn add_byte_products(self, sums: u32, unsigned: u32, signed: u32) -> u32 {
        let products = shorts(self.multiply_bytes(unsigned, signed));
        from_shorts([0, 1].map(|at| shorts(sums)[at].wrapping_add(products[at])))
    }

    fn finish_sum(self, sums: u32, multiplier: u32) -> u32 {
        let [low, high] = [0, 1].map(|at| i32::from(shorts(sums)[at]) * i32::from(shorts(multiplier)[at]));
        (low + high) as u32
    }

    fn multiplier_at(self, word: u32, index: usize) -> u32 {
        from_shorts([(word.to_le_bytes()[index] as i8).into(); 2])
    }

    fn add(self, a: u32, b: u32) -> u32 {
        a.wrapping_add(b)
    }

    fn to_float(self, word: u32) -> f32 {
        word as i32 as f32
    }

    fn mul_add(self, a: f32, b: f32, addend: f32) -> f32 {
        a.mul_add(b, addend)
    }

    fn largest_magnitude(self, values: &[f32; GROUP]) -> f32 {
        f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())))
    }

    fn round(self, values: &[f32; GROUP], factor: f32) -> [i8; GROUP] {
        values.map(|value| (value * factor).round_ties_even() as i8)
    }

    fn sum_halves(self, codes: &[i8; GROUP]) -> [[i16; 2]; 2] {
        let mut sums = [[0; 2]; 2];
        for (at, &code) in codes.iter().enumerate() {
            sums[at / (GROUP / 2)][at / 2 % 2] += i16::from(code);
        }
        sums
    }
}
