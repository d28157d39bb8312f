//! The vector operations that kernels are written in, and the choice of instruction set.
//!
//! A vector has [`LANES`] lanes on every machine, however many registers that takes, so memory layouts and
//! rounding are the same everywhere.
//!
//! Code gets an instruction set's features by being inlined into [`Simd::enter`]. So every function and
//! closure that touches a vector is `#[inline(always)]`: without that it is correct but many times slower.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod plain;

use std::ops::{Add, Div, Mul, Sub};

use half::{bf16, f16};

#[cfg(target_arch = "x86_64")]
pub use avx2::Avx2;
#[cfg(target_arch = "x86_64")]
pub use avx512::Avx512;
pub use plain::Plain;

pub const LANES: usize = 16;

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Isa {
    /// Ordinary Rust: the reference for the others, and not fast.
    Plain,
    #[cfg(target_arch = "x86_64")]
    Avx2(Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(Avx512),
}

impl Isa {
    /// All that this CPU has, the fastest last.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            Some(Self::Plain),
            #[cfg(target_arch = "x86_64")]
            Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "x86_64")]
            Avx512::detect().map(Self::Avx512),
        ]
        .into_iter()
        .flatten()
    }

    pub fn best() -> Self {
        Self::available().last().unwrap_or(Self::Plain)
    }
}

/// Evaluates `$body` with `$simd` bound to the [`Simd`] of `$isa`, and compiled for it.
macro_rules! dispatch {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            $crate::kernels::Isa::Plain => {
                let $simd = $crate::kernels::simd::Plain;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::Isa::Avx2($simd) => $crate::kernels::simd::Simd::enter(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::kernels::Isa::Avx512($simd) => $crate::kernels::simd::Simd::enter(
                $simd,
                #[inline(always)]
                || $body,
            ),
        }
    };
}
pub(super) use dispatch;

/// Proof that the CPU has an instruction set, and the only source of its vectors.
pub trait Simd: Copy {
    type Vector: Vector;

    /// The most rows whose sums fit in registers.
    const TILE_ROWS: usize;

    /// Calls `body` from a function of its own that is compiled for this instruction set.
    fn enter<T>(self, body: impl FnOnce() -> T) -> T;

    /// Runs `work` in the register tile that suits `rows`, which is 1 to [`Self::TILE_ROWS`].
    fn tile(self, rows: usize, work: impl Tiled);

    fn splat(self, value: f32) -> Self::Vector;
    fn load(self, values: &[f32; LANES]) -> Self::Vector;
    fn load_f16(self, values: &[f16; LANES]) -> Self::Vector;
    /// Lane `i` is at [`bf16_index`]`(i)`.
    fn load_bf16(self, values: &[bf16; LANES]) -> Self::Vector;

    /// Hints that `address`, which need not be valid, will be read soon. It aims for the L2 cache,
    /// since kernels fetch further ahead than L1 holds.
    fn prefetch(self, address: *const u8);

    /// Loads up to [`LANES`] values, and `padding` into the other lanes.
    #[inline(always)]
    fn load_padded(self, values: &[f32], padding: f32) -> Self::Vector {
        if let Some(whole) = values.first_chunk() {
            return self.load(whole);
        }
        let mut lanes = [padding; LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }
}

/// Where a stored bf16 vector keeps `lane`. Each 32-bit word holds lanes `i` and `i + 8`, so that one shift
/// and one mask widen all sixteen.
pub const fn bf16_index(lane: usize) -> usize {
    lane % (LANES / 2) * 2 + lane / (LANES / 2)
}

/// Work on `ROWS` rows at once that takes its panels `PANELS` at a time.
pub trait Tiled {
    fn run<S: Simd, const ROWS: usize, const PANELS: usize>(self, simd: S);
}

/// [`LANES`] floats. Every operation rounds as IEEE 754 says, lane by lane.
pub trait Vector:
    Copy + Add<Output = Self> + Sub<Output = Self> + Mul<Output = Self> + Div<Output = Self>
{
    /// `self * factor + addend`, rounded once.
    fn mul_add(self, factor: Self, addend: Self) -> Self;
    /// `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// Shifts each lane's lowest bits into the place of its exponent.
    fn low_bits_as_exponent(self) -> Self;
    fn to_array(self) -> [f32; LANES];
    fn to_f16(self) -> [f16; LANES];

    /// Stores as many lanes as `out` has room for.
    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        match out.first_chunk_mut() {
            Some(whole) => *whole = self.to_array(),
            None => out.copy_from_slice(&self.to_array()[..out.len()]),
        }
    }

    /// Combines the lanes pairwise, in a fixed tree.
    #[inline(always)]
    fn reduce(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.to_array();
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
        lanes[0]
    }
}
