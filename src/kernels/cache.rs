//! The paged cache of keys and values, in f16, laid out as the panels that attention multiplies by.

use std::io;

use half::f16;

use super::Cpu;
use super::memory::{Buffer, CACHE_LINE_BYTES};
use super::rows::{Rows, SharedSliceMut};
use super::simd::{LANES, Simd, Vector, dispatch};
use super::tile::Panel;

/// A page's keys are one panel, with a token in each lane.
pub const PAGE_TOKENS: usize = LANES;

#[derive(Clone, Copy, Debug)]
pub struct CacheShape {
    pub layers: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
}

/// A page is a block for each layer and head. A block is the keys, `[dimension][token]`, and then the values,
/// `[dimension / LANES][token][dimension % LANES]`. Lengths here count vectors.
impl CacheShape {
    pub fn page_bytes(&self) -> usize {
        self.page_len() * size_of::<[f16; LANES]>()
    }

    fn block_len(&self) -> usize {
        self.head_dim + self.head_dim.div_ceil(LANES) * PAGE_TOKENS
    }

    fn page_len(&self) -> usize {
        // With an even count, one head's blocks in successive pages would compete for a few cache sets.
        ((self.layers * self.kv_heads) | 1) * self.block_len()
    }

    fn block_start(&self, page: u32, layer: usize, head: usize) -> usize {
        page as usize * self.page_len() + (layer * self.kv_heads + head) * self.block_len()
    }
}

/// Where one token's keys and values go.
#[derive(Clone, Copy, Debug)]
pub struct Slot {
    pub page: u32,
    /// Below [`PAGE_TOKENS`].
    pub token: usize,
}

/// Each page is contiguous, and not resident until it or a neighbour is first written.
pub struct KvCache {
    pub(super) shape: CacheShape,
    values: Buffer<f16>,
}

impl KvCache {
    pub fn new(shape: CacheShape, pages: usize) -> io::Result<Self> {
        Ok(Self { shape, values: Buffer::zeroed(pages.saturating_mul(shape.page_len() * LANES))? })
    }

    /// Pages that remain keep their contents. None is copied, or made resident.
    pub fn resize(&mut self, pages: usize) -> io::Result<()> {
        self.values.resize(pages.saturating_mul(self.shape.page_len() * LANES))
    }

    pub(super) fn head(&self, layer: usize, head: usize) -> HeadCache<'_> {
        assert!(layer < self.shape.layers && head < self.shape.kv_heads);
        HeadCache {
            vectors: &self.values.as_chunks().0[self.shape.block_start(0, layer, head)..],
            page_len: self.shape.page_len(),
            head_dim: self.shape.head_dim,
        }
    }

    #[cfg(test)]
    pub fn fill_with_nan(&mut self) {
        self.values.fill(f16::NAN);
    }
}

/// One layer's and head's part of every page.
#[derive(Clone, Copy)]
pub(super) struct HeadCache<'a> {
    vectors: &'a [[f16; LANES]],
    page_len: usize,
    pub head_dim: usize,
}

impl<'a> HeadCache<'a> {
    #[inline(always)]
    pub fn keys(&self, page: u32) -> &'a Panel<f16> {
        &self.vectors[page as usize * self.page_len..][..self.head_dim]
    }

    #[inline(always)]
    pub fn values(&self, page: u32, panel: usize) -> &'a Panel<f16> {
        &self.vectors[page as usize * self.page_len + self.head_dim + panel * PAGE_TOKENS..][..PAGE_TOKENS]
    }

    #[inline(always)]
    pub fn prefetch_values<S: Simd>(&self, simd: S, page: u32) {
        let start = self.values(page, 0).as_ptr().cast::<u8>();
        for line in 0..self.head_dim * PAGE_TOKENS * size_of::<f16>() / CACHE_LINE_BYTES {
            simd.prefetch(start.wrapping_add(line * CACHE_LINE_BYTES));
        }
    }
}

impl Cpu {
    /// Stores each row in its slot. A row ends with the keys of every head and then their values.
    pub fn store_kv(&mut self, cache: &mut KvCache, layer: usize, rows: Rows, slots: &[Slot]) {
        let (isa, shape) = (self.isa, cache.shape);
        let kv_width = shape.kv_heads * shape.head_dim;
        assert!(layer < shape.layers && rows.count == slots.len() && rows.width >= 2 * kv_width);
        assert!(slots.iter().all(|slot| slot.token < PAGE_TOKENS));
        let vectors = SharedSliceMut::new(cache.values.as_chunks_mut().0);
        let store_head = |head: usize| {
            for (index, slot) in slots.iter().enumerate() {
                let row = &rows.row(index)[rows.width - 2 * kv_width + head * shape.head_dim..];
                let (key, value) = (&row[..shape.head_dim], &row[kv_width..][..shape.head_dim]);
                // SAFETY: a head's blocks belong to one task.
                let block =
                    unsafe { vectors.part(shape.block_start(slot.page, layer, head), shape.block_len()) };
                dispatch!(isa, |simd| store_token(simd, block, slot.token, key, value));
            }
        };
        self.pool.run(shape.kv_heads, store_head);
    }
}

#[inline(always)]
fn store_token<S: Simd>(simd: S, block: &mut Panel<f16>, token: usize, key: &[f32], value: &[f32]) {
    let (keys, values) = block.split_at_mut(key.len());
    for (dimensions, key) in keys.chunks_mut(LANES).zip(key.chunks(LANES)) {
        for (tokens, element) in dimensions.iter_mut().zip(narrow(simd, key)) {
            tokens[token] = element;
        }
    }
    for (panel, value) in values.chunks_mut(PAGE_TOKENS).zip(value.chunks(LANES)) {
        panel[token] = narrow(simd, value);
    }
}

/// Saturates, because attention multiplies masked values by zero, and zero times infinity is NaN.
#[inline(always)]
fn narrow<S: Simd>(simd: S, values: &[f32]) -> [f16; LANES] {
    const LIMIT: f32 = f16::MAX.to_f32_const();
    simd.splat(LIMIT).min(simd.splat(-LIMIT).max(simd.load_padded(values, 0.0))).to_f16()
}
