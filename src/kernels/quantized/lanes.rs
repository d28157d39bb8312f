//! The integer operations that quantised kernels are written in. Each lane is 32 bits, and belongs to one output.

use std::ops::{BitAnd, BitOr, Mul, Shl, Shr};

use half::f16;

use crate::kernels::simd::{Plain, Simd};

/// Weights that share a scale, and inputs that are rounded together.
pub const GROUP: usize = 32;
pub const GROUP_WORDS: usize = GROUP / 4;

/// An instruction set's integer operations. It is the only source of its words.
pub trait Lanes: Simd + Sync {
    const COUNT: usize;

    type Word: Copy
        + BitAnd<u32, Output = Self::Word>
        + BitOr<Output = Self::Word>
        + Shl<usize, Output = Self::Word>
        + Shr<usize, Output = Self::Word>;
    type Float: Copy + Mul<Output = Self::Float>;

    fn word(self, value: u32) -> Self::Word;
    fn float(self, value: f32) -> Self::Float;

    /// These read or write the first [`Self::COUNT`] elements.
    fn load_word(self, values: &[u32]) -> Self::Word;
    fn load_half(self, values: &[f16]) -> Self::Float;
    fn load_float(self, values: &[f32]) -> Self::Float;
    fn store_float(self, value: Self::Float, out: &mut [f32]);

    /// Multiplies four unsigned bytes by four signed ones, and adds neighbours, into two `i16`s. The sums must fit.
    fn multiply_bytes(self, unsigned: Self::Word, signed: Self::Word) -> Self::Word;
    /// Adds [`Self::multiply_bytes`] to a pair of `i16`s, wrapping.
    fn add_byte_products(self, sums: Self::Word, unsigned: Self::Word, signed: Self::Word) -> Self::Word;
    /// Multiplies two pairs of `i16`s, and adds the products into an `i32`.
    fn multiply_shorts(self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// Widens the byte at `index`, which is signed, into both `i16`s.
    fn byte_to_shorts(self, word: Self::Word, index: usize) -> Self::Word;
    fn add(self, a: Self::Word, b: Self::Word) -> Self::Word;

    /// From an `i32`.
    fn to_float(self, word: Self::Word) -> Self::Float;
    /// `a * b + addend`, rounded once.
    fn mul_add(self, a: Self::Float, b: Self::Float, addend: Self::Float) -> Self::Float;

    /// NaN if any is.
    fn largest_magnitude(self, values: &[f32; GROUP]) -> f32;
    /// Each `value * factor`, to the nearest integer, with ties to even. They must fit, or else be NaN.
    fn round(self, values: &[f32; GROUP], factor: f32) -> [i8; GROUP];
    /// For each half of `codes`, the two sums that [`Self::add_byte_products`] would reach with weights of 1.
    fn sum_halves(self, codes: &[i8; GROUP]) -> [[i16; 2]; 2];
}

pub fn shorts(word: u32) -> [i16; 2] {
    [word as i16, (word >> 16) as i16]
}

#[inline(always)]
pub const fn from_shorts([low, high]: [i16; 2]) -> u32 {
    low as u16 as u32 | (high as u16 as u32) << 16
}

/// One lane in ordinary Rust: the definition of what every instruction set must compute.
impl Lanes for Plain {
    const COUNT: usize = 1;

    type Word = u32;
    type Float = f32;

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

    fn multiply_shorts(self, a: u32, b: u32) -> u32 {
        let [low, high] = [0, 1].map(|at| i32::from(shorts(a)[at]) * i32::from(shorts(b)[at]));
        (low + high) as u32
    }

    fn byte_to_shorts(self, word: u32, index: usize) -> u32 {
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
