//! Attention in one call for decoding rows of very different lengths.
//!
//! Padding every row to the longest would copy far more of the cache than they see. So each row's past is cut
//! into blocks of one size, all blocks are multiplied at once, and softmax is taken across each row's blocks.
//! No block holds tokens of two rows, so one row's NaN cannot reach another.

use std::collections::btree_map::{BTreeMap, Entry};

use tch::{Kind, TchError, Tensor};

use super::indices::{Indices, count_to, seen_slots};
use super::plan::BLOCK_TOKENS;
use super::soft_cap::soft_cap;
use crate::llm::model::PAGE_TOKENS;
use crate::llm::model::architecture::{Architecture, Scales};
use crate::torch::scalar;

pub struct Ragged {
    first_row: i64,
    row_count: i64,
    /// For each block, its row among these.
    rows: Tensor,
    /// `[2 * blocks * kv_heads * BLOCK_TOKENS]`: all keys and then all values, among the vectors of a layer's cache.
    vectors: Tensor,
    /// For each window in the model, the keys that are not seen: `[blocks, 1, 1, BLOCK_TOKENS]`.
    hidden: BTreeMap<Option<usize>, Tensor>,
}

impl Ragged {
    /// Each row has one token, at one of these `positions`.
    pub fn new(
        first_row: i64,
        positions: &Tensor,
        blocks: usize,
        indices: &mut Indices,
        architecture: &Architecture,
    ) -> Result<Self, TchError> {
        let rows = indices.take([blocks])?;
        let keys = indices.take([blocks, 1])?.f_add(&count_to(BLOCK_TOKENS, positions)?)?;
        let tables = indices.take([blocks, BLOCK_TOKENS / PAGE_TOKENS])?;
        let last = positions.f_index_select(0, &rows)?.f_view([-1, 1])?;

        // Where each head's key and value lie among a slot's vectors.
        let both_heads = 2 * architecture.kv_heads;
        let heads = count_to(both_heads, positions)?.f_view([2, 1, -1, 1])?;
        let firsts = seen_slots(&tables, &keys, &last)?.f_mul(&scalar(both_heads as i64)?)?;
        let vectors = firsts.f_unsqueeze(1)?.f_add(&heads)?.f_view([-1])?;

        // How far each key lies behind its row's token. Padding lies ahead.
        let distances = last.f_sub(&keys)?.f_view([blocks as i64, 1, 1, -1])?;
        let mut hidden = BTreeMap::new();
        for &window in &architecture.windows {
            if let Entry::Vacant(entry) = hidden.entry(window) {
                let too_far =
                    distances.f_ge_tensor(&scalar(window.map_or(i64::MAX, |tokens| tokens as i64))?)?;
                entry.insert(distances.f_lt_tensor(&scalar(0i64)?)?.f_logical_or(&too_far)?);
            }
        }
        Ok(Self { first_row, row_count: positions.size1()?, rows, vectors, hidden })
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
        let seen = cache.f_view([-1, head_dim])?.f_index_select(0, &self.vectors)?;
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
