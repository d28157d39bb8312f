//! The integer operations that quantised kernels are written in. Each lane is 32 bits, and belongs to one output.

use std::ops::{BitAnd, BitOr, Mul, Shl, Shr};

use half::f16;

/// Proof that the CPU has an instruction set, and the only source of its words.
pub trait Lanes: Copy {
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
    /// Adds two pairs of `i16`s, wrapping.
    fn add_shorts(self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// Multiplies two pairs of `i16`s, and adds the products into an `i32`.
    fn multiply_shorts(self, a: Self::Word, b: Self::Word) -> Self::Word;
    /// Widens the byte at `index`, which is signed, into both `i16`s.
    fn byte_to_shorts(self, word: Self::Word, index: usize) -> Self::Word;
    fn add(self, a: Self::Word, b: Self::Word) -> Self::Word;

    /// From an `i32`.
    fn to_float(self, word: Self::Word) -> Self::Float;
    /// `a * b + addend`, rounded once.
    fn mul_add(self, a: Self::Float, b: Self::Float, addend: Self::Float) -> Self::Float;
}

/// One lane in ordinary Rust: the definition of what every instruction set must compute.
#[derive(Clone, Copy)]
pub struct Scalar;

pub fn shorts(word: u32) -> [i16; 2] {
    [word as i16, (word >> 16) as i16]
}

#[inline(always)]
pub const fn from_shorts([low, high]: [i16; 2]) -> u32 {
    low as u16 as u32 | (high as u16 as u32) << 16
}

impl Lanes for Scalar {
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

    fn add_shorts(self, a: u32, b: u32) -> u32 {
        from_shorts([0, 1].map(|at| shorts(a)[at].wrapping_add(shorts(b)[at])))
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
}
