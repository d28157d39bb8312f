//! libtorch's fused attention, in one call for segments with equally many tokens. Their pasts are padded to the longest.

use std::collections::btree_map::{BTreeMap, Entry};

use tch::{Kind, TchError, Tensor};

use super::indices::{Indices, count_to, seen_slots};
use super::soft_cap::soft_cap;
use crate::llm::model::PAGE_TOKENS;
use crate::llm::model::architecture::{Architecture, Scales};
use crate::torch::scalar;

pub struct Padded {
    first_row: i64,
    sequences: i64,
    tokens_each: i64,
    /// `[sequences * keys]`
    seen_slots: Tensor,
    /// For each window in the model, which of those a query sees: `[sequences, 1, queries, keys]`.
    masks: BTreeMap<Option<usize>, Tensor>,
}

impl Padded {
    /// `positions` are those of its new tokens: `[sequences, tokens_each]`.
    pub fn new(
        first_row: i64,
        positions: &Tensor,
        keys: usize,
        indices: &mut Indices,
        (architecture, kind): (&Architecture, Kind),
    ) -> Result<Self, TchError> {
        let (sequences, tokens_each) = positions.size2()?;
        let tables = indices.take([sequences as usize, keys.div_ceil(PAGE_TOKENS)])?;
        let keys = count_to(keys, positions)?;
        let seen_slots = seen_slots(&tables, &keys, &positions.f_narrow(1, -1, 1)?)?.f_view([-1])?;

        let sharing = (architecture.heads / architecture.kv_heads) as i64;
        let queries =
            positions.f_view([-1, 1])?.f_expand([-1, sharing], false)?.f_reshape([sequences, 1, -1, 1])?;
        let mut masks = BTreeMap::new();
        for &window in &architecture.windows {
            if let Entry::Vacant(entry) = masks.entry(window) {
                let causal = keys.f_le_tensor(&queries)?;
                let seen = match window {
                    Some(tokens) => {
                        causal.f_logical_and(&keys.f_gt_tensor(&queries.f_sub(&scalar(tokens as i64)?)?)?)?
                    }
                    None => causal,
                };
                // Fused attention would turn it into 0 and minus infinity in every layer. A prompt's is too large to keep so.
                let is_added = tokens_each == 1 && architecture.scales.score_cap.is_none();
                entry.insert(if is_added { seen.f_to_kind(kind)?.f_log_()? } else { seen });
            }
        }
        Ok(Self { first_row, sequences, tokens_each, seen_slots, masks })
    }

    /// From the step's queries, `[tokens, heads, head_dim]`, gives `[this group's tokens, heads * head_dim]`.
    pub fn attend(
        &self,
        queries: &Tensor,
        cache: &Tensor,
        window: Option<usize>,
        scales: Scales,
    ) -> Result<Tensor, TchError> {
        let ((_, heads, head_dim), kv_heads) = (queries.size3()?, cache.size3()?.1 / 2);
        let (sequences, tokens, sharing) = (self.sequences, self.tokens_each, heads / kv_heads);
        let seen = cache.f_index_select(0, &self.seen_slots)?;
        let seen = seen.f_view([sequences, -1, 2 * kv_heads, head_dim])?.f_transpose(1, 2)?;
        // Query heads that share a key head go in as further tokens, so that no key is repeated.
        let queries = queries
            .f_narrow(0, self.first_row, sequences * tokens)?
            .f_reshape([sequences, tokens, kv_heads, sharing, head_dim])?
            .f_transpose(1, 2)?
            .f_reshape([sequences, kv_heads, tokens * sharing, head_dim])?;
        let (keys, values) = (seen.f_narrow(1, 0, kv_heads)?, seen.f_narrow(1, kv_heads, kv_heads)?);
        attention(&queries, &keys, &values, &self.masks[&window], scales)?
            .f_reshape([sequences, kv_heads, tokens, sharing, head_dim])?
            .f_transpose(1, 2)?
            .f_reshape([sequences * tokens, heads * head_dim])
    }
}

/// Each tensor's last two axes are tokens and a head's elements, but for `seen`, whose are queries and keys.
fn attention(
    queries: &Tensor,
    keys: &Tensor,
    values: &Tensor,
    seen: &Tensor,
    scales: Scales,
) -> Result<Tensor, TchError> {
    let scale = scales.scores.map(f64::from);
    let Some(cap) = scales.score_cap else {
        return Tensor::f_scaled_dot_product_attention(
            queries,
            keys,
            values,
            Some(seen),
            0.0,
            false,
            scale,
            false,
        );
    };
    // The fused call cannot cap its scores.
    let queries = queries.f_mul(&scalar(scale.unwrap_or((queries.size4()?.3 as f64).powf(-0.5)))?)?;
    let scores = queries.f_matmul(&keys.f_transpose(2, 3)?)?.f_to_kind(Kind::Float)?;
    soft_cap(scores, cap)?
        .f_masked_fill_tensor_(&seen.f_logical_not()?, &scalar(f32::NEG_INFINITY)?)?
        .f_softmax(-1, Kind::Float)?
        .f_to_kind(values.kind())?
        .f_matmul(values)
}
