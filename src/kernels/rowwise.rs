//! The small operations between products, which treat each row alone: norms, rotary positions, GELU
//! and soft caps.

use super::rows::{Rows, RowsMut, SharedSliceMut};
use super::simd::{LANES, Simd, Vector, dispatch};
use super::{Cpu, math};

/// Fewer values than this aren't worth handing to another thread.
const TASK_VALUES: usize = 8192;

/// RMSNorm, or LayerNorm when it has a bias.
pub struct Norm {
    pub weight: Vec<f32>,
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
}

impl Norm {
    #[inline(always)]
    fn apply<S: Simd>(&self, simd: S, row: &mut [f32]) {
        let width = self.weight.len() as f32;
        if self.bias.is_some() {
            let mean = sum(simd, row, false) / width;
            row.iter_mut().for_each(|value| *value -= mean);
        }
        let scale = (sum(simd, row, true) / width + self.epsilon).sqrt().recip();
        for (value, weight) in row.iter_mut().zip(&self.weight) {
            *value = *value * scale * weight;
        }
        if let Some(bias) = &self.bias {
            row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        }
    }
}

#[inline(always)]
fn sum<S: Simd>(simd: S, values: &[f32], squared: bool) -> f32 {
    let mut sums = simd.splat(0.0);
    for lanes in values.chunks(LANES) {
        let lanes = simd.load_padded(lanes, 0.0);
        sums = if squared { lanes.mul_add(lanes, sums) } else { lanes + sums };
    }
    sums.reduce(|a, b| a + b)
}

impl Cpu {
    /// Normalises each row of `input` into `out`.
    pub fn normalize(&mut self, input: &[f32], norm: &Norm, out: &mut [f32]) {
        assert_eq!(input.len(), out.len());
        let (isa, input) = (self.isa, Rows::new(input, norm.weight.len()));
        self.for_each_row(RowsMut::new(out, input.width), |index, row| {
            row.copy_from_slice(input.row(index));
            dispatch!(isa, |simd| norm.apply(simd, row));
        });
    }

    /// Normalises, in place, each of the heads in `columns` of every row.
    pub fn normalize_heads(&mut self, rows: RowsMut, columns: std::ops::Range<usize>, norm: &Norm) {
        assert!(columns.len().is_multiple_of(norm.weight.len()));
        let isa = self.isa;
        self.for_each_row(rows, |_, row| {
            for head in row[columns.clone()].chunks_exact_mut(norm.weight.len()) {
                dispatch!(isa, |simd| norm.apply(simd, head));
            }
        });
    }

    /// Adds `scale * norm(row)` to `out`, for each row of `branch`, which it overwrites.
    pub fn add_scaled(&mut self, branch: RowsMut, norm: Option<&Norm>, scale: f32, out: &mut [f32]) {
        let (isa, out) = (self.isa, RowsMut::new(out, branch.width));
        assert!(out.count == branch.count && norm.is_none_or(|norm| norm.weight.len() == out.width));
        self.for_each_row(out, |index, sums| {
            // SAFETY: a row belongs to one task.
            let row = unsafe { branch.part(index, 0..branch.width) };
            dispatch!(isa, |simd| {
                if let Some(norm) = norm {
                    norm.apply(simd, row);
                }
                sums.iter_mut().zip(&*row).for_each(|(sum, value)| *sum += value * scale);
            });
        });
    }

    /// Rotates as much of the first `heads` heads of every row as `angles` is wide. Element `i` of that part's
    /// first half is paired with element `i` of its second half. A row of `angles` has the cosine of each pair's
    /// angle, and then the sine of each.
    pub fn rotate(&mut self, rows: RowsMut, heads: usize, head_dim: usize, angles: Rows) {
        assert_eq!(rows.count, angles.count);
        let (isa, half) = (self.isa, angles.width / 2);
        self.for_each_row(rows, |index, row| {
            let (cosines, sines) = angles.row(index).split_at(half);
            dispatch!(isa, |simd| {
                for head in row[..heads * head_dim].chunks_exact_mut(head_dim) {
                    let (xs, ys) = head[..angles.width].split_at_mut(half);
                    for at in (0..half).step_by(LANES) {
                        let (x, y) = (simd.load_padded(&xs[at..], 0.0), simd.load_padded(&ys[at..], 0.0));
                        let (cos, sin) =
                            (simd.load_padded(&cosines[at..], 0.0), simd.load_padded(&sines[at..], 0.0));
                        (x * cos - y * sin).store(&mut xs[at..]);
                        (y * cos + x * sin).store(&mut ys[at..]);
                    }
                }
            });
        });
    }

    /// GELU by the error function, in place. Few models use it, so it is kept out of the product's code.
    pub fn gelu(&mut self, rows: RowsMut) {
        let isa = self.isa;
        self.for_each_row(rows, |_, row| {
            dispatch!(isa, |simd| {
                for lanes in row.chunks_mut(LANES) {
                    math::gelu(simd, simd.load_padded(lanes, 0.0)).store(lanes);
                }
            });
        });
    }

    /// Replaces each value with `cap * tanh(value / cap)`.
    pub fn soft_cap(&mut self, values: &mut [f32], cap: f32) {
        let (isa, len) = (self.isa, values.len());
        // Split by values and not by rows, since one row of logits is worth sharing out.
        let values = SharedSliceMut::new(values);
        self.pool.run(len.div_ceil(TASK_VALUES), |task| {
            let first = task * TASK_VALUES;
            // SAFETY: the tasks' parts don't overlap.
            let part = unsafe { values.part(first, TASK_VALUES.min(len - first)) };
            dispatch!(isa, |simd| math::soft_cap_in_place(simd, part, 1.0, cap));
        });
    }

    fn for_each_row(&mut self, rows: RowsMut, work: impl Fn(usize, &mut [f32]) + Sync) {
        let task_rows = TASK_VALUES.div_ceil(rows.width);
        self.pool.run(rows.count.div_ceil(task_rows), |task| {
            for index in task * task_rows..rows.count.min((task + 1) * task_rows) {
                // SAFETY: a row belongs to one task.
                work(index, unsafe { rows.part(index, 0..rows.width) });
            }
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kernels::testing::{assert_close, cpus, random};

    fn normalized(row: &[f32], norm: &Norm) -> Vec<f32> {
        let width = row.len() as f32;
        let mean = if norm.bias.is_some() { row.iter().sum::<f32>() / width } else { 0.0 };
        let deviation = (row.iter().map(|x| (x - mean).powi(2)).sum::<f32>() / width + norm.epsilon).sqrt();
        let bias = |i: usize| norm.bias.as_ref().map_or(0.0, |bias| bias[i]);
        (0..row.len()).map(|i| (row[i] - mean) / deviation * norm.weight[i] + bias(i)).collect()
    }

    #[test]
    fn norms_match_their_definitions() {
        let mut rng = fastrand::Rng::with_seed(1);
        for (width, centered) in [(5, false), (16, true), (83, false), (83, true)] {
            let bias = centered.then(|| random(&mut rng, width));
            let norm = Norm { weight: random(&mut rng, width), bias, epsilon: 1e-2 };
            let input = random(&mut rng, 300 * width);
            let expected: Vec<_> = input.chunks(width).flat_map(|row| normalized(row, &norm)).collect();
            for mut cpu in cpus() {
                let mut out = vec![f32::NAN; input.len()];
                cpu.normalize(&input, &norm, &mut out);
                assert_close(&out, &expected, 1e-5);

                let mut heads = input.clone();
                cpu.normalize_heads(RowsMut::new(&mut heads, 3 * width), 0..3 * width, &norm);
                assert_eq!(heads, out);

                let mut sums = input.clone();
                cpu.add_scaled(RowsMut::new(&mut input.clone(), width), Some(&norm), 0.3, &mut sums);
                assert!(sums.into_iter().eq(input.iter().zip(&out).map(|(x, normed)| x + normed * 0.3)));
            }
        }
    }

    #[test]
    fn gelu_matches_its_definition_with_the_same_bits_everywhere() {
        let input: Vec<_> = (-500..=500).map(|fiftieths| fiftieths as f32 / 50.0).collect();
        let exact = |x: f64| x * (1.0 + libm::erf(x / std::f64::consts::SQRT_2)) / 2.0;
        let gelu = |mut cpu: Cpu| {
            let mut values = input.clone();
            cpu.gelu(RowsMut::new(&mut values, 77));
            values
        };
        let results: Vec<_> = cpus().into_iter().map(gelu).collect();
        assert_close(&results[0], &input.iter().map(|&x| exact(x.into()) as f32).collect::<Vec<_>>(), 1e-6);
        assert!(results.iter().all(|result| *result == results[0]));
    }

    #[test]
    fn soft_cap_matches_its_definition_with_the_same_bits_everywhere() {
        let input: Vec<_> = (-5000..=5000).map(|n| n as f32 / 20.0).chain([-1e30, f32::INFINITY]).collect();
        let capped = |mut cpu: Cpu| {
            let mut values = input.clone();
            cpu.soft_cap(&mut values, 30.0);
            values
        };
        let results: Vec<_> = cpus().into_iter().map(capped).collect();
        assert_close(&results[0], &input.iter().map(|x| 30.0 * (x / 30.0).tanh()).collect::<Vec<_>>(), 1e-5);
        assert!(results.iter().all(|result| *result == results[0]));
    }

    #[test]
    fn rotation_turns_pairs_and_leaves_the_rest_of_a_head_and_later_heads() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (input, angles) = (random(&mut rng, 2 * 44), random(&mut rng, 38));
        let mut expected = input.clone();
        for i in 0..19 {
            expected[i] = input[i] * angles[i] - input[i + 19] * angles[i + 19];
            expected[i + 19] = input[i + 19] * angles[i] + input[i] * angles[i + 19];
        }
        for mut cpu in cpus() {
            let mut row = input.clone();
            cpu.rotate(RowsMut::new(&mut row, 2 * 44), 1, 44, Rows::new(&angles, 38));
            assert_eq!(row, expected);
        }
    }
}
