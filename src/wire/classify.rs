//! Triton's classification extension: an output as each row's largest values, written `value:index`.

use std::cmp::Ordering;

use crate::api::{Number, Tensor};

/// The worker has seen to it that there are not too many.
pub fn top_classes(tensor: &Tensor, top: usize) -> Tensor {
    let (rows, width) = (tensor.shape()[0], tensor.shape()[1..].iter().product());
    let top = top.min(width);
    // NaN ranks last, and ties go to the lower index.
    let order = |(a, left): &(usize, Number), (b, right): &(usize, Number)| -> Ordering {
        right.partial_cmp(left).unwrap_or_else(|| left.is_nan().cmp(&right.is_nan())).then(a.cmp(b))
    };
    let mut numbers = tensor.numbers();
    let classes = (0..rows).flat_map(|_| {
        // Pruned as it fills, so that a wide row is never held whole.
        let mut row = Vec::new();
        for candidate in numbers.by_ref().take(width).enumerate() {
            row.push(candidate);
            if row.len() > 2 * top + 1024 {
                row.select_nth_unstable_by(top, order);
                row.truncate(top);
            }
        }
        row.sort_unstable_by(order);
        row.truncate(top);
        row.into_iter().map(|(index, value)| match value {
            Number::Int(value) => format!("{value}:{index}"),
            Number::Float(value) => format!("{value:.6}:{index}"),
        })
    });
    Tensor::from_strings([rows, top][..].into(), classes).expect("each row gave `top` strings")
}
