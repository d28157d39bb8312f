//! A step as the host lays it out: its shape, and one list of all the indices that the device needs.

use std::cmp::Reverse;

use crate::kernels::Slot;
use crate::llm::model::architecture::Architecture;
use crate::llm::model::{PAGE_TOKENS, Segment};
use crate::torch::bucket_size;

/// Ragged attention cuts each row's past into blocks of this size.
pub const BLOCK_TOKENS: usize = 64;
/// Below these, a bucket saves too little work to be worth a graph of its own.
const LEAST_BUCKET_TOKENS: usize = 256;
const FREE_PADDING_TOKENS: usize = 4096;

/// Bounds the copy of the cache that one attention call reads.
pub fn max_gathered_tokens(architecture: &Architecture) -> usize {
    architecture.context_tokens.max(1 << 16)
}

/// Segments that attend in one call.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GroupShape {
    /// Each sequence has equally many new tokens, and its past is padded to `keys`.
    Padded { sequences: usize, tokens_each: usize, keys: usize },
    /// Each row has one new token.
    Ragged { rows: usize, blocks: usize },
}

impl GroupShape {
    pub fn tokens(self) -> usize {
        match self {
            Self::Padded { sequences, tokens_each, .. } => sequences * tokens_each,
            Self::Ragged { rows, .. } => rows,
        }
    }

    /// How many tokens it copies out of the cache.
    pub fn gathered_tokens(self) -> usize {
        match self {
            Self::Padded { sequences, keys, .. } => sequences * keys,
            Self::Ragged { blocks, .. } => blocks * BLOCK_TOKENS,
        }
    }

    fn segments(self) -> usize {
        let (Self::Padded { sequences: count, .. } | Self::Ragged { rows: count, .. }) = self;
        count
    }
}

/// Steps of one shape run the same operations on tensors of the same sizes.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    pub groups: Vec<GroupShape>,
    pub logit_rows: usize,
}

/// Its rows are the step's tokens, reordered so that each group's are adjacent.
pub struct Plan {
    pub shape: StepShape,
    /// In order: the rows that want logits, in the caller's order; every row's token, then position, then slot in the
    /// cache; and each group's page tables.
    pub indices: Vec<i64>,
}

impl Plan {
    /// A step's decoding rows are one group, unless together they see more than [`max_gathered_tokens`].
    pub fn new(segments: &[Segment], architecture: &Architecture) -> Self {
        let mut order: Vec<usize> = (0..segments.len()).collect();
        order.sort_by_key(|&index| (segments[index].tokens.len(), Reverse(segments[index].start)));
        let sorted: Vec<Segment> = order.iter().map(|&index| segments[index]).collect();

        let (mut ends, mut rows) = (vec![0; segments.len()], 0);
        for index in order {
            rows += segments[index].tokens.len();
            ends[index] = rows;
        }
        let wanted = segments.iter().zip(ends).flat_map(|(segment, end)| end - segment.logit_rows..end);

        let mut groups = Vec::new();
        for mut rest in sorted.chunk_by(|a, b| a.tokens.len() == b.tokens.len()) {
            while !rest.is_empty() {
                let group = next_group(rest, max_gathered_tokens(architecture));
                rest = &rest[group.segments()..];
                groups.push(group);
            }
        }
        Self::lay_out(&sorted, groups, wanted.collect())
    }

    /// A decoding step as one group, padded up to one of a few shapes. Rows of padding use only `spare_page`.
    /// `None` if a segment has several tokens, or if the group would see more than `most_tokens`.
    pub fn bucketed(segments: &[Segment], spare_page: u32, most_tokens: usize) -> Option<Self> {
        if segments.iter().any(|segment| segment.tokens.len() > 1) {
            return None;
        }
        let longest = segments.iter().map(|segment| segment.start + 1).max()?;
        let rows = if segments.len() <= 8 {
            segments.len().next_power_of_two()
        } else {
            bucket_size(segments.len())
        };
        let (mut padded, pages) = (segments.to_vec(), [spare_page]);
        padded.resize(rows, Segment { tokens: &[0], start: 0, pages: &pages, logit_rows: 0 });

        let keys = bucket_size(longest.max(LEAST_BUCKET_TOKENS));
        let fused = GroupShape::Padded { sequences: rows, tokens_each: 1, keys };
        let ragged = GroupShape::Ragged { rows, blocks: bucket_size(padded.iter().map(blocks).sum()) };
        let is_fused =
            fused.gathered_tokens() <= most_tokens.min(2 * ragged.gathered_tokens() + FREE_PADDING_TOKENS);
        let group = if is_fused { fused } else { ragged };

        let mut wanted: Vec<_> = (0..segments.len()).filter(|&row| segments[row].logit_rows > 0).collect();
        wanted.resize(rows, 0);
        (group.gathered_tokens() <= most_tokens).then(|| Self::lay_out(&padded, vec![group], wanted))
    }

    fn lay_out(segments: &[Segment], groups: Vec<GroupShape>, wanted: Vec<usize>) -> Self {
        let (logit_rows, mut indices, mut rest) = (wanted.len(), wanted, segments);
        indices.extend(segments.iter().flat_map(|s| s.tokens).map(|&token| token as usize));
        indices.extend(segments.iter().flat_map(Segment::positions));
        let slots = segments.iter().flat_map(|s| s.positions().map(|at| s.slot(at)));
        indices.extend(slots.map(|Slot { page, token }| page as usize * PAGE_TOKENS + token));
        for &group in &groups {
            let members = rest.split_off(..group.segments()).expect("the groups cover the segments");
            match group {
                GroupShape::Padded { keys, .. } => {
                    indices.extend(members.iter().flat_map(|segment| page_table(segment, 0, keys)));
                }
                GroupShape::Ragged { blocks: count, .. } => {
                    // Spare blocks lie beyond the last row's end, where it sees nothing.
                    let own = |row| if row + 1 == members.len() { count } else { blocks(&members[row]) };
                    let all = (0..members.len())
                        .flat_map(|row| (0..own(row)).map(move |at| (row, at * BLOCK_TOKENS)));
                    let all = all.take(count);
                    indices.extend(all.clone().map(|(row, _)| row));
                    indices.extend(all.clone().map(|(_, first)| first));
                    indices
                        .extend(all.flat_map(|(row, first)| page_table(&members[row], first, BLOCK_TOKENS)));
                }
            }
        }
        let indices = indices.into_iter().map(|index| index as i64).collect();
        Self { shape: StepShape { groups, logit_rows }, indices }
    }
}

/// The pages of `count` positions from `first` on. Beyond the segment's end, its last page repeats.
fn page_table(segment: &Segment, first: usize, count: usize) -> impl Iterator<Item = usize> {
    let last = segment.positions().end - 1;
    (first..first + count).step_by(PAGE_TOKENS).map(move |at| segment.slot(at.min(last)).page as usize)
}

fn blocks(segment: &Segment) -> usize {
    segment.positions().end.div_ceil(BLOCK_TOKENS)
}

/// Takes as many segments from the start of `alike` as fit in `most` gathered tokens. The segments of `alike` have
/// equally many tokens, and the longest sequence comes first.
fn next_group(alike: &[Segment], most: usize) -> GroupShape {
    let keys = alike[0].positions().end;
    let sequences = alike.len().min(most / keys);
    let (mut rows, mut total) = (0, 0);
    for segment in alike.iter().filter(|segment| segment.tokens.len() == 1) {
        if (total + blocks(segment)) * BLOCK_TOKENS > most {
            break;
        }
        (rows, total) = (rows + 1, total + blocks(segment));
    }
    // Fused attention takes fewer operations, which is worth some padding.
    if rows > sequences || rows == sequences && rows * keys > 4 * total * BLOCK_TOKENS {
        GroupShape::Ragged { rows, blocks: total }
    } else {
        GroupShape::Padded { sequences, tokens_each: alike[0].tokens.len(), keys }
    }
}
