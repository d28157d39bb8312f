//! The inner loop of quantised products: a group of weights stays in registers while rows pass over it.
//!
//! A tile is a register of outputs from each of `WIDTH` panels, and `HEIGHT` inputs. Each input is a plane of a row.

use super::formats::{Format, Group, Split, planes, split};
use super::inputs::RoundedGroup;
use super::lanes::{GROUP_WORDS, Lanes};
use crate::kernels::simd::LANES;
use crate::kernels::tile::array;

/// One row's sums for each panel of a tile.
pub type RowSums<const WIDTH: usize> = [[f32; LANES]; WIDTH];

/// Repeats `$body` for each index below `$len`, which is a constant of at most 8. The compiler wouldn't for a long body.
macro_rules! unroll {
    ($index:ident in $len:expr => $body:expr) => {
        unroll!($index, $len, $body, 0 1 2 3 4 5 6 7)
    };
    ($index:ident, $len:expr, $body:expr, $($value:literal)*) => {$(
        if const { $value < $len } {
            let $index: usize = $value;
            $body;
        }
    )*};
}
pub(super) use unroll;

/// Adds each row's products with `groups` to its sums, from the lane `first` on. There are at most `ROWS` rows.
#[inline(always)]
pub fn add_rows<F: Format, L: Lanes, const WIDTH: usize, const ROWS: usize>(
    lanes: L,
    groups: &[Group<L>; WIDTH],
    mut inputs: &[RoundedGroup],
    mut sums: &mut [RowSums<WIDTH>],
    first: usize,
) {
    // Several at once, or each operation would wait for the one before it.
    if const { ROWS > 1 && L::COUNT > 1 } {
        (inputs, sums) = add_tiles::<F, L, WIDTH, 4>(lanes, groups, inputs, sums, first);
    }
    if const { ROWS > 1 && L::COUNT > 1 || planes::<F, L>() == 2 } {
        (inputs, sums) = add_tiles::<F, L, WIDTH, 2>(lanes, groups, inputs, sums, first);
    }
    if const { planes::<F, L>() == 1 } {
        add_tiles::<F, L, WIDTH, 1>(lanes, groups, inputs, sums, first);
    }
}

/// Takes `HEIGHT` inputs at a time, and returns those that are left over.
#[inline(always)]
fn add_tiles<'a, 'b, F: Format, L: Lanes, const WIDTH: usize, const HEIGHT: usize>(
    lanes: L,
    groups: &[Group<L>; WIDTH],
    inputs: &'a [RoundedGroup],
    sums: &'b mut [RowSums<WIDTH>],
    first: usize,
) -> (&'a [RoundedGroup], &'b mut [RowSums<WIDTH>]) {
    let planes = const { planes::<F, L>() };
    let (tiles, inputs_left) = inputs.as_chunks::<HEIGHT>();
    let (sums, sums_left) = sums.split_at_mut(tiles.len() * HEIGHT / planes);
    for (inputs, sums) in tiles.iter().zip(sums.chunks_exact_mut(HEIGHT / planes)) {
        let dots = dots::<F, L, WIDTH, HEIGHT>(lanes, groups, inputs);
        for (row, sums) in sums.iter_mut().enumerate() {
            let at = row * planes;
            let (input_scale, input_sum) = (lanes.float(inputs[at].scale), lanes.float(inputs[at].sum));
            for ((group, dots), sums) in groups.iter().zip(&dots).zip(sums) {
                let out = &mut sums[first..];
                let dot = if planes == 1 { dots[at] } else { lanes.add(dots[at], dots[at + 1]) };
                let mut sum =
                    lanes.mul_add(lanes.to_float(dot), group.scale * input_scale, lanes.load_float(out));
                if F::HAS_OFFSET {
                    sum = lanes.mul_add(group.offset, input_sum, sum);
                }
                lanes.store_float(sum, out);
            }
        }
    }
    (inputs_left, sums_left)
}

/// Each exact sum of products, as an `i32`.
#[inline(always)]
fn dots<F: Format, L: Lanes, const WIDTH: usize, const HEIGHT: usize>(
    lanes: L,
    groups: &[Group<L>; WIDTH],
    inputs: &[RoundedGroup; HEIGHT],
) -> [[L::Word; HEIGHT]; WIDTH] {
    if const { !matches!(split::<F, L>(), Split::Halves) } {
        return term::<F, L, WIDTH, HEIGHT, GROUP_WORDS>(lanes, groups, inputs, 0);
    }
    let mut dots = term::<F, L, WIDTH, HEIGHT, { GROUP_WORDS / 2 }>(lanes, groups, inputs, 0);
    let high = term::<F, L, WIDTH, HEIGHT, { GROUP_WORDS / 2 }>(lanes, groups, inputs, 1);
    for p in 0..WIDTH {
        for at in 0..HEIGHT {
            dots[p][at] = lanes.add(dots[p][at], high[p][at]);
        }
    }
    dots
}

/// The sums of products with one part of a group, which has `WORDS` words, times their multiplier.
#[inline(always)]
fn term<F: Format, L: Lanes, const WIDTH: usize, const HEIGHT: usize, const WORDS: usize>(
    lanes: L,
    groups: &[Group<L>; WIDTH],
    inputs: &[RoundedGroup; HEIGHT],
    part: usize,
) -> [[L::Word; HEIGHT]; WIDTH] {
    let starts = array(
        #[inline(always)]
        |at| lanes.word(inputs[at].starts[part]),
    );
    let mut sums = [starts; WIDTH];
    unroll!(word in WORDS => for at in 0..HEIGHT {
        let input = lanes.word(inputs[at].word(part * WORDS + word));
        for p in 0..WIDTH {
            let codes = groups[p].codes[part * WORDS + word];
            sums[p][at] = match F::HAS_OFFSET && word == 0 {
                true => lanes.multiply_bytes(codes, input),
                false => lanes.add_byte_products(sums[p][at], codes, input),
            };
        }
    });
    for p in 0..WIDTH {
        for at in 0..HEIGHT {
            let multiplier = match F::HAS_MULTIPLIERS {
                true => groups[p].multipliers[part],
                false => lanes.multiplier([1, 16][at % const { planes::<F, L>() }]),
            };
            sums[p][at] = lanes.finish_sum(sums[p][at], multiplier);
        }
    }
    sums
}
