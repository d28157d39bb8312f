//! Rounded rows times quantised panels.

use std::ops::Range;

use super::formats::{Format, GROUP_WORDS, Group, Split, with_format};
use super::inputs::{RoundedGroup, RoundedInputs, STRIP_ROWS};
use super::lanes::{Lanes, Scalar, from_shorts};
use super::panels::{Layout, Panels};
use crate::kernels::Cpu;
use crate::kernels::epilogue::Output;
use crate::kernels::memory::CACHE_LINE_BYTES;
use crate::kernels::rows::Rows;
use crate::kernels::simd::{Isa, LANES, Plain, Simd};
use crate::kernels::tile::array;

/// A task's panels. They stay in the L2 cache while every strip of rows passes over them.
const TASK_PANELS: usize = 4;
const PREFETCH_BYTES: usize = 4096;

pub fn multiply(cpu: &mut Cpu, input: Rows, weights: &Panels, out: &Output) {
    let Cpu { isa, pool, rounded } = cpu;
    with_format!(weights.weight_type, |F| {
        rounded.set::<F>(*isa, pool, input);
        let product = Product { input: rounded, weights, out };
        pool.run(out.panels().div_ceil(TASK_PANELS), |task| {
            let panels = task * TASK_PANELS..out.panels().min((task + 1) * TASK_PANELS);
            let avx2 = match *isa {
                Isa::Plain => return product.task::<F, _, _>(Plain, Scalar, panels),
                #[cfg(target_arch = "x86_64")]
                Isa::Avx2(avx2) => avx2,
                #[cfg(target_arch = "x86_64")]
                Isa::Avx512(avx512) => avx512.narrow(),
            };
            avx2.enter(
                #[inline(always)]
                || product.task::<F, _, _>(avx2, avx2, panels),
            );
        });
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
    fn task<F: Format, S: Simd, L: Lanes>(&self, simd: S, lanes: L, panels: Range<usize>) {
        let mut sums = Sums([[0.0; LANES]; STRIP_ROWS]);
        for (rows, inputs) in self.input.strips() {
            let sums = &mut sums.0[..rows.len()];
            for panel in panels.clone() {
                accumulate::<F, S, L>(simd, lanes, self.weights.panel(panel), inputs, sums);
                for (row, sums) in rows.clone().zip(&mut *sums) {
                    // SAFETY: a panel belongs to one task.
                    unsafe { self.out.store(simd, row, panel, simd.load(&std::mem::take(sums))) }
                }
            }
        }
    }
}

#[inline(always)]
fn accumulate<F: Format, S: Simd, L: Lanes>(
    simd: S,
    lanes: L,
    panel: &[u32],
    mut inputs: &[RoundedGroup],
    sums: &mut [[f32; LANES]],
) {
    for packed in panel.chunks_exact(Layout::<F>::WORDS) {
        for index in 0..F::GROUPS {
            let group_bytes = size_of_val(packed) / F::GROUPS;
            let ahead = packed.as_ptr().cast::<u8>().wrapping_add(PREFETCH_BYTES + index * group_bytes);
            for line in 0..group_bytes.div_ceil(CACHE_LINE_BYTES) {
                simd.prefetch(ahead.wrapping_add(line * CACHE_LINE_BYTES));
            }
            let rows;
            (rows, inputs) = inputs.split_at(sums.len());
            for part in 0..LANES / L::COUNT {
                let first = part * L::COUNT;
                let group = F::unpack(Layout::<F>::block(lanes, packed, first), index);
                for (input, sums) in rows.iter().zip(&mut *sums) {
                    let sum = add_group::<F, L>(lanes, &group, input, lanes.load_float(&sums[first..]));
                    lanes.store_float(sum, &mut sums[first..]);
                }
            }
        }
    }
}

#[inline(always)]
fn add_group<F: Format, L: Lanes>(
    lanes: L,
    group: &Group<L>,
    input: &RoundedGroup,
    sum: L::Float,
) -> L::Float {
    let part = std::convert::identity(
        #[inline(always)]
        |codes: &[L::Word; GROUP_WORDS], words: Range<usize>, start: Option<u32>, multiplier: L::Word| {
            let mut shorts = lanes.word(start.unwrap_or(0));
            for at in words {
                shorts =
                    lanes.add_shorts(shorts, lanes.multiply_bytes(codes[at], lanes.word(input.codes[at])));
            }
            lanes.multiply_shorts(shorts, multiplier)
        },
    );
    let start = |at: usize| (!F::HAS_OFFSET).then_some(input.starts[at]);
    let Group { codes, multipliers, .. } = group;
    let dot = match F::SPLIT {
        Split::None => part(codes, 0..8, start(0), multipliers[0]),
        Split::Halves => lanes
            .add(part(codes, 0..4, start(0), multipliers[0]), part(codes, 4..8, start(1), multipliers[1])),
        Split::Nibbles => lanes.add(
            part(
                &array(
                    #[inline(always)]
                    |at| (codes[at] >> 4) & 0x0f0f_0f0f,
                ),
                0..8,
                start(0),
                lanes.word(from_shorts([16; 2])),
            ),
            part(
                &array(
                    #[inline(always)]
                    |at| codes[at] & 0x0f0f_0f0f,
                ),
                0..8,
                None,
                multipliers[0],
            ),
        ),
    };
    let sum = lanes.mul_add(lanes.to_float(dot), group.scale * lanes.float(input.scale), sum);
    if F::HAS_OFFSET { lanes.mul_add(group.offset, lanes.float(input.sum), sum) } else { sum }
}
