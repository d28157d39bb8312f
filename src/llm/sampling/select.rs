//! Finding the few largest of many values without sorting them. No value here is NaN.

use std::cmp::Ordering;

/// Values that are tested at once, and skipped together when none is wanted.
const BLOCK: usize = 32;

#[derive(Debug, Clone, Copy)]
pub struct Candidate {
    pub value: f32,
    pub token: u32,
}

impl Candidate {
    /// The largest first, and among equals the lowest id, as in greedy decoding.
    pub fn order(&self, other: &Self) -> Ordering {
        // Adding 0 makes the two zeros equal.
        (other.value + 0.0).total_cmp(&(self.value + 0.0)).then(self.token.cmp(&other.token))
    }
}

/// Leaves in `found` every value above `floor`.
pub fn above(values: &[f32], floor: f32, found: &mut Vec<Candidate>) {
    found.clear();
    for (block, first) in values.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
        gather(block, first, floor, found);
    }
}

/// Leaves in `found` the `count` largest values above minus infinity, in no order.
pub fn largest(values: &[f32], count: usize, found: &mut Vec<Candidate>) {
    found.clear();
    if count == 0 {
        return;
    }
    let trim = |found: &mut Vec<Candidate>| {
        let least = found.select_nth_unstable_by(count - 1, Candidate::order).1.value;
        found.truncate(count);
        least
    };
    // The floor rises with each trim, and soon nearly every block is skipped.
    let mut floor = f32::NEG_INFINITY;
    for (block, first) in values.chunks(BLOCK).zip((0..).step_by(BLOCK)) {
        gather(block, first, floor, found);
        if found.len() / 2 >= count {
            floor = trim(found);
        }
    }
    if found.len() > count {
        trim(found);
    }
}

#[inline]
fn gather(block: &[f32], first: u32, floor: f32, found: &mut Vec<Candidate>) {
    // With no early exit, this vectorises.
    if block.iter().fold(false, |any, &value| any | (value > floor)) {
        let candidates = block.iter().zip(first..).map(|(&value, token)| Candidate { value, token });
        found.extend(candidates.filter(|candidate| candidate.value > floor));
    }
}

/// Sums `term` of each value in a fixed order that vectorises.
#[inline]
pub fn sum_by(values: &[f32], term: impl Fn(f32) -> f32) -> f32 {
    const LANES: usize = 16;
    let (whole, rest) = values.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    for lanes in whole {
        for (sum, &value) in sums.iter_mut().zip(lanes) {
            *sum += term(value);
        }
    }
    sums.into_iter().chain(rest.iter().map(|&value| term(value))).sum()
}
