//! The inner loop of quantised products: one group of weights stays in registers while rows pass over it.

use std::ops::Range;

use super::formats::{Format, Group, Split};
use super::inputs::RoundedGroup;
use super::lanes::{GROUP_WORDS, Lanes, from_shorts};
use crate::kernels::simd::LANES;
use crate::kernels::tile::array;

/// Adds each row's product with `group` to its sums, from the lane `first` on. If `ALONE`, there is one row.
#[inline(always)]
pub fn add_rows<F: Format, L: Lanes, const ALONE: bool>(
    lanes: L,
    group: &Group<L>,
    mut inputs: &[RoundedGroup],
    mut sums: &mut [[f32; LANES]],
    first: usize,
) {
    // Several at once, or each operation would wait for the one before it.
    if !ALONE {
        (inputs, sums) = add_tiles::<F, L, 4>(lanes, group, inputs, sums, first);
    }
    if const { !ALONE || F::PLANES == 2 } {
        (inputs, sums) = add_tiles::<F, L, 2>(lanes, group, inputs, sums, first);
    }
    if const { F::PLANES == 1 } {
        add_tiles::<F, L, 1>(lanes, group, inputs, sums, first);
    }
}

/// Takes `TILE` inputs at a time, each a plane of a row, and returns those that are left over.
#[inline(always)]
fn add_tiles<'a, 'b, F: Format, L: Lanes, const TILE: usize>(
    lanes: L,
    group: &Group<L>,
    inputs: &'a [RoundedGroup],
    sums: &'b mut [[f32; LANES]],
    first: usize,
) -> (&'a [RoundedGroup], &'b mut [[f32; LANES]]) {
    let (tiles, inputs_left) = inputs.as_chunks::<TILE>();
    let (sums, sums_left) = sums.split_at_mut(tiles.len() * TILE / F::PLANES);
    for (inputs, sums) in tiles.iter().zip(sums.chunks_exact_mut(TILE / F::PLANES)) {
        let dots = dots::<F, L, TILE>(lanes, group, inputs);
        for (row, sums) in sums.iter_mut().enumerate() {
            let (at, out) = (row * F::PLANES, &mut sums[first..]);
            let dot = if F::PLANES == 1 { dots[at] } else { lanes.add(dots[at], dots[at + 1]) };
            let scale = group.scale * lanes.float(inputs[at].scale);
            let mut sum = lanes.mul_add(lanes.to_float(dot), scale, lanes.load_float(out));
            if F::HAS_OFFSET {
                sum = lanes.mul_add(group.offset, lanes.float(inputs[at].sum), sum);
            }
            lanes.store_float(sum, out);
        }
    }
    (inputs_left, sums_left)
}

/// Each input's exact sum of products, as an `i32`.
#[inline(always)]
fn dots<F: Format, L: Lanes, const TILE: usize>(
    lanes: L,
    group: &Group<L>,
    inputs: &[RoundedGroup; TILE],
) -> [L::Word; TILE] {
    const HALF: usize = GROUP_WORDS / 2;
    let [first, second] = group.multipliers;
    match F::SPLIT {
        Split::None => term::<F, L, TILE>(lanes, group, inputs, 0..GROUP_WORDS, [first; 2]),
        Split::Nibbles => term::<F, L, TILE>(
            lanes,
            group,
            inputs,
            0..GROUP_WORDS,
            [first, lanes.word(from_shorts([16; 2]))],
        ),
        Split::Halves => {
            let low = term::<F, L, TILE>(lanes, group, inputs, 0..HALF, [first; 2]);
            let high = term::<F, L, TILE>(lanes, group, inputs, HALF..GROUP_WORDS, [second; 2]);
            array(
                #[inline(always)]
                |at| lanes.add(low[at], high[at]),
            )
        }
    }
}

/// Sums some words' products in `i16`s, and widens them with one multiplier for even inputs and one for odd.
#[inline(always)]
fn term<F: Format, L: Lanes, const TILE: usize>(
    lanes: L,
    group: &Group<L>,
    inputs: &[RoundedGroup; TILE],
    words: Range<usize>,
    multipliers: [L::Word; 2],
) -> [L::Word; TILE] {
    let mut sums: [_; TILE] = array(
        #[inline(always)]
        |at| match F::HAS_OFFSET {
            true => lanes.multiply_bytes(group.codes[words.start], lanes.word(inputs[at].word(words.start))),
            false => lanes.word(inputs[at].starts[usize::from(words.start > 0)]),
        },
    );
    for word in words.start + usize::from(F::HAS_OFFSET)..words.end {
        for at in 0..TILE {
            sums[at] =
                lanes.add_byte_products(sums[at], group.codes[word], lanes.word(inputs[at].word(word)));
        }
    }
    array(
        #[inline(always)]
        |at| lanes.multiply_shorts(sums[at], multipliers[at % 2]),
    )
}
