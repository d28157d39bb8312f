//! Quantised weights packed for products, at their stored size.
//!
//! A panel holds [`LANES`] outputs, block after block. Their blocks are interleaved, a number or a word at a time.

use std::marker::PhantomData;

use half::f16;

use super::formats::{Block, Format, with_format};
use super::lanes::{GROUP, Lanes, shorts};
use crate::kernels::memory::{Arena, Buffer};
use crate::kernels::simd::{LANES, Plain};
use crate::kernels::weight_type::WeightType;

/// The last panel is padded with zeros.
pub struct Panels {
    pub(super) weight_type: WeightType,
    words: Buffer<u32>,
    panel_words: usize,
}

impl Panels {
    pub fn zeroed(arena: &mut Arena, weight_type: WeightType, outputs: usize, inputs: usize) -> Self {
        assert!(inputs.is_multiple_of(weight_type.block_len()));
        let panel_words = LANES * weight_type.bytes(inputs) / size_of::<u32>();
        Self { weight_type, words: arena.take(outputs.div_ceil(LANES) * panel_words), panel_words }
    }

    #[inline(always)]
    pub(super) fn panel(&self, index: usize) -> &[u32] {
        &self.words[index * self.panel_words..][..self.panel_words]
    }

    /// Sets one output's weights from its blocks as a file stores them.
    pub fn set_row(&mut self, output: usize, bytes: &[u8]) {
        assert_eq!(LANES * bytes.len(), self.panel_words * size_of::<u32>());
        let panel = &mut self.words[output / LANES * self.panel_words..][..self.panel_words];
        with_format!(self.weight_type, |F| {
            let stored = bytes.chunks_exact(Layout::<F>::STORED_BYTES);
            for (packed, stored) in panel.chunks_exact_mut(Layout::<F>::WORDS).zip(stored) {
                Layout::<F>::pack(stored, output % LANES, packed);
            }
        });
    }

    /// Adds one output's weights to `sums`.
    pub fn add_row_to(&self, output: usize, sums: &mut [f32]) {
        with_format!(self.weight_type, |F| {
            let blocks = self.panel(output / LANES).chunks_exact(Layout::<F>::WORDS);
            for (packed, sums) in blocks.zip(sums.chunks_exact_mut(F::TYPE.block_len())) {
                Layout::<F>::widen(packed, output % LANES, sums, |sum, weight| *sum += weight);
            }
        });
    }
}

/// Widens blocks as a file stores them.
pub fn decode(weight_type: WeightType, bytes: &[u8]) -> Vec<f32> {
    with_format!(weight_type, |F| {
        let blocks = bytes.chunks_exact(Layout::<F>::STORED_BYTES);
        let mut weights = vec![0.0; blocks.len() * F::TYPE.block_len()];
        let mut packed = [0; Layout::<F>::WORDS];
        for (stored, weights) in blocks.zip(weights.chunks_exact_mut(F::TYPE.block_len())) {
            Layout::<F>::pack(stored, 0, &mut packed);
            Layout::<F>::widen(&packed, 0, weights, |slot, weight| *slot = weight);
        }
        weights
    })
}

/// One block of a panel: its f16 numbers, and then its words.
pub struct Layout<F>(PhantomData<F>);

impl<F: Format> Layout<F> {
    const STORED_BYTES: usize = F::TYPE.bytes(F::TYPE.block_len());
    const HALF_WORDS: usize = F::HALVES * LANES / 2;
    pub const WORDS: usize = Self::HALF_WORDS + F::WORDS * LANES;

    #[inline(always)]
    pub fn block<L: Lanes>(lanes: L, packed: &[u32], first: usize) -> Block<'_, L> {
        let (halves, words) = packed[..Self::WORDS].split_at(Self::HALF_WORDS);
        // SAFETY: these are the same bytes, and any 16 bits are an `f16`.
        let halves = unsafe { std::slice::from_raw_parts(halves.as_ptr().cast(), F::HALVES) };
        Block { lanes, halves, words: words.as_chunks().0, first }
    }

    #[inline(always)]
    fn pack(stored: &[u8], lane: usize, packed: &mut [u32]) {
        let (halves_at, words_at) = if F::HALVES_LAST { (4 * F::WORDS, 0) } else { (0, 2 * F::HALVES) };
        let (halves, words) = packed[..Self::WORDS].split_at_mut(Self::HALF_WORDS);
        // SAFETY: as in `block`.
        let halves: &mut [[f16; LANES]] =
            unsafe { std::slice::from_raw_parts_mut(halves.as_mut_ptr().cast(), F::HALVES) };
        for (lanes, &bytes) in halves.iter_mut().zip(stored[halves_at..].as_chunks().0) {
            lanes[lane] = f16::from_le_bytes(bytes);
        }
        let words = words.as_chunks_mut::<LANES>().0.iter_mut().zip(stored[words_at..].as_chunks().0);
        for (index, (lanes, &bytes)) in words.enumerate() {
            lanes[lane] = F::rearrange(index, u32::from_le_bytes(bytes));
        }
    }

    /// Passes each of one lane's weights to `put`, with its place in `out`.
    #[inline(always)]
    fn widen(packed: &[u32], lane: usize, out: &mut [f32], put: impl Fn(&mut f32, f32)) {
        for (index, out) in out.as_chunks_mut::<GROUP>().0.iter_mut().enumerate() {
            let group = F::unpack(Self::block(Plain, packed, lane), index);
            let scales = group.multipliers.map(|both| group.scale * f32::from(shorts(both)[0]));
            let codes = group.codes.map(u32::to_le_bytes);
            for (at, (&code, slot)) in codes.as_flattened().iter().zip(out).enumerate() {
                put(slot, scales[at / (GROUP / 2)] * f32::from(i16::from(code) - F::CENTER) + group.offset);
            }
        }
    }
}
