//! Top-k, top-p and min-p. Each blanks the tokens that it drops and moves none, so the draw sees the same row
//! however the selection was done.

use super::select::{self, Candidate};

/// Turns NaN into minus infinity and infinity into the largest float, so that logits can be compared and subtracted.
pub fn sanitize(logits: &mut [f32]) {
    for logit in logits {
        *logit = if logit.is_nan() { f32::NEG_INFINITY } else { logit.min(f32::MAX) };
    }
}

pub fn top_k(logits: &mut [f32], k: usize, candidates: &mut Vec<Candidate>) {
    select::largest(logits, k, candidates);
    logits.fill(f32::NEG_INFINITY);
    for candidate in candidates {
        logits[candidate.token as usize] = candidate.value;
    }
}

/// Keeps the fewest of the largest weights whose sum reaches `mass`. The largest weight is 1.
pub fn top_p(weights: &mut [f32], mass: f32, candidates: &mut Vec<Candidate>) {
    // A pass costs far less than selecting among the whole row, so first find a floor under all that is kept.
    let holds_enough =
        |&floor: &f32| select::sum_by(weights, |weight| if weight > floor { weight } else { 0.0 }) >= mass;
    let floor = [1e-2, 1e-3, 1e-4, 1e-5, 1e-6].into_iter().find(holds_enough).unwrap_or(0.0);
    select::above(weights, floor, candidates);

    // Halve the range that holds the last token to keep.
    let (mut kept, mut end, mut missing) = (0, candidates.len(), f64::from(mass));
    while end - kept > 1 {
        let half = (end - kept) / 2;
        let (larger, ..) = candidates[kept..end].select_nth_unstable_by(half, Candidate::order);
        let sum: f64 = larger.iter().map(|candidate| f64::from(candidate.value)).sum();
        if sum >= missing {
            end = kept + half;
        } else {
            (kept, missing) = (kept + half, missing - sum);
        }
    }
    weights.fill(0.0);
    for candidate in &candidates[..end] {
        weights[candidate.token as usize] = candidate.value;
    }
}

/// The largest weight is 1, so `min_p` is itself the least that is kept.
pub fn min_p(weights: &mut [f32], min_p: f32) {
    for weight in weights {
        *weight = if *weight < min_p { 0.0 } else { *weight };
    }
}
