//! Attention in one call for decoding rows of very different lengths.
//!
//! Padding every row to the longest would copy far more of the cache than they see. So each row's past is cut
//! into blocks of one size, all blocks are multiplied at once, and softmax is taken across each row's blocks.
//! No block holds tokens of two rows, so one row's NaN cannot reach another.

use std::collections::btree_map::{BTreeMap, Entry};
use std::iter::repeat_n;

use tch::{Device, Kind, TchError, Tensor};

use super::indices::{slot_index, upload};
use super::soft_cap::soft_cap;
use crate::llm::model::Segment;
use crate::llm::model::architecture::{Architecture, Scales};
use crate::torch::scalar;

const BLOCK_TOKENS: usize = 64;

/// What it copies of the cache for this segment.
pub fn gathered_tokens(segment: &Segment) -> usize {
    segment.positions().end.next_multiple_of(BLOCK_TOKENS)
}

pub struct Ragged {
    first_row: i64,
    row_count: i64,
    /// For each block, its row among these.
    rows: Tensor,
    /// `[2, 1, kv_heads, 1]`: where each head's key and value lie among a slot's vectors.
    heads: Tensor,
    /// `[blocks, 1, BLOCK_TOKENS]`. A row's last block is padded with its own last slot.
    slots: Tensor,
    /// `[blocks, 1, 1, BLOCK_TOKENS]`: how far each key lies behind its row's token. Padding lies ahead.
    distances: Tensor,
    /// `[2 * blocks * kv_heads * BLOCK_TOKENS]`: all keys and then all values, among the vectors of a layer's cache.
    vectors: Option<Tensor>,
    /// For each window in the model, the keys that are not seen.
    hidden: BTreeMap<Option<usize>, Tensor>,
}

impl Ragged {
    /// Each of `members` has one token.
    pub fn new(
        members: &[Segment],
        first_row: i64,
        architecture: &Architecture,
        device: Device,
    ) -> Result<Self, TchError> {
        let rows =
            members.iter().enumerate().flat_map(|(row, s)| repeat_n(row, gathered_tokens(s) / BLOCK_TOKENS));
        let keys = || members.iter().flat_map(|s| (0..gathered_tokens(s)).map(move |at| (s, at)));
        let block = BLOCK_TOKENS as i64;
        Ok(Self {
            first_row,
            row_count: members.len() as i64,
            rows: upload(rows, device)?,
            heads: upload(0..2 * architecture.kv_heads, device)?.f_view([2, 1, -1, 1])?,
            slots: upload(keys().map(|(s, at)| slot_index(s, at.min(s.start))), device)?
                .f_view([-1, 1, block])?,
            distances: upload(keys().map(|(s, at)| s.start.wrapping_sub(at)), device)?
                .f_view([-1, 1, 1, block])?,
            vectors: None,
            hidden: BTreeMap::new(),
        })
    }

    /// Works out on the device what every layer will need.
    pub fn prepare(&mut self, architecture: &Architecture) -> Result<(), TchError> {
        let firsts = self.slots.f_mul(&scalar(2 * architecture.kv_heads as i64)?)?;
        self.vectors = Some(firsts.f_add(&self.heads)?.f_view([-1])?);
        for &window in &architecture.windows {
            if let Entry::Vacant(entry) = self.hidden.entry(window) {
                let too_far =
                    self.distances.f_ge_tensor(&scalar(window.map_or(i64::MAX, |tokens| tokens as i64))?)?;
                entry.insert(self.distances.f_lt_tensor(&scalar(0i64)?)?.f_logical_or(&too_far)?);
            }
        }
        Ok(())
    }

    /// From the step's queries, `[tokens, heads, head_dim]`, gives `[these rows, heads * head_dim]`.
    pub fn attend(
        &self,
        queries: &Tensor,
        cache: &Tensor,
        window: Option<usize>,
        scales: Scales,
    ) -> Result<Tensor, TchError> {
        let (blocks, rows) = (self.rows.size1()?, self.row_count);
        let (_, both_heads, head_dim) = cache.size3()?;
        let vectors = self.vectors.as_ref().expect("a batch prepares its groups");
        let seen = cache.f_view([-1, head_dim])?.f_index_select(0, vectors)?;
        let seen = seen.f_view([2, blocks, both_heads / 2, -1, head_dim])?;
        let (keys, values) = (seen.f_select(0, 0)?, seen.f_select(0, 1)?);
        let queries = queries
            .f_narrow(0, self.first_row, rows)?
            .f_mul(&scalar(scales.scores.map_or((head_dim as f64).powf(-0.5), f64::from))?)?
            .f_index_select(0, &self.rows)?
            .f_reshape([blocks, both_heads / 2, -1, head_dim])?;

        let mut scores = queries.f_matmul(&keys.f_transpose(2, 3)?)?.f_to_kind(Kind::Float)?;
        if let Some(cap) = scales.score_cap {
            scores = soft_cap(scores, cap)?;
        }
        let mut scores = scores.f_masked_fill_tensor_(&self.hidden[&window], &scalar(f32::NEG_INFINITY)?)?;
        let highest = self.across_blocks(&scores.f_amax(-1, true)?, "amax")?;
        let weights = scores.f_sub_(&highest.f_index_select(0, &self.rows)?)?.f_exp_()?;
        let totals = self.across_blocks(&weights.f_sum_dim_intlist(-1, true, Kind::Float)?, "sum")?;
        // Divided first, or a block's sum could overflow 16 bits.
        let weights = weights.f_div(&totals.f_index_select(0, &self.rows)?)?.f_to_kind(cache.kind())?;
        let parts = weights.f_matmul(&values)?.f_to_kind(Kind::Float)?;
        self.across_blocks(&parts, "sum")?.f_to_kind(cache.kind())?.f_view([rows, -1])
    }

    /// Reduces the first axis, from blocks to rows.
    fn across_blocks(&self, figures: &Tensor, reduction: &str) -> Result<Tensor, TchError> {
        let (_, kv_heads, sharing, width) = figures.size4()?;
        let rows = self.rows.f_view([-1, 1, 1, 1])?.f_expand_as(figures)?;
        Tensor::f_empty([self.row_count, kv_heads, sharing, width], (Kind::Float, figures.device()))?
            .f_internal_scatter_reduce_(0, &rows, figures, reduction, false)
    }
}
