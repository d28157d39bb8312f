//! The precisions in which weights are stored.

use half::{bf16, f16};

use super::simd::{LANES, Simd, bf16_index};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WeightType {
    F32,
    F16,
    Bf16,
}

impl WeightType {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Widens little-endian values of this type.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        match self {
            Self::F32 => f32::decode(bytes).collect(),
            Self::F16 => f16::decode(bytes).map(f32::from).collect(),
            Self::Bf16 => bf16::decode(bytes).map(f32::from).collect(),
        }
    }
}

/// A stored number, which widens to `f32` exactly.
///
/// # Safety
///
/// Zeroed memory must be a valid value.
pub unsafe trait Element: Copy + Into<f32> + Send + Sync {
    /// The little-endian values in `bytes`.
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self>;

    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector;

    /// The index in `values` from which [`Self::widen`] reads `lane`.
    fn index_of(lane: usize) -> usize {
        lane
    }
}

// SAFETY: zero bits are 0.0.
unsafe impl Element for f32 {
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self::from_le_bytes)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load(values)
    }
}

// SAFETY: zero bits are 0.0.
unsafe impl Element for f16 {
    fn decode(bytes: &[u8]) -> impl Iterator<Item = Self> {
        bytes.as_chunks().0.iter().copied().map(Self::from_le_bytes)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, values: &[Self; LANES]) -> S::Vector {
        simd.load_f16(values)
    }
}

// SAFETY: zero bits are 0.0.
unsafe impl Element for bf16 {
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
