//! Rounded rows times quantised panels.

use std::ops::Range;

use super::formats::{Format, planes, with_format};
use super::inputs::{RoundedGroup, RoundedInputs, STRIP_ROWS};
use super::lanes::Lanes;
use super::panels::{Layout, Panels};
use super::tile::{self, RowSums, unroll};
#[cfg(target_arch = "x86_64")]
use super::vnni::Vnni;
use crate::kernels::Cpu;
use crate::kernels::epilogue::Output;
use crate::kernels::memory::CACHE_LINE_BYTES;
use crate::kernels::rows::Rows;
use crate::kernels::simd::{Isa, LANES, Plain, Simd};
use crate::kernels::tile::array;

/// A task's panels. They stay in the L2 cache while every strip of rows passes over them.
const TASK_PANELS: usize = 4;
/// More than any block of a panel, since a block is not read in order.
const PREFETCH_BYTES: usize = 4096;

pub fn multiply(cpu: &mut Cpu, input: Rows, weights: &Panels, out: &Output) {
    with_format!(weights.weight_type, |F| match cpu.isa {
        Isa::Plain => run::<F, _, 1>(Plain, cpu, input, weights, out),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(avx2) => run::<F, _, 1>(avx2, cpu, input, weights, out),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(avx512) => match Vnni::detect(avx512) {
            Some(vnni) => run::<F, _, 2>(vnni, cpu, input, weights, out),
            None => run::<F, _, 1>(avx512.narrow(), cpu, input, weights, out),
        },
    });
}

/// The registers have room for a group of each of `WIDTH` panels.
fn run<F: Format, L: Lanes, const WIDTH: usize>(
    lanes: L,
    cpu: &mut Cpu,
    input: Rows,
    weights: &Panels,
    out: &Output,
) {
    cpu.rounded.set::<F, L>(lanes, &mut cpu.pool, input);
    let product = Product { input: &cpu.rounded, weights, out };
    cpu.pool.run(out.panels().div_ceil(TASK_PANELS), |task| {
        let panels = task * TASK_PANELS..out.panels().min((task + 1) * TASK_PANELS);
        lanes.enter(
            #[inline(always)]
            || product.task::<F, L, WIDTH>(lanes, panels),
        );
    });
}

struct Product<'a> {
    input: &'a RoundedInputs,
    weights: &'a Panels,
    out: &'a Output<'a>,
}

#[repr(align(64))]
struct Sums<const WIDTH: usize, const ROWS: usize>([RowSums<WIDTH>; ROWS]);

impl Product<'_> {
    #[inline(always)]
    fn task<F: Format, L: Lanes, const WIDTH: usize>(&self, lanes: L, panels: Range<usize>) {
        for (rows, inputs) in self.input.strips() {
            if const { L::COUNT > 1 } && rows.len() == 1 {
                // A copy of the loop, which reads memory in one stream and keeps its sums in registers.
                self.strip::<F, L, 1, 1>(lanes, rows, inputs, panels.clone());
            } else {
                self.strip::<F, L, WIDTH, STRIP_ROWS>(lanes, rows, inputs, panels.clone());
            }
        }
    }

    /// There are at most `ROWS` rows.
    #[inline(always)]
    fn strip<F: Format, L: Lanes, const WIDTH: usize, const ROWS: usize>(
        &self,
        lanes: L,
        rows: Range<usize>,
        inputs: &[RoundedGroup],
        panels: Range<usize>,
    ) {
        let (simd, mut sums) = (lanes.simd(), Sums([[[0.0; LANES]; WIDTH]; ROWS]));
        let sums = &mut sums.0[..if ROWS == 1 { 1 } else { rows.len() }];
        for first in panels.clone().step_by(WIDTH) {
            // Past the last panel the tile repeats it, and drops those sums.
            let weights = array(|p| self.weights.panel((first + p).min(panels.end - 1)));
            accumulate::<F, L, WIDTH, ROWS>(lanes, weights, inputs, sums);
            for (row, sums) in rows.clone().zip(&mut *sums) {
                for (panel, sums) in (first..panels.end).zip(sums) {
                    // SAFETY: a panel belongs to one task.
                    unsafe { self.out.store(simd, row, panel, simd.load(&std::mem::take(sums))) }
                }
            }
        }
    }
}

#[inline(always)]
fn accumulate<F: Format, L: Lanes, const WIDTH: usize, const ROWS: usize>(
    lanes: L,
    panels: [&[u32]; WIDTH],
    mut inputs: &[RoundedGroup],
    sums: &mut [RowSums<WIDTH>],
) {
    for block in 0..panels[0].len() / Layout::<F>::WORDS {
        if const { ROWS == 1 && L::COUNT > 1 } {
            // With a constant index, a group's place in its block costs nothing.
            unroll!(index in F::GROUPS => add_group::<F, L, WIDTH, ROWS>(lanes, panels, block, index, &mut inputs, sums));
        } else {
            for index in 0..F::GROUPS {
                add_group::<F, L, WIDTH, ROWS>(lanes, panels, block, index, &mut inputs, sums);
            }
        }
    }
}

/// Adds the products with one group of a block of each panel, and moves `inputs` on to the next.
#[inline(always)]
fn add_group<F: Format, L: Lanes, const WIDTH: usize, const ROWS: usize>(
    lanes: L,
    panels: [&[u32]; WIDTH],
    block: usize,
    index: usize,
    inputs: &mut &[RoundedGroup],
    sums: &mut [RowSums<WIDTH>],
) {
    let group_bytes = Layout::<F>::WORDS * size_of::<u32>() / F::GROUPS;
    prefetch(lanes.simd(), panels, (block * F::GROUPS + index) * group_bytes, group_bytes);
    let rows;
    (rows, *inputs) = inputs.split_at(sums.len() * const { planes::<F, L>() });
    for part in 0..LANES / L::COUNT {
        let first = part * L::COUNT;
        let groups = array(
            #[inline(always)]
            |p| F::unpack(Layout::<F>::block(lanes, &panels[p][block * Layout::<F>::WORDS..], first), index),
        );
        tile::add_rows::<F, L, WIDTH, ROWS>(lanes, &groups, rows, sums, first);
    }
}

/// Fetches `bytes` of each panel, some way past `offset`. From a panel's end it goes on in the one that will replace it.
#[inline(always)]
fn prefetch<S: Simd, const WIDTH: usize>(simd: S, panels: [&[u32]; WIDTH], offset: usize, bytes: usize) {
    let (ahead, panel_bytes) = (offset + PREFETCH_BYTES, size_of_val(panels[0]));
    let ahead = if ahead < panel_bytes { ahead } else { ahead + (WIDTH - 1) * panel_bytes };
    for panel in panels {
        for line in 0..bytes.div_ceil(CACHE_LINE_BYTES) {
            simd.prefetch(panel.as_ptr().cast::<u8>().wrapping_add(ahead + line * CACHE_LINE_BYTES));
        }
    }
}
