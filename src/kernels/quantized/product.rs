//! Rounded rows times quantised panels.

use std::ops::Range;
use std::slice::from_mut;

use super::formats::{Format, with_format};
use super::inputs::{RoundedGroup, RoundedInputs, STRIP_ROWS};
use super::lanes::Lanes;
use super::panels::{Layout, Panels};
use super::tile;
use crate::kernels::Cpu;
use crate::kernels::epilogue::Output;
use crate::kernels::memory::CACHE_LINE_BYTES;
use crate::kernels::rows::Rows;
use crate::kernels::simd::{Isa, LANES, Plain};

/// A task's panels. They stay in the L2 cache while every strip of rows passes over them.
const TASK_PANELS: usize = 4;
const PREFETCH_BYTES: usize = 4096;

pub fn multiply(cpu: &mut Cpu, input: Rows, weights: &Panels, out: &Output) {
    with_format!(weights.weight_type, |F| match cpu.isa {
        Isa::Plain => run::<F, _>(Plain, cpu, input, weights, out),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx2(avx2) => run::<F, _>(avx2, cpu, input, weights, out),
        #[cfg(target_arch = "x86_64")]
        Isa::Avx512(avx512) => run::<F, _>(avx512.narrow(), cpu, input, weights, out),
    });
}

fn run<F: Format, L: Lanes>(lanes: L, cpu: &mut Cpu, input: Rows, weights: &Panels, out: &Output) {
    cpu.rounded.set::<F, L>(lanes, &mut cpu.pool, input);
    let product = Product { input: &cpu.rounded, weights, out };
    cpu.pool.run(out.panels().div_ceil(TASK_PANELS), |task| {
        let panels = task * TASK_PANELS..out.panels().min((task + 1) * TASK_PANELS);
        lanes.enter(
            #[inline(always)]
            || product.task::<F, L>(lanes, panels),
        );
    });
}

struct Product<'a> {
    input: &'a RoundedInputs,
    weights: &'a Panels,
    out: &'a Output<'a>,
}

#[repr(align(64))]
struct Sums([[f32; LANES]; STRIP_ROWS]);

impl Product<'_> {
    #[inline(always)]
    fn task<F: Format, L: Lanes>(&self, lanes: L, panels: Range<usize>) {
        let mut sums = Sums([[0.0; LANES]; STRIP_ROWS]);
        for (rows, inputs) in self.input.strips() {
            let sums = &mut sums.0[..rows.len()];
            for panel in panels.clone() {
                let weights = self.weights.panel(panel);
                match sums {
                    // A copy of the loop, in which weights and sums stay in registers.
                    [only] if const { L::COUNT > 1 } => {
                        accumulate::<F, L, true>(lanes, weights, inputs, from_mut(only))
                    }
                    _ => accumulate::<F, L, false>(lanes, weights, inputs, sums),
                }
                for (row, sums) in rows.clone().zip(&mut *sums) {
                    // SAFETY: a panel belongs to one task.
                    unsafe { self.out.store(lanes, row, panel, lanes.load(&std::mem::take(sums))) }
                }
            }
        }
    }
}

#[inline(always)]
fn accumulate<F: Format, L: Lanes, const ALONE: bool>(
    lanes: L,
    panel: &[u32],
    mut inputs: &[RoundedGroup],
    sums: &mut [[f32; LANES]],
) {
    for packed in panel.chunks_exact(Layout::<F>::WORDS) {
        if ALONE {
            // With a constant index, a group's place in its block costs nothing.
            macro_rules! unrolled {
                ($($index:literal)*) => {$(
                    if const { $index < F::GROUPS } {
                        add_group::<F, L, ALONE>(lanes, packed, $index, &mut inputs, sums);
                    }
                )*};
            }
            unrolled!(0 1 2 3 4 5 6 7);
        } else {
            for index in 0..F::GROUPS {
                add_group::<F, L, ALONE>(lanes, packed, index, &mut inputs, sums);
            }
        }
    }
}

/// Adds the products with one group of a block, and moves `inputs` on to the next.
#[inline(always)]
fn add_group<F: Format, L: Lanes, const ALONE: bool>(
    lanes: L,
    packed: &[u32],
    index: usize,
    inputs: &mut &[RoundedGroup],
    sums: &mut [[f32; LANES]],
) {
    let group_bytes = size_of_val(packed) / F::GROUPS;
    let ahead = packed.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + index * group_bytes);
    for line in 0..group_bytes.div_ceil(CACHE_LINE_BYTES) {
        lanes.prefetch(ahead.wrapping_add(line * CACHE_LINE_BYTES));
    }
    let rows;
    (rows, *inputs) = inputs.split_at(sums.len() * F::PLANES);
    for part in 0..LANES / L::COUNT {
        let first = part * L::COUNT;
        let group = F::unpack(Layout::<F>::block(lanes, packed, first), index);
        tile::add_rows::<F, L, ALONE>(lanes, &group, rows, sums, first);
    }
}
