//! A step's indices and masks, put on the device before any layer runs.

use std::collections::btree_map::{BTreeMap, Entry};

use tch::{Device, TchError, Tensor};

use super::ragged::{self, Ragged};
use crate::kernels::Slot;
use crate::llm::model::architecture::Architecture;
use crate::llm::model::{PAGE_TOKENS, Segment};
use crate::torch::scalar;

/// Bounds the copy of the cache that one attention call reads.
pub fn max_gathered_tokens(architecture: &Architecture) -> usize {
    architecture.context_tokens.max(1 << 16)
}

/// Its rows are the step's tokens, reordered so that each group's are adjacent.
pub struct Plan {
    pub tokens: Tensor,
    pub positions: Tensor,
    /// Where in the cache each row goes.
    pub slots: Tensor,
    /// In the caller's order.
    pub wanted_rows: Tensor,
    pub groups: Vec<Group>,
}

/// Segments that attend in one call. A step's decoding rows are one group, unless together they see more than
/// [`max_gathered_tokens`].
pub enum Group {
    Padded(Padded),
    Ragged(Ragged),
}

/// Segments with equally many tokens, for libtorch's fused attention.
pub struct Padded {
    pub first_row: i64,
    pub sequences: i64,
    pub tokens_each: i64,
    /// `[sequences * longest]`. A shorter sequence is padded with its own last slot: a mask hides a number,
    /// but not the NaN that an unwritten slot may hold.
    pub seen_slots: Tensor,
    /// `[longest]`: 0, 1, 2 and so on.
    key_positions: Tensor,
    /// For each window in the model, which of those a query sees: `[sequences, 1, queries, longest]`.
    pub masks: BTreeMap<Option<usize>, Tensor>,
}

impl Plan {
    pub fn new(segments: &[Segment], architecture: &Architecture, device: Device) -> Result<Self, TchError> {
        let mut order: Vec<usize> = (0..segments.len()).collect();
        order.sort_by_key(|&index| (segments[index].tokens.len(), std::cmp::Reverse(segments[index].start)));
        let sorted: Vec<Segment> = order.iter().map(|&index| segments[index]).collect();

        let (mut last_rows, mut rows) = (vec![0; segments.len()], 0);
        for index in order {
            rows += segments[index].tokens.len();
            last_rows[index] = rows - 1;
        }
        let wanted = segments.iter().zip(last_rows).filter(|(segment, _)| segment.wants_logits);
        let mut plan = Self {
            tokens: upload(sorted.iter().flat_map(|s| s.tokens).map(|&token| token as usize), device)?,
            positions: upload(sorted.iter().flat_map(Segment::positions), device)?,
            slots: upload(sorted.iter().flat_map(|s| s.positions().map(|at| slot_index(s, at))), device)?,
            wanted_rows: upload(wanted.map(|(_, row)| row), device)?,
            groups: Vec::new(),
        };

        let (mut first_row, most) = (0, max_gathered_tokens(architecture));
        for mut rest in sorted.chunk_by(|a, b| a.tokens.len() == b.tokens.len()) {
            while !rest.is_empty() {
                let (members, is_ragged) = next_group(rest, most);
                plan.groups.push(if is_ragged {
                    Group::Ragged(Ragged::new(members, first_row, architecture, device)?)
                } else {
                    Group::Padded(Padded::new(members, first_row, device)?)
                });
                first_row += (members.len() * members[0].tokens.len()) as i64;
                rest = &rest[members.len()..];
            }
        }
        // Only now, since an upload waits for whatever work is queued.
        for group in &mut plan.groups {
            match group {
                Group::Padded(padded) => padded.make_masks(&plan.positions, architecture)?,
                Group::Ragged(ragged) => ragged.prepare(architecture)?,
            }
        }
        Ok(plan)
    }
}

/// The first of `alike` that can attend within `most` gathered tokens, and whether they must be [`Ragged`] for
/// that. They have equally many tokens, and the longest comes first.
fn next_group<'a, 'b>(alike: &'a [Segment<'b>], most: usize) -> (&'a [Segment<'b>], bool) {
    let longest = alike[0].positions().end;
    let padded_count = alike.len().min(most / longest);
    let (mut count, mut gathered) = (0, 0);
    for segment in alike.iter().filter(|segment| segment.tokens.len() == 1) {
        if gathered + ragged::gathered_tokens(segment) > most {
            break;
        }
        (count, gathered) = (count + 1, gathered + ragged::gathered_tokens(segment));
    }
    // Fused attention takes fewer operations, which is worth some padding.
    let is_ragged = count > padded_count || count == padded_count && count * longest > 4 * gathered;
    (&alike[..if is_ragged { count } else { padded_count }], is_ragged)
}

impl Padded {
    /// `members` starts with its longest sequence.
    fn new(members: &[Segment], first_row: i64, device: Device) -> Result<Self, TchError> {
        let longest = members[0].positions().end;
        let seen =
            members.iter().flat_map(|s| (0..longest).map(|at| slot_index(s, at.min(s.positions().end - 1))));
        Ok(Self {
            first_row,
            sequences: members.len() as i64,
            tokens_each: members[0].tokens.len() as i64,
            seen_slots: upload(seen, device)?,
            key_positions: upload(0..longest, device)?,
            masks: BTreeMap::new(),
        })
    }

    fn make_masks(&mut self, positions: &Tensor, architecture: &Architecture) -> Result<(), TchError> {
        let sharing = (architecture.heads / architecture.kv_heads) as i64;
        let queries = positions
            .f_narrow(0, self.first_row, self.sequences * self.tokens_each)?
            .f_view([-1, 1])?
            .f_expand([-1, sharing], false)?
            .f_reshape([self.sequences, 1, -1, 1])?;
        let keys = &self.key_positions;
        for &window in &architecture.windows {
            if let Entry::Vacant(entry) = self.masks.entry(window) {
                let causal = keys.f_le_tensor(&queries)?;
                entry.insert(match window {
                    Some(tokens) => {
                        causal.f_logical_and(&keys.f_gt_tensor(&queries.f_sub(&scalar(tokens as i64)?)?)?)?
                    }
                    None => causal,
                });
            }
        }
        Ok(())
    }
}

pub fn slot_index(segment: &Segment, position: usize) -> usize {
    let Slot { page, token } = segment.slot(position);
    page as usize * PAGE_TOKENS + token
}

pub fn upload(indices: impl Iterator<Item = usize>, device: Device) -> Result<Tensor, TchError> {
    Tensor::f_from_slice(&indices.map(|index| index as i64).collect::<Vec<_>>())?.f_to_device(device)
}
