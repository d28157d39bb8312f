//! The random draw. A change here changes what every seed generates.

use super::select::sum_by;
use crate::kernels::{GAMMA, mix};

const BLOCK: usize = 256;

/// A number in [0, 1) that depends on its arguments alone: SplitMix64, jumped to `index`.
pub fn uniform(seed: u64, index: u64) -> f64 {
    // The seed is mixed first, so that seeds a step apart don't give the same numbers shifted by one.
    let bits = mix(mix(seed).wrapping_add(index.wrapping_add(1).wrapping_mul(GAMMA)));
    (bits >> 11) as f64 / (1u64 << 53) as f64
}

/// The seed of one of a request's choices. The first has the request's own.
pub fn choice_seed(seed: u64, choice: usize) -> u64 {
    if choice == 0 { seed } else { mix(mix(seed) ^ mix(choice as u64)) }
}

/// The token at `fraction` of the way through the weights, in order of id. `None` if all are 0.
pub fn pick(weights: &[f32], fraction: f64, block_sums: &mut Vec<f32>) -> Option<usize> {
    block_sums.clear();
    block_sums.extend(weights.chunks(BLOCK).map(|block| sum_by(block, |weight| weight)));
    let total: f64 = block_sums.iter().copied().map(f64::from).sum();
    let (block, rest) = locate(block_sums, fraction * total)?;
    let (index, _) = locate(weights.chunks(BLOCK).nth(block)?, rest)?;
    Some(block * BLOCK + index)
}

/// The weight that `point` falls in, and how far in. Rounding can push it past the end, and then it falls in
/// the last weight that isn't 0.
fn locate(weights: &[f32], mut point: f64) -> Option<(usize, f64)> {
    let mut found = None;
    for (index, &weight) in weights.iter().enumerate().filter(|&(_, &weight)| weight > 0.0) {
        found = Some((index, point));
        point -= f64::from(weight);
        if point < 0.0 {
            break;
        }
    }
    found
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn generator_is_splitmix64() {
        // Its published first outputs from a state of 0.
        for (index, bits) in (0..).zip([0xE220_A839_7B1D_CDAF_u64, 0x6E78_9E6A_A1B9_65F4]) {
            assert_eq!(uniform(0, index), (bits >> 11) as f64 / 2f64.powi(53));
        }
    }

    #[test]
    fn both_ends_land_on_a_token_with_weight() {
        let mut weights = [0.0; 1000];
        (weights[300], weights[700]) = (0.1, 0.7);
        assert_eq!(
            [0.0, 1.0].map(|fraction| pick(&weights, fraction, &mut Vec::new())),
            [Some(300), Some(700)]
        );
    }
}
