//! A product's inputs, rounded to 8 bits with a scale for each group.

use std::ops::Range;

use super::formats::{Format, Split, planes, split};
use super::lanes::{GROUP, Lanes, from_shorts};
use crate::kernels::pool::ThreadPool;
use crate::kernels::rows::{Rows, SharedSliceMut};
use crate::kernels::tile::array;

/// Rows that pass over a group of weights once it is unpacked.
pub const STRIP_ROWS: usize = 32;
/// Fewer groups than this aren't worth handing to another thread.
const TASK_GROUPS: usize = 512;

#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct RoundedGroup {
    /// From -127 to 127.
    codes: [i8; GROUP],
    /// What the sums of each part of a [`Split`] start from. They take away the format's centre.
    pub starts: [u32; 2],
    pub scale: f32,
    /// Of the rounded inputs, for the format's offset.
    pub sum: f32,
}

impl RoundedGroup {
    /// Rounds `values` into the format's planes.
    #[inline(always)]
    fn round<F: Format, L: Lanes>(lanes: L, values: &[f32; GROUP], out: &mut [Self]) {
        // A NaN reaches the outputs through the scale. With the floor, the factor is finite.
        let largest = lanes.largest_magnitude(values);
        let (scale, codes) = (largest / 127.0, lanes.round(values, 127.0 / largest.max(1e-30)));
        if const { planes::<F, L>() == 2 } {
            out[0].codes = array(
                #[inline(always)]
                |at| codes[at] << 4 >> 4,
            );
            out[1].codes = array(
                #[inline(always)]
                |at| (codes[at] >> 4).wrapping_add(codes[at] >> 3 & 1),
            );
        } else {
            out[0].codes = codes;
        }
        for plane in &mut out[..const { planes::<F, L>() }] {
            let halves = lanes.sum_halves(&plane.codes);
            let whole: [_; 2] = array(|at| halves[0][at].wrapping_add(halves[1][at]));
            let start = |sums: [i16; 2]| match L::HAS_WIDE_SUMS {
                true => (i32::from(sums[0].wrapping_add(sums[1])) * -i32::from(F::CENTER)) as u32,
                false => from_shorts(array(|at| sums[at].wrapping_mul(-F::CENTER))),
            };
            plane.scale = scale;
            match (F::HAS_OFFSET, const { split::<F, L>() }) {
                (true, _) => plane.sum = scale * f32::from(whole[0].wrapping_add(whole[1])),
                (false, Split::Halves) => plane.starts = array(|half| start(halves[half])),
                (false, _) => plane.starts[0] = start(whole),
            }
        }
    }

    #[inline(always)]
    pub fn word(&self, index: usize) -> u32 {
        let codes = &self.codes.as_chunks::<4>().0[index];
        u32::from_le_bytes(array(|at| codes[at] as u8))
    }
}

/// `[strip][group][row of the strip][plane]`. It keeps its memory between products.
#[derive(Default)]
pub struct RoundedInputs {
    groups: Vec<RoundedGroup>,
    rows: usize,
    row_len: usize,
}

impl RoundedInputs {
    /// An upper bound on what it allocates.
    pub fn bytes(rows: usize, width: usize) -> usize {
        2 * rows * width.div_ceil(GROUP) * size_of::<RoundedGroup>()
    }

    pub(super) fn set<F: Format, L: Lanes>(&mut self, lanes: L, pool: &mut ThreadPool, input: Rows) {
        let (rows, columns) = (input.count, input.width / GROUP);
        let row_len = columns * const { planes::<F, L>() };
        (self.rows, self.row_len) = (rows, row_len);
        if self.groups.len() < rows * row_len {
            self.groups = vec![RoundedGroup::default(); rows * row_len];
        }
        let groups = SharedSliceMut::new(&mut self.groups);
        let pieces = (rows.min(STRIP_ROWS) * columns).div_ceil(TASK_GROUPS);
        pool.run(rows.div_ceil(STRIP_ROWS) * pieces, |task| {
            let (strip, piece) = (strip_rows(rows, task / pieces), task % pieces);
            let (columns, column_len) = (
                columns * piece / pieces..columns * (piece + 1) / pieces,
                strip.len() * const { planes::<F, L>() },
            );
            // SAFETY: these columns of this strip belong to one task.
            let out = unsafe {
                groups.part(strip.start * row_len + columns.start * column_len, columns.len() * column_len)
            };
            lanes.enter(
                #[inline(always)]
                || {
                    for (at, row) in strip.clone().enumerate() {
                        for (column, values) in
                            input.row(row).as_chunks().0[columns.clone()].iter().enumerate()
                        {
                            RoundedGroup::round::<F, L>(
                                lanes,
                                values,
                                &mut out[column * column_len + at * const { planes::<F, L>() }..],
                            );
                        }
                    }
                },
            );
        });
    }

    /// Each strip's rows, and their groups.
    #[inline(always)]
    pub(super) fn strips(&self) -> impl Iterator<Item = (Range<usize>, &[RoundedGroup])> {
        (0..self.rows.div_ceil(STRIP_ROWS)).map(|index| {
            let rows = strip_rows(self.rows, index);
            (rows.clone(), &self.groups[rows.start * self.row_len..rows.end * self.row_len])
        })
    }
}

fn strip_rows(rows: usize, index: usize) -> Range<usize> {
    index * STRIP_ROWS..rows.min((index + 1) * STRIP_ROWS)
}
