//! A few rows times weights that lie as PyTorch keeps them, one output after another.
//!
//! Nothing is packed: with so few rows, packing the weights takes longer than multiplying by them.
//! With AVX-512 a register holds the eight sums of two rows, so the results have the same bits as with AVX2.

use std::arch::x86_64::*;
use std::ops::Range;

use super::rows::{Rows, RowsMut};
use super::simd::{Avx2, Avx512};
use super::tile::{array, even_runs};

const LANES: usize = 8;
/// Twelve registers of sums, three of inputs and one of weights.
const TILE_ROWS: usize = 3;
const TILE_OUTPUTS: usize = 4;
/// With AVX-512: 24 registers of sums, four of weights and one of inputs.
const TILE_PAIRS: usize = 6;
/// This many weights stay in the L1 cache while every row passes over them.
const STRIP_WEIGHTS: usize = 2048;

/// `out = input · weightsᵀ + keep * out`
pub struct Linear<'a> {
    input: Rows<'a>,
    weights: &'a [f32],
    /// Where it is zero, `out` may hold anything.
    keep: f32,
    out: RowsMut<'a>,
    /// True only on a CPU with AVX-512.
    in_pairs: bool,
}

impl<'a> Linear<'a> {
    /// Whether these sizes are whole tiles and vectors, as they must be.
    pub fn fits(outputs: usize, depth: usize) -> bool {
        outputs > 0 && outputs.is_multiple_of(TILE_OUTPUTS) && depth > 0 && depth.is_multiple_of(LANES)
    }

    pub fn new(_proof: Avx2, input: Rows<'a>, weights: &'a [f32], keep: f32, out: RowsMut<'a>) -> Self {
        assert!(Self::fits(out.width, input.width));
        assert_eq!((input.count, weights.len()), (out.count, out.width * input.width));
        Self { input, weights, keep, out, in_pairs: input.count > 1 && Avx512::detect().is_some() }
    }

    /// Computes one of `parts` equal shares of the outputs.
    ///
    /// # Safety
    ///
    /// Calls that overlap in time must have the same `parts`, and each its own `part`.
    pub unsafe fn run(&self, part: usize, parts: usize) {
        let tiles = self.out.width / TILE_OUTPUTS;
        let (first, end) = (tiles * part / parts, tiles * (part + 1) / parts);
        let strip_tiles = STRIP_WEIGHTS.div_ceil(TILE_OUTPUTS * self.input.width);
        let runs = match self.in_pairs {
            false => even_runs(self.input.count, TILE_ROWS),
            true => even_runs(self.input.count.div_ceil(2), TILE_PAIRS),
        };
        for first in (first..end).step_by(strip_tiles) {
            for run in runs.clone() {
                let tiles = first..end.min(first + strip_tiles);
                // SAFETY: `new` was shown an `Avx2`, which with `in_pairs` proves the features. The tiles are this
                // part's.
                unsafe {
                    match (self.in_pairs, run.len()) {
                        (false, 1) => self.strip::<1>(run.start, tiles),
                        (false, 2) => self.strip::<2>(run.start, tiles),
                        (false, _) => self.strip::<TILE_ROWS>(run.start, tiles),
                        (true, 1) => self.paired_strip::<1>(run.start, tiles),
                        (true, 2) => self.paired_strip::<2>(run.start, tiles),
                        (true, 3) => self.paired_strip::<3>(run.start, tiles),
                        (true, 4) => self.paired_strip::<4>(run.start, tiles),
                        (true, 5) => self.paired_strip::<5>(run.start, tiles),
                        (true, _) => self.paired_strip::<TILE_PAIRS>(run.start, tiles),
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// No other thread may have these tiles.
    #[target_feature(enable = "avx2,fma")]
    unsafe fn strip<const ROWS: usize>(&self, first_row: usize, tiles: Range<usize>) {
        let depth = self.input.width;
        let rows: [_; ROWS] = array(|r| self.input.row(first_row + r).as_ptr());
        for first in tiles.map(|tile| tile * TILE_OUTPUTS) {
            let weights = self.weights[first * depth..][..TILE_OUTPUTS * depth].as_ptr();
            let mut sums = [[_mm256_setzero_ps(); TILE_OUTPUTS]; ROWS];
            for at in (0..depth / LANES).map(|vector| vector * LANES) {
                // SAFETY: a row has `depth` values, which is a whole number of vectors.
                let values: [_; ROWS] = array(|r| unsafe { _mm256_loadu_ps(rows[r].add(at)) });
                #[expect(clippy::needless_range_loop, reason = "it is the inner index of `sums`")]
                for o in 0..TILE_OUTPUTS {
                    // SAFETY: so has each of the tile's outputs.
                    let weights = unsafe { _mm256_loadu_ps(weights.add(o * depth + at)) };
                    for r in 0..ROWS {
                        sums[r][o] = _mm256_fmadd_ps(values[r], weights, sums[r][o]);
                    }
                }
            }
            for (r, sums) in sums.into_iter().enumerate() {
                // SAFETY: the caller's promise.
                unsafe { self.store(first_row + r, first, totals(sums)) }
            }
        }
    }

    /// An odd last row is paired with itself.
    ///
    /// # Safety
    ///
    /// No other thread may have these tiles.
    #[target_feature(enable = "avx2,fma,avx512f,avx512dq")]
    unsafe fn paired_strip<const PAIRS: usize>(&self, first_pair: usize, tiles: Range<usize>) {
        let (depth, last_row) = (self.input.width, self.input.count - 1);
        let row = |pair: usize, half: usize| last_row.min(2 * (first_pair + pair) + half);
        let pairs: [[_; 2]; PAIRS] = array(|p| array(|half| self.input.row(row(p, half)).as_ptr()));
        for first in tiles.map(|tile| tile * TILE_OUTPUTS) {
            let weights = self.weights[first * depth..][..TILE_OUTPUTS * depth].as_ptr();
            let mut sums = [[_mm512_setzero_ps(); TILE_OUTPUTS]; PAIRS];
            for at in (0..depth / LANES).map(|vector| vector * LANES) {
                // SAFETY: each row and each output has `depth` values, which is a whole number of vectors.
                let load = |values: *const f32| unsafe { _mm256_loadu_ps(values.add(at)) };
                let weights: [_; TILE_OUTPUTS] =
                    array(|o| _mm512_broadcast_f32x8(load(weights.wrapping_add(o * depth))));
                for (sums, [low, high]) in sums.iter_mut().zip(pairs) {
                    let values = _mm512_insertf32x8::<1>(_mm512_castps256_ps512(load(low)), load(high));
                    *sums = array(|o| _mm512_fmadd_ps(values, weights[o], sums[o]));
                }
            }
            for (p, sums) in sums.into_iter().enumerate() {
                let [low, high] = paired_totals(sums);
                // SAFETY: the caller's promise.
                unsafe {
                    self.store(row(p, 0), first, low);
                    if row(p, 1) > row(p, 0) {
                        self.store(row(p, 1), first, high);
                    }
                }
            }
        }
    }

    /// # Safety
    ///
    /// No other thread may have the tile that begins at `first`.
    #[inline]
    #[target_feature(enable = "avx2,fma")]
    unsafe fn store(&self, row: usize, first: usize, totals: __m128) {
        // SAFETY: the part is four floats, and the caller promises that they are ours.
        unsafe {
            let out = self.out.part(row, first..first + TILE_OUTPUTS).as_mut_ptr();
            let kept = if self.keep == 0.0 { _mm_setzero_ps() } else { _mm_loadu_ps(out) };
            _mm_storeu_ps(out, _mm_fmadd_ps(kept, _mm_set1_ps(self.keep), totals));
        }
    }
}

/// The sum of each vector's lanes.
#[inline]
#[target_feature(enable = "avx2")]
fn totals([a, b, c, d]: [__m256; TILE_OUTPUTS]) -> __m128 {
    let pair = |a, b| _mm256_add_ps(_mm256_unpacklo_ps(a, b), _mm256_unpackhi_ps(a, b));
    let (ab, cd) = (pair(a, b), pair(c, d));
    let halves = _mm256_add_ps(_mm256_shuffle_ps::<0x44>(ab, cd), _mm256_shuffle_ps::<0xee>(ab, cd));
    _mm_add_ps(_mm256_castps256_ps128(halves), _mm256_extractf128_ps::<1>(halves))
}

/// [`totals`] of each half of the vectors, added in the same order.
#[inline]
#[target_feature(enable = "avx512f")]
fn paired_totals([a, b, c, d]: [__m512; TILE_OUTPUTS]) -> [__m128; 2] {
    let pair = |a, b| _mm512_add_ps(_mm512_unpacklo_ps(a, b), _mm512_unpackhi_ps(a, b));
    let (ab, cd) = (pair(a, b), pair(c, d));
    let quarters = _mm512_add_ps(_mm512_shuffle_ps::<0x44>(ab, cd), _mm512_shuffle_ps::<0xee>(ab, cd));
    let halves = _mm512_add_ps(quarters, _mm512_shuffle_f32x4::<0xb1>(quarters, quarters));
    [_mm512_castps512_ps128(halves), _mm512_extractf32x4_ps::<2>(halves)]
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{assert_close, random};

    #[test]
    fn any_number_of_parts_gives_a_scalar_loops_result() {
        let Some(avx2) = Avx2::detect() else { return };
        let mut rng = fastrand::Rng::with_seed(1);
        for rows in 1..28 {
            let (outputs, depth) = (TILE_OUTPUTS * rng.usize(1..20), LANES * rng.usize(1..80));
            let (input, weights) = (random(&mut rng, rows * depth), random(&mut rng, outputs * depth));
            let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(x, w)| x * w).sum::<f32>();
            let dots = || input.chunks(depth).flat_map(|x| weights.chunks(depth).map(|w| dot(x, w)));
            for (keep, before, added) in [(0.0, f32::NAN, 0.0), (0.5, 6.0, 3.0)] {
                let (mut out, parts) = (vec![before; rows * outputs], rng.usize(1..8));
                let (x, y) = (Rows::new(&input, depth), RowsMut::new(&mut out, outputs));
                let linear = Linear::new(avx2, x, &weights, keep, y);
                // SAFETY: the calls come one after another.
                (0..parts).for_each(|part| unsafe { linear.run(part, parts) });
                assert_close(&out, &dots().map(|dot| dot + added).collect::<Vec<_>>(), 1e-4);
            }
        }
    }

    #[test]
    fn a_row_has_the_same_bits_alone_as_in_any_batch() {
        let Some(avx2) = Avx2::detect() else { return };
        let (mut rng, outputs, depth) = (fastrand::Rng::with_seed(2), 3 * TILE_OUTPUTS, 9 * LANES);
        let weights = random(&mut rng, outputs * depth);
        let multiply = |input: &[f32]| {
            let mut out = vec![0.3; input.len() / depth * outputs];
            let linear =
                Linear::new(avx2, Rows::new(input, depth), &weights, 1.0, RowsMut::new(&mut out, outputs));
            // SAFETY: it is the only call.
            unsafe { linear.run(0, 1) };
            out
        };
        for rows in 2..28 {
            let input = random(&mut rng, rows * depth);
            assert_eq!(multiply(&input), input.chunks(depth).flat_map(multiply).collect::<Vec<_>>());
        }
    }
}
