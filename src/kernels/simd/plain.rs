//! Vectors as arrays: the definition of what every instruction set must compute.

use std::array::from_fn;
use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

use super::{LANES, Simd, Tiled, Vector, bf16_index};

#[derive(Clone, Copy)]
pub struct Plain;

#[derive(Clone, Copy)]
pub struct Lanes([f32; LANES]);

impl Simd for Plain {
    type Vector = Lanes;

    const TILE_ROWS: usize = 1;

    fn enter<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    fn tile(self, _rows: usize, work: impl Tiled) {
        work.run::<_, 1, 1>(self);
    }

    fn splat(self, value: f32) -> Lanes {
        Lanes([value; LANES])
    }

    fn load(self, values: &[f32; LANES]) -> Lanes {
        Lanes(*values)
    }

    fn load_f16(self, values: &[f16; LANES]) -> Lanes {
        Lanes(values.map(f16::to_f32))
    }

    fn load_bf16(self, values: &[bf16; LANES]) -> Lanes {
        Lanes(from_fn(|lane| values[bf16_index(lane)].to_f32()))
    }

    fn prefetch(self, _address: *const u8) {}
}

macro_rules! operator {
    ($trait:ident, $method:ident) => {
        impl $trait for Lanes {
            type Output = Self;

            fn $method(self, other: Self) -> Self {
                Self(from_fn(|lane| self.0[lane].$method(other.0[lane])))
            }
        }
    };
}

operator!(Add, add);
operator!(Sub, sub);
operator!(Mul, mul);
operator!(Div, div);

impl Vector for Lanes {
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(from_fn(|lane| self.0[lane].mul_add(factor.0[lane], addend.0[lane])))
    }

    fn max(self, other: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] > other.0[lane] { self.0[lane] } else { other.0[lane] }))
    }

    fn min(self, other: Self) -> Self {
        Self(from_fn(|lane| if self.0[lane] < other.0[lane] { self.0[lane] } else { other.0[lane] }))
    }

    fn low_bits_as_exponent(self) -> Self {
        Self(self.0.map(|lane| f32::from_bits(lane.to_bits() << 23)))
    }

    fn to_array(self) -> [f32; LANES] {
        self.0
    }

    fn to_f16(self) -> [f16; LANES] {
        self.0.map(f16::from_f32)
    }
}
