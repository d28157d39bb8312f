//! Finds an earlier occurrence of a sequence's last tokens, with hash chains like a compressor's.

/// A longer match predicts no better.
pub const MAX_MATCH: usize = 16;
/// How many earlier occurrences are compared, latest first. It bounds the work for a token, whatever the text.
const MAX_CANDIDATES: usize = 32;
const MAX_BUCKETS: usize = 1 << 14;

/// The `length` tokens before position `next` are the same as the sequence's last.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Match {
    pub next: usize,
    pub length: usize,
}

/// Each position is filed under the two tokens before it. Position 0 has none, so it ends a chain.
pub struct RepeatIndex {
    /// The latest position in each bucket.
    latest: Vec<u32>,
    /// For each position, the one before it in its bucket.
    earlier: Vec<u32>,
}

impl RepeatIndex {
    pub fn new(max_tokens: usize) -> Self {
        Self { latest: vec![0; buckets(max_tokens)], earlier: Vec::with_capacity(max_tokens) }
    }

    pub fn bytes(max_tokens: usize) -> usize {
        (buckets(max_tokens) + max_tokens) * size_of::<u32>()
    }

    /// The longest match, and the latest of those. `tokens` begins with those of the last call.
    pub fn find(&mut self, tokens: &[u32]) -> Option<Match> {
        for position in self.earlier.len()..tokens.len() {
            let bucket = self.bucket(&tokens[..position]);
            self.earlier
                .push(bucket.map_or(0, |at| std::mem::replace(&mut self.latest[at], position as u32)));
        }
        let first = self.latest[self.bucket(tokens)?];
        let chain = std::iter::successors(Some(first), |&position| Some(self.earlier[position as usize]));
        let mut best = Match { next: 0, length: 0 };
        for next in chain.take_while(|&position| position > 0).take(MAX_CANDIDATES) {
            let pairs = tokens[..next as usize].iter().rev().zip(tokens.iter().rev());
            let length = pairs.take(MAX_MATCH).take_while(|(then, now)| then == now).count();
            if length > best.length {
                best = Match { next: next as usize, length };
            }
        }
        (best.length >= 2).then_some(best)
    }

    fn bucket(&self, tokens: &[u32]) -> Option<usize> {
        let &[first, second] = tokens.last_chunk()?;
        let hash = (u64::from(first) << 32 | u64::from(second)).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        Some((hash >> (64 - MAX_BUCKETS.ilog2())) as usize & (self.latest.len() - 1))
    }
}

fn buckets(max_tokens: usize) -> usize {
    max_tokens.min(MAX_BUCKETS).next_power_of_two()
}
