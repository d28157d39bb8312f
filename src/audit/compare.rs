//! The outputs of a few steps, and whether two such trajectories differ by more than rounding.

use super::samples::{row_of, with_rows};
use crate::api::{DType, Number, Tensor, quoted};
use crate::program::NamedTensors;
use crate::torch::Fault;

/// Every output, by step.
#[derive(Default)]
pub struct Trajectory(pub Vec<NamedTensors>);

#[derive(Clone, Copy)]
pub enum Rounding {
    /// Another batch size or mode may pick other kernels. The allowance is `stepserve.export`'s.
    OtherKernels,
    /// A tenth of that.
    SameKernels,
}

impl Trajectory {
    pub fn row(&self, row: usize) -> Self {
        let cut =
            |(name, all): &(String, Tensor)| (name.clone(), with_rows(all, 1, row_of(all, row).to_vec()));
        Self(self.0.iter().map(|outputs| outputs.iter().map(cut).collect()).collect())
    }

    /// The first output that differs, over the steps that both ran.
    pub fn difference(&self, expected: &Self, rounding: Rounding) -> Option<String> {
        self.0.iter().zip(&expected.0).enumerate().find_map(|(step, (outputs, expected))| {
            outputs.iter().zip(expected).find_map(|((name, got), (_, expected))| {
                let difference = difference(got, expected, rounding)?;
                Some(format!("at step {}, {} {difference}", step + 1, quoted(name)))
            })
        })
    }

    /// Fails if an output of the first step is all NaN, since comparing it would prove nothing.
    pub fn check_comparable(&self) -> Result<(), Fault> {
        let is_all_nan = |tensor: &Tensor| !tensor.data().is_empty() && tensor.numbers().all(Number::is_nan);
        let found = self.0.first().and_then(|outputs| outputs.iter().find(|(_, tensor)| is_all_nan(tensor)));
        found.map_or(Ok(()), |(name, _)| Err(Fault::new(format!("{} is all NaN", quoted(name)))))
    }

    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.iter().flatten().map(|(_, tensor)| tensor.data()).collect::<Vec<_>>().concat()
    }

    /// Reads the `to_bytes` of another trajectory that has this one's shapes.
    pub fn with_bytes(&self, mut bytes: &[u8]) -> Option<Self> {
        let mut next = |(name, like): &(String, Tensor)| {
            let data = bytes.split_off(..like.data().len())?.to_vec();
            Some((name.clone(), Tensor::new(like.dtype(), like.shape().into(), data.into()).ok()?))
        };
        let steps = self.0.iter().map(|outputs| outputs.iter().map(&mut next).collect());
        steps.collect::<Option<_>>().map(Self).filter(|_| bytes.is_empty())
    }
}

fn difference(got: &Tensor, expected: &Tensor, rounding: Rounding) -> Option<String> {
    if got.shape() != expected.shape() {
        return Some(format!("has the shape {:?} for {:?}", &got.shape()[1..], &expected.shape()[1..]));
    } else if got.data() == expected.data() {
        return None;
    }
    let tolerance = match expected.dtype() {
        DType::F64 => 1e-6,
        DType::F32 => 1e-3,
        DType::F16 => 2e-2,
        DType::BF16 => 1e-1,
        _ => 0.0,
    } / if matches!(rounding, Rounding::SameKernels) { 10.0 } else { 1.0 };
    let typical = typical_size(expected);
    let gap = |(got, expected): &(Number, Number)| (got.to_f64() - expected.to_f64()).abs();
    let is_close = |pair @ (got, expected): &(Number, Number)| {
        let allowed = tolerance * (expected.to_f64().abs() + typical);
        got == expected || got.is_nan() && expected.is_nan() || allowed.is_finite() && gap(pair) < allowed
    };
    let wrong = got.numbers().zip(expected.numbers()).filter(|pair| !is_close(pair));
    let (got, expected) = wrong.max_by(|left, right| gap(left).total_cmp(&gap(right)))?;
    Some(format!("has {got} for {expected}"))
}

/// Rounding errors follow the size of the whole tensor, not of an element that is near zero.
fn typical_size(tensor: &Tensor) -> f64 {
    let mut sizes: Vec<_> =
        tensor.numbers().map(|number| number.to_f64().abs()).filter(|size| size.is_normal()).collect();
    let middle = sizes.len() / 2;
    let median = if sizes.is_empty() { 0.0 } else { *sizes.select_nth_unstable_by(middle, f64::total_cmp).1 };
    median.max(1e-3)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn trajectory(values: &[f64]) -> Trajectory {
        let numbers = values.iter().copied().map(Number::Float);
        let tensor = Tensor::from_numbers(DType::F32, [1, values.len()][..].into(), numbers).unwrap();
        Trajectory(vec![vec![("y".into(), tensor)]])
    }

    fn differs(got: &[f64], expected: &[f64]) -> Option<String> {
        trajectory(got).difference(&trajectory(expected), Rounding::OtherKernels)
    }

    #[test]
    fn rounding_is_judged_by_the_size_of_the_whole_tensor() {
        assert_eq!(differs(&[100.01, 100.0, 0.01], &[100.0, 100.0, 0.0]), None);
        assert_eq!(differs(&[1.0, 1.25, 0.5], &[1.0, 1.0, 0.0]).unwrap(), "at step 1, `y` has 0.5 for 0");
    }

    #[test]
    fn nan_and_infinity_equal_only_themselves() {
        assert_eq!(differs(&[f64::NAN, f64::INFINITY, 1.0001], &[f64::NAN, f64::INFINITY, 1.0]), None);
        for odd in [f64::NAN, f64::INFINITY] {
            assert!(differs(&[odd], &[1.0]).is_some() && differs(&[1.0], &[odd]).is_some());
        }
    }
}
