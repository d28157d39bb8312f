//! Rows times packed matrices.

use std::hint::black_box;
use std::ops::Range;

use super::element::Element;
use super::epilogue::{Epilogue, Output};
use super::matrix::{Matrix, Values, panel, with_values};
use super::rows::{Rows, RowsMut};
use super::simd::{LANES, Simd, Tiled, dispatch};
use super::tile::{Prefetch, accumulate, array, even_runs};
use super::{Cpu, quantized};

/// A task's panels. They stay in the L2 cache while every row passes over them.
const TASK_PANELS: usize = 4;

impl Cpu {
    /// An upper bound on what products allocate for inputs of this size.
    pub fn product_scratch_bytes(rows: usize, width: usize) -> usize {
        quantized::RoundedInputs::bytes(rows, width)
    }

    /// Multiplies each row of `input` by `matrices`, whose outputs are laid side by side in the same row of `out`.
    pub fn product(
        &mut self,
        input: &[f32],
        matrices: &[Matrix],
        bias: Option<&[f32]>,
        epilogue: Epilogue,
        out: &mut [f32],
    ) {
        let rows = &RowsMut::new(out, matrices.iter().map(|matrix| matrix.outputs).sum());
        assert!(bias.is_none_or(|bias| bias.len() == rows.width));
        let mut first_column = 0;
        for matrix in matrices {
            let input = Rows::new(input, matrix.inputs);
            assert_eq!(input.count, rows.count);
            let out = Output { rows, bias, epilogue, first_column, width: matrix.outputs };
            with_values!(&matrix.values, |weights| Product { input, weights, out }.run(self), |panels| {
                quantized::multiply(self, input, panels, &out)
            });
            first_column += matrix.outputs;
        }
    }
}

struct Product<'a, E> {
    input: Rows<'a>,
    weights: &'a [E],
    out: Output<'a>,
}

impl<E: Element> Product<'_, E> {
    fn run(&self, cpu: &mut Cpu) {
        let (isa, panels) = (cpu.isa, self.out.panels());
        cpu.pool.run(panels.div_ceil(TASK_PANELS), |task| {
            let first = task * TASK_PANELS;
            dispatch!(isa, |simd| self.task(simd, first..panels.min(first + TASK_PANELS)));
        });
    }

    #[inline(always)]
    fn task<S: Simd>(&self, simd: S, panels: Range<usize>) {
        let tiles = even_runs(self.input.count, S::TILE_ROWS);
        // The thread's next task is most likely the next in memory. Each tile fetches its share of that, so
        // that memory is busy for as long as the arithmetic is.
        let step_bytes = size_of::<[E; LANES]>().div_ceil(tiles.len().max(1));
        let mut prefetch_at =
            self.weights.as_ptr().wrapping_add(panels.end * self.input.width * LANES).cast::<u8>();
        for rows in tiles {
            simd.tile(
                rows.len(),
                Tile {
                    product: self,
                    first_row: rows.start,
                    panels: panels.clone(),
                    prefetch_at,
                    step_bytes,
                },
            );
            prefetch_at = prefetch_at.wrapping_add(panels.len() * self.input.width * step_bytes);
        }
    }
}

/// A few rows against a task's panels.
struct Tile<'a, E> {
    product: &'a Product<'a, E>,
    first_row: usize,
    panels: Range<usize>,
    prefetch_at: *const u8,
    step_bytes: usize,
}

impl<E: Element> Tiled for Tile<'_, E> {
    #[inline(always)]
    fn run<S: Simd, const ROWS: usize, const PANELS: usize>(self, simd: S) {
        let Self { product, first_row, panels, prefetch_at, step_bytes } = self;
        let depth = product.input.width;
        // Opaque, or the compiler derives each row's address from the last inside the inner loop.
        let rows = black_box(array(|r| product.input.row(first_row + r)));
        for first in panels.clone().step_by(PANELS) {
            // Past the last panel the tile repeats it, and drops those sums.
            let weights = array(|p| panel(product.weights, depth, (first + p).min(panels.end - 1)));
            let starts = array(|p| prefetch_at.wrapping_add((first + p - panels.start) * depth * step_bytes));
            let mut sums = [[simd.splat(0.0); PANELS]; ROWS];
            accumulate(simd, &mut sums, rows, weights, Prefetch { starts, step_bytes });
            // By reference: an array's own iterator copies the sums about the stack, which stalls the loads.
            for (row, sums) in (first_row..).zip(&sums) {
                for (panel, &sum) in (first..panels.end).zip(sums) {
                    // SAFETY: a panel belongs to one task.
                    unsafe { product.out.store(simd, row, panel, sum) }
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::slice::from_ref;

    use half::{bf16, f16};

    use super::*;
    use crate::kernels::testing::{assert_close, cpus, random};
    use crate::kernels::{Arena, WeightType};

    /// A random matrix, and its weights as they were rounded.
    fn matrix(
        rng: &mut fastrand::Rng,
        weight_type: WeightType,
        outputs: usize,
        inputs: usize,
    ) -> (Matrix, Vec<Vec<f32>>) {
        let encode = |value: f32| match weight_type {
            WeightType::F32 => value.to_le_bytes().to_vec(),
            WeightType::F16 => f16::from_f32(value).to_le_bytes().to_vec(),
            _ => bf16::from_f32(value).to_le_bytes().to_vec(),
        };
        let mut arena = Arena::new(Matrix::bytes(weight_type, outputs, inputs)).unwrap();
        let mut matrix = Matrix::zeroed(&mut arena, weight_type, outputs, inputs);
        let mut weights = Vec::new();
        for output in 0..outputs {
            let bytes: Vec<u8> = random(rng, inputs).into_iter().flat_map(encode).collect();
            matrix.set_row(output, &bytes);
            weights.push(weight_type.decode(&bytes));
        }
        (matrix, weights)
    }

    #[test]
    fn product_has_the_bits_of_a_scalar_loop_at_every_size() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut cpus = cpus();
        for weight_type in [WeightType::F32, WeightType::F16, WeightType::Bf16] {
            for rows in 0..20 {
                let (outputs, inputs) = (rng.usize(1..200), rng.usize(1..70));
                let (matrix, weights) = matrix(&mut rng, weight_type, outputs, inputs);
                let input = random(&mut rng, rows * inputs);
                let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).fold(0.0, |sum, (x, &w)| x.mul_add(w, sum));
                let expected: Vec<f32> =
                    input.chunks(inputs).flat_map(|x| weights.iter().map(move |w| dot(x, w))).collect();
                for cpu in &mut cpus {
                    let mut out = vec![f32::NAN; rows * outputs];
                    cpu.product(&input, from_ref(&matrix), None, Epilogue::Store, &mut out);
                    assert_eq!(out, expected, "{weight_type:?}, {rows} x {inputs} x {outputs}");
                }
            }
        }
    }

    #[test]
    fn each_epilogue_follows_its_formula() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (matrix, weights) = matrix(&mut rng, WeightType::Bf16, 37, 1);
        let (bias, before) = (random(&mut rng, 37), random(&mut rng, 37));
        for epilogue in
            [Epilogue::Store, Epilogue::Add, Epilogue::Multiply, Epilogue::Silu, Epilogue::GeluTanh]
        {
            let formula = |y: f32, out: f32| match epilogue {
                Epilogue::Store => y,
                Epilogue::Add => out + y,
                Epilogue::Multiply => out * y,
                Epilogue::Silu => y / (1.0 + (-y).exp()),
                Epilogue::GeluTanh => 0.5 * y * (1.0 + (0.797_884_6 * (y + 0.044715 * y.powi(3))).tanh()),
            };
            let expected: Vec<_> =
                (0..37).map(|i| formula(5.0 * weights[i][0] + bias[i], before[i])).collect();
            for mut cpu in cpus() {
                let mut out = before.clone();
                cpu.product(&[5.0], from_ref(&matrix), Some(&bias), epilogue, &mut out);
                assert_close(&out, &expected, 1e-5);
            }
        }
    }

    #[test]
    fn lookup_returns_the_row_that_was_set() {
        let (matrix, weights) = matrix(&mut fastrand::Rng::with_seed(3), WeightType::Bf16, 21, 5);
        for (output, expected) in weights.iter().enumerate() {
            let mut row = vec![0.0; 5];
            matrix.add_row_to(output, &mut row);
            assert_eq!(&row, expected);
        }
    }
}
