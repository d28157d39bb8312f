//! Passes over a row of logits, for sampling. They run on the calling thread, on any CPU.

use super::math;
use super::simd::{Isa, LANES, Simd, Vector, dispatch};

/// The largest value that isn't NaN, or minus infinity.
fn max(logits: &[f32]) -> f32 {
    dispatch!(Isa::best(), |simd| math::max(simd, logits))
}

/// The first index of the largest value that isn't NaN, if there is one.
pub fn argmax(logits: &[f32]) -> Option<usize> {
    const BLOCK: usize = 32 * LANES;
    let largest = max(logits);
    // Without an early exit inside a block, its comparisons vectorise.
    let holds_it = |block: &[f32]| block.iter().fold(false, |found, &logit| found | (logit == largest));
    let first = logits.chunks(BLOCK).position(holds_it)? * BLOCK;
    logits[first..].iter().position(|&logit| logit == largest).map(|index| first + index)
}

/// `ln Σ e^logit`: subtract it from a logit to get that token's log-probability.
pub fn log_sum_exp(logits: &[f32]) -> f32 {
    let largest = max(logits);
    let sum = dispatch!(Isa::best(), |simd| {
        let mut sums = simd.splat(0.0);
        for lanes in logits.chunks(LANES) {
            sums = sums + math::exp(simd, simd.load_padded(lanes, f32::NEG_INFINITY) - simd.splat(largest));
        }
        sums.reduce(|a, b| a + b)
    });
    largest + sum.ln()
}

/// Replaces each logit with the weight `e^((logit - max) / temperature)` and returns their sum.
/// `temperature` is positive.
pub fn into_weights(logits: &mut [f32], temperature: f32) -> f32 {
    let (largest, scale) = (max(logits), temperature.recip().min(f32::MAX));
    dispatch!(Isa::best(), |simd| math::exp_in_place(simd, logits, largest, scale))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{assert_close, random};

    #[test]
    fn argmax_takes_the_first_of_equals_and_skips_nan() {
        for len in [3, 16, 17, 1000] {
            for best in [1, len / 2, len - 1] {
                let mut logits = random(&mut fastrand::Rng::with_seed(1), len);
                (logits[0], logits[best], logits[len - 1]) = (f32::NAN, 2.0, 2.0);
                assert_eq!(argmax(&logits), Some(best));
            }
        }
        assert_eq!(argmax(&[f32::NAN; 20]), None);
    }

    #[test]
    fn sums_match_their_definitions() {
        let mut logits = random(&mut fastrand::Rng::with_seed(2), 101);
        logits[7] = f32::NEG_INFINITY;
        let expected = logits.iter().map(|logit| logit.exp()).sum::<f32>().ln();
        assert_close(&[log_sum_exp(&logits)], &[expected], 1e-5);

        let weights: Vec<_> = logits.iter().map(|logit| ((logit - max(&logits)) / 0.5).exp()).collect();
        assert_close(&[into_weights(&mut logits, 0.5)], &[weights.iter().sum()], 1e-4);
        assert_close(&logits, &weights, 1e-6);
    }
}
