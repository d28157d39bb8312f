//! A product's inputs, rounded to 8 bits with a scale for each group.

use std::ops::Range;

use super::formats::{Format, GROUP, GROUP_WORDS, Split};
use super::lanes::from_shorts;
use crate::kernels::pool::ThreadPool;
use crate::kernels::rows::{Rows, SharedSliceMut};
use crate::kernels::simd::{Isa, dispatch};
use crate::kernels::tile::array;

/// Rows that pass over a group of weights once it is unpacked.
pub const STRIP_ROWS: usize = 32;
/// Fewer groups than this aren't worth handing to another thread.
const TASK_GROUPS: usize = 512;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct RoundedGroup {
    /// Four signed bytes in each word, from -127 to 127.
    pub codes: [u32; GROUP_WORDS],
    /// What the sums of each part of a [`Split`] start from, as two `i16`s. They take away the format's centre.
    pub starts: [u32; 2],
    pub scale: f32,
    /// Of the rounded inputs, for the format's offset.
    pub sum: f32,
}

impl RoundedGroup {
    #[inline(always)]
    fn new<F: Format>(values: &[f32; GROUP]) -> Self {
        // As integers, so that a NaN is the largest and reaches the outputs.
        let largest = f32::from_bits(values.iter().fold(0, |most, value| most.max(value.abs().to_bits())));
        // With the floor, the inverse is finite.
        let (scale, inverse) = (largest / 127.0, 127.0 / largest.max(1e-30));
        // The sum's last place is worth 1, so its low bits are the nearest integer.
        let mut codes = [0_u8; GROUP];
        for (code, value) in codes.iter_mut().zip(values) {
            *code = value.mul_add(inverse, 12_582_912.0).to_bits() as u8;
        }
        let words = codes.as_chunks::<4>().0;

        // A word's first two bytes are summed in one `i16`, and its last two in the other.
        let sums_of = |words: &[[u8; 4]]| {
            let mut bytes = [0_i16; 4];
            for word in words {
                bytes = array(|at| bytes[at].wrapping_add((word[at] as i8).into()));
            }
            [bytes[0].wrapping_add(bytes[1]), bytes[2].wrapping_add(bytes[3])]
        };
        let halves = [sums_of(&words[..GROUP_WORDS / 2]), sums_of(&words[GROUP_WORDS / 2..])];
        let whole: [_; 2] = array(|at| halves[0][at].wrapping_add(halves[1][at]));
        let start = |sums: [i16; 2], center: i16| from_shorts(array(|at| sums[at].wrapping_mul(-center)));
        Self {
            codes: array(|at| u32::from_le_bytes(words[at])),
            starts: match F::SPLIT {
                Split::None => [start(whole, F::CENTER), 0],
                Split::Halves => array(|half| start(halves[half], F::CENTER)),
                Split::Nibbles => [start(whole, F::CENTER / 16), 0],
            },
            scale,
            sum: if F::HAS_OFFSET { scale * f32::from(whole[0].wrapping_add(whole[1])) } else { 0.0 },
        }
    }
}

/// `[strip][group][row of the strip]`. It keeps its memory between products.
#[derive(Default)]
pub struct RoundedInputs {
    groups: Vec<RoundedGroup>,
    rows: usize,
    row_groups: usize,
}

impl RoundedInputs {
    /// An upper bound on what it allocates.
    pub fn bytes(rows: usize, width: usize) -> usize {
        rows * width.div_ceil(GROUP) * size_of::<RoundedGroup>()
    }

    pub(super) fn set<F: Format>(&mut self, isa: Isa, pool: &mut ThreadPool, input: Rows) {
        let (rows, row_groups) = (input.count, input.width / GROUP);
        (self.rows, self.row_groups) = (rows, row_groups);
        if self.groups.len() < rows * row_groups {
            self.groups = vec![RoundedGroup::default(); rows * row_groups];
        }
        let groups = SharedSliceMut::new(&mut self.groups);
        let pieces = (rows.min(STRIP_ROWS) * row_groups).div_ceil(TASK_GROUPS);
        pool.run(rows.div_ceil(STRIP_ROWS) * pieces, |task| {
            let (strip, piece) = (strip_rows(rows, task / pieces), task % pieces);
            let columns = row_groups * piece / pieces..row_groups * (piece + 1) / pieces;
            let first = strip.start * row_groups + columns.start * strip.len();
            // SAFETY: these columns of this strip belong to one task.
            let out = unsafe { groups.part(first, columns.len() * strip.len()) };
            dispatch!(isa, |_simd| {
                for (at, row) in strip.clone().enumerate() {
                    for (column, values) in input.row(row).as_chunks().0[columns.clone()].iter().enumerate() {
                        out[column * strip.len() + at] = RoundedGroup::new::<F>(values);
                    }
                }
            });
        });
    }

    /// Each strip's rows, and their groups.
    #[inline(always)]
    pub(super) fn strips(&self) -> impl Iterator<Item = (Range<usize>, &[RoundedGroup])> {
        (0..self.rows.div_ceil(STRIP_ROWS)).map(|index| {
            let rows = strip_rows(self.rows, index);
            (rows.clone(), &self.groups[rows.start * self.row_groups..rows.end * self.row_groups])
        })
    }
}

fn strip_rows(rows: usize, index: usize) -> Range<usize> {
    index * STRIP_ROWS..rows.min((index + 1) * STRIP_ROWS)
}
