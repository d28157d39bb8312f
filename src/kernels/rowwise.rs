//! The small operations between products, which treat each row alone: norms, rotary positions and GELU.

use super::rows::{Rows, RowsMut};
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

    /// Rotates the first `heads` heads of every row. Element `i` of a head's first half is paired with element `i`
    /// of its second half. A row of `angles` has the cosine of each pair's angle, and then the sine of each.
    pub fn rotate(&mut self, rows: RowsMut, heads: usize, angles: Rows) {
        assert_eq!(rows.count, angles.count);
        let (isa, half) = (self.isa, angles.width / 2);
        self.for_each_row(rows, |index, row| {
            let (cosines, sines) = angles.row(index).split_at(half);
            dispatch!(isa, |simd| {
                for head in row[..heads * angles.width].chunks_exact_mut(angles.width) {
                    let (xs, ys) = head.split_at_mut(half);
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
    fn rotation_turns_pairs_and_leaves_later_heads() {
        let mut rng = fastrand::Rng::with_seed(2);
        let (input, angles) = (random(&mut rng, 2 * 38), random(&mut rng, 38));
        let mut expected = input.clone();
        for i in 0..19 {
            expected[i] = input[i] * angles[i] - input[i + 19] * angles[i + 19];
            expected[i + 19] = input[i + 19] * angles[i] + input[i] * angles[i + 19];
        }
        for mut cpu in cpus() {
            let mut row = input.clone();
            cpu.rotate(RowsMut::new(&mut row, 2 * 38), 1, Rows::new(&angles, 38));
            assert_eq!(row, expected);
        }
    }
}
