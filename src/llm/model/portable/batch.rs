//! A step's indices and masks, put on the device before any layer runs.

use tch::{Device, TchError, Tensor};

use super::indices::{slot_index, upload};
use super::padded::Padded;
use super::ragged::{self, Ragged};
use crate::llm::model::Segment;
use crate::llm::model::architecture::Architecture;

/// Bounds the copy of the cache that one attention call reads.
pub fn max_gathered_tokens(architecture: &Architecture) -> usize {
    architecture.context_tokens.max(1 << 16)
}

/// Its rows are the step's tokens, reordered so that each group's are adjacent.
pub struct Batch {
    pub tokens: Tensor,
    pub positions: Tensor,
    /// Where in the cache each row goes.
    pub slots: Tensor,
    /// In the caller's order.
    pub wanted_rows: Tensor,
    pub groups: Vec<AttentionGroup>,
}

/// Segments that attend in one call. A step's decoding rows are one group, unless together they see more than
/// [`max_gathered_tokens`].
pub enum AttentionGroup {
    Padded(Padded),
    Ragged(Ragged),
}

impl Batch {
    pub fn new(segments: &[Segment], architecture: &Architecture, device: Device) -> Result<Self, TchError> {
        let mut order: Vec<usize> = (0..segments.len()).collect();
        order.sort_by_key(|&index| (segments[index].tokens.len(), std::cmp::Reverse(segments[index].start)));
        let sorted: Vec<Segment> = order.iter().map(|&index| segments[index]).collect();

        let (mut ends, mut rows) = (vec![0; segments.len()], 0);
        for index in order {
            rows += segments[index].tokens.len();
            ends[index] = rows;
        }
        let wanted = segments.iter().zip(ends).flat_map(|(segment, end)| end - segment.logit_rows..end);
        let mut batch = Self {
            tokens: upload(sorted.iter().flat_map(|s| s.tokens).map(|&token| token as usize), device)?,
            positions: upload(sorted.iter().flat_map(Segment::positions), device)?,
            slots: upload(sorted.iter().flat_map(|s| s.positions().map(|at| slot_index(s, at))), device)?,
            wanted_rows: upload(wanted, device)?,
            groups: Vec::new(),
        };

        let (mut first_row, most) = (0, max_gathered_tokens(architecture));
        for mut rest in sorted.chunk_by(|a, b| a.tokens.len() == b.tokens.len()) {
            while !rest.is_empty() {
                let (members, is_ragged) = next_group(rest, most);
                batch.groups.push(if is_ragged {
                    AttentionGroup::Ragged(Ragged::new(members, first_row, architecture, device)?)
                } else {
                    AttentionGroup::Padded(Padded::new(members, first_row, device)?)
                });
                first_row += (members.len() * members[0].tokens.len()) as i64;
                rest = &rest[members.len()..];
            }
        }
        // This queues work on the device, so it comes after the uploads, each of which would wait for that work.
        for group in &mut batch.groups {
            match group {
                AttentionGroup::Padded(padded) => padded.make_masks(&batch.positions, architecture)?,
                AttentionGroup::Ragged(ragged) => ragged.prepare(architecture)?,
            }
        }
        Ok(batch)
    }
}

/// Takes as many segments from the start of `alike` as fit in `most` gathered tokens, and says whether their group is
/// [`Ragged`]. The segments of `alike` have equally many tokens, and the longest sequence comes first.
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
