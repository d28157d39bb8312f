//! The floats in which weights are stored.

use half::{bf16, f16};

use super::simd::{LANES, Simd, bf16_index};

/// A stored number, which widens to `f32` exactly.
pub trait Element: Copy + Into<f32> + Send + Sync {
    /// The little-endian values in `bytes`.
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self>;

    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector;

    /// The index in `values` from which [`Self::widen`] reads `lane`.
    fn index_of(lane: usize) -> usize {
        lane
    }
}

impl Element for f32 {
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self::from_le_bytes)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load(values)
    }
}

impl Element for f16 {
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self::from_le_bytes)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_f16(values)
    }
}

impl Element for bf16 {
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self::from_le_bytes)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_bf16(values)
    }

    fn index_of(lane: usize) -> usize {
        bf16_index(lane)
    }
}
