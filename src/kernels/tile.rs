//! The inner loop of every product: a few rows times a few panels, summed in registers.

use std::ops::Range;

use super::element::Element;
use super::simd::{LANES, Simd, Vector};

/// [`LANES`] columns of a matrix, stored row after row.
pub type Panel<E> = [[E; LANES]];

/// Memory to fetch while a tile computes: one stream for each of its panels.
#[derive(Clone, Copy)]
pub struct Prefetch<const PANELS: usize> {
    pub starts: [*const u8; PANELS],
    /// How far the streams move for each row of a panel.
    pub step_bytes: usize,
}

impl<const PANELS: usize> Prefetch<PANELS> {
    /// Fetches `panels` at the pace at which a tile reads its own.
    #[inline(always)]
    pub fn whole<E>(panels: [&Panel<E>; PANELS]) -> Self {
        Self { starts: panels.map(|panel| panel.as_ptr().cast()), step_bytes: size_of::<[E; LANES]>() }
    }
}

/// `sums[r][p] += rows[r] · panels[p]`. Each lane is one chain of fused multiply-adds in index order, whatever
/// the tile's shape: this is what makes results independent of the batch.
#[inline(always)]
pub fn accumulate<S: Simd, E: Element, const ROWS: usize, const PANELS: usize>(
    simd: S,
    sums: &mut [[S::Vector; PANELS]; ROWS],
    rows: [&[f32]; ROWS],
    panels: [&Panel<E>; PANELS],
    prefetch: Prefetch<PANELS>,
) {
    let depth = rows[0].len();
    assert!(rows.iter().all(|row| row.len() == depth) && panels.iter().all(|panel| panel.len() == depth));

    // Not unrolled: the compiler would move the next term's loads up, and push sums out of their registers.
    for index in 0..depth {
        for p in 0..PANELS {
            simd.prefetch(prefetch.starts[p].wrapping_add(index * prefetch.step_bytes));
            // SAFETY: `depth` is the length of every panel.
            let weights = E::widen(simd, unsafe { panels[p].get_unchecked(index) });
            for r in 0..ROWS {
                // SAFETY: `depth` is the length of every row.
                let value = simd.splat(unsafe { *rows[r].get_unchecked(index) });
                sums[r][p] = value.mul_add(weights, sums[r][p]);
            }
        }
    }
}

/// Cuts `0..len` into the fewest runs of at most `most`, as equal as can be: 16 by 6 is 6, 5, 5.
#[inline(always)]
pub fn even_runs(len: usize, most: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let runs = len.div_ceil(most);
    let (short, longer) = (len / runs.max(1), len % runs.max(1));
    let start = move |run: usize| run * short + run.min(longer);
    (0..runs).map(move |run| start(run)..start(run + 1))
}

/// `std::array::from_fn`, but certain to be inlined.
#[inline(always)]
pub fn array<T: Copy, const N: usize>(item: impl Fn(usize) -> T) -> [T; N] {
    let mut items = [item(0); N];
    for (index, slot) in items.iter_mut().enumerate().skip(1) {
        *slot = item(index);
    }
    items
}
