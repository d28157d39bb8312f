//! The arithmetic of output expressions, on the device: slices, and reductions over steps and over members.

use tch::{Kind, TchError, Tensor};

use crate::api::{DType, Expression, OverMembers, OverSteps, Selection};
use crate::kernels::{MOST_RANKED_MEMBERS, select_ranks};
use crate::torch::{Device, Fault, Rows, scalar};

/// Elements that are reduced at a time, which bounds the temporaries. A CPU's should stay in its cache.
const CPU_PIECE: usize = 1 << 20;
const GPU_PIECE: usize = 16 << 20;

/// A view of what the expression's indexes take from each row. They must have been checked against the rows' shape.
pub fn slice(rows: &Rows, expression: &Expression) -> Result<Rows, Fault> {
    let (mut view, mut axis) = (rows.tensor().shallow_clone(), 1);
    for (Selection { first, count, stride }, &size) in expression.selections(rows.shape()).zip(rows.shape()) {
        view = match count {
            None => view.f_select(axis, first as i64)?,
            Some(count) if count == size => view,
            Some(count) => {
                view.f_slice(axis, first as i64, (first + count * stride) as i64, stride as i64)?
            }
        };
        axis += i64::from(count.is_some());
    }
    rows.derived(view, rows.dtype())
}

/// The type of a running total. A float32 sum of many steps would lose the later ones.
pub fn total_dtype(reduction: OverSteps, dtype: DType) -> DType {
    match reduction {
        OverSteps::Min | OverSteps::Max => dtype,
        OverSteps::Sum if !dtype.is_float() => DType::I64,
        OverSteps::Sum | OverSteps::Mean => DType::F64,
    }
}

/// Takes one more step's `values` into the totals so far, if there are any.
pub fn accumulate(reduction: OverSteps, totals: Option<Tensor>, values: &Rows) -> Result<Rows, Fault> {
    let totals = match (totals, reduction) {
        (None, _) => values.tensor().shallow_clone(),
        (Some(totals), OverSteps::Sum | OverSteps::Mean) => totals.f_add(values.tensor())?,
        (Some(totals), OverSteps::Min) => totals.f_minimum(values.tensor())?,
        (Some(totals), OverSteps::Max) => totals.f_maximum(values.tensor())?,
    };
    values.derived(totals, total_dtype(reduction, values.dtype()))
}

/// The result of the totals of so many `steps` of `dtype`.
pub fn conclude(reduction: OverSteps, totals: &Rows, steps: u64, dtype: DType) -> Result<Rows, Fault> {
    let result = match reduction {
        OverSteps::Mean => totals.tensor().f_div(&scalar(steps as f64)?)?,
        _ => totals.tensor().shallow_clone(),
    };
    totals.derived(result, reduction.dtype(dtype))
}

/// Reduces each run of `members` rows of `values` to one row of each of `results`. With no members the result is
/// NaN, or 0 if its type has none.
pub fn over_members(
    device: Device,
    values: &Rows,
    members: usize,
    results: &[(OverMembers, Rows)],
) -> Result<(), Fault> {
    let (rows, width) = (results[0].1.count(), values.shape().iter().product::<usize>());
    if members == 0 {
        return results.iter().try_for_each(|(_, result)| {
            let nothing = scalar(if result.dtype().is_float() { f64::NAN } else { 0.0 })?;
            Ok(result.tensor().shallow_clone().f_fill_tensor_(&nothing).map(drop)?)
        });
    }
    let flat = values.tensor().f_reshape([values.count() as i64, width as i64])?;
    let piece = (if device.is_cpu() { CPU_PIECE } else { GPU_PIECE } / values.count()).max(256);
    for first in (0..width).step_by(piece) {
        let (first, count) = (first as i64, piece.min(width - first) as i64);
        let piece = values.derived(flat.f_narrow(1, first, count)?, values.dtype())?;
        let piece = Members::new(device, piece, members, results)?;
        for (reduction, result) in results {
            let mut target =
                result.tensor().f_view([rows as i64, width as i64])?.f_narrow(1, first, count)?;
            target.f_copy_(&piece.reduce(*reduction)?)?;
        }
    }
    Ok(())
}

/// Some elements of every member.
struct Members {
    count: usize,
    /// `[rows, members, elements]`, in their own type and as floats.
    values: Tensor,
    floats: Tensor,
    /// Each rank that a quantile needs, with its values as `[rows, elements]`.
    ranked: Vec<(usize, Tensor)>,
}

impl Members {
    fn new(
        device: Device,
        values: Rows,
        count: usize,
        results: &[(OverMembers, Rows)],
    ) -> Result<Self, Fault> {
        // float32 holds 24 bits of an integer.
        let is_wide = matches!(values.dtype(), DType::F64 | DType::I64 | DType::I32);
        let floats =
            values.derived(values.tensor().shallow_clone(), if is_wide { DType::F64 } else { DType::F32 })?;
        let mut ranks = Vec::new();
        for (reduction, _) in results {
            if let OverMembers::Quantile(level) = *reduction {
                ranks.extend(neighbours(level, count).0);
            }
        }
        ranks.sort_unstable();
        ranks.dedup();
        let by_row = |rows: &Rows| rows.tensor().f_unflatten(0, [-1, count as i64]);
        let ranked = match ranks.len() {
            0 => Vec::new(),
            _ if device.is_cpu() && !is_wide && count <= MOST_RANKED_MEMBERS => {
                rank_by_kernel(device, &floats, count, &ranks)?
            }
            _ => rank_by_sorting(&by_row(&floats)?, &ranks)?,
        };
        let ranked = ranks.into_iter().zip(ranked).collect();
        Ok(Self { count, values: by_row(&values)?, floats: by_row(&floats)?, ranked })
    }

    fn reduce(&self, reduction: OverMembers) -> Result<Tensor, TchError> {
        let floats = &self.floats;
        let mean = |values: &Tensor, divisor: usize| {
            values.f_sum_dim_intlist(1, false, None::<Kind>)?.f_div_(&scalar(divisor as f64)?)
        };
        match reduction {
            OverMembers::Min => self.values.f_amin(1, false),
            OverMembers::Max => self.values.f_amax(1, false),
            OverMembers::Mean => mean(floats, self.count),
            OverMembers::Std => {
                let mut deviations = floats.f_sub(&mean(floats, self.count)?.f_unsqueeze(1)?)?;
                mean(&deviations.f_square_()?, self.count - 1)?.f_sqrt_()
            }
            OverMembers::Above(threshold) => {
                let above = floats.f_gt_tensor(&scalar(threshold)?)?.f_to_kind(floats.f_kind()?)?;
                with_nan(&mean(&above, self.count)?, &floats.f_amax(1, false)?)
            }
            OverMembers::Quantile(level) => {
                let (ranks, weight) = neighbours(level, self.count);
                let [low, high] =
                    ranks.map(|rank| &self.ranked[self.ranked.partition_point(|known| known.0 < rank)].1);
                // Not a difference, which would make NaN of two equal infinities.
                let between = low.f_mul(&scalar(1.0 - weight)?)?.f_add_(&high.f_mul(&scalar(weight)?)?)?;
                low.f_where_self(&low.f_eq_tensor(high)?, &between)
            }
        }
    }
}

/// The ranks on either side of a quantile, and the weight of the second.
fn neighbours(level: f64, members: usize) -> ([usize; 2], f64) {
    let place = level * (members - 1) as f64;
    ([place.floor() as usize, place.ceil() as usize], place.fract())
}

/// `values`, but NaN wherever `marks` is.
fn with_nan(values: &Tensor, marks: &Tensor) -> Result<Tensor, TchError> {
    marks.f_where_self(&marks.f_isnan()?, values)
}

fn rank_by_sorting(values: &Tensor, ranks: &[usize]) -> Result<Vec<Tensor>, TchError> {
    let (sorted, _) = values.f_sort(1, false)?;
    // NaN sorts last.
    let last = sorted.f_select(1, -1)?;
    ranks.iter().map(|&rank| with_nan(&sorted.f_select(1, rank as i64)?, &last)).collect()
}

fn rank_by_kernel(
    device: Device,
    values: &Rows,
    members: usize,
    ranks: &[usize],
) -> Result<Vec<Tensor>, Fault> {
    let (host, rows) = (values.download()?, values.count() / members);
    let ranked = Rows::written(device, DType::F32, rows, &[values.shape()[0], ranks.len()], |out| {
        for (row, out) in out.chunks_exact_mut(out.len() / rows).enumerate() {
            let members: Vec<_> = (0..members).map(|member| host.row(row * members + member)).collect();
            select_ranks(&members, ranks, out);
        }
    })?;
    Ok(ranked.tensor().f_unbind(2)?)
}
