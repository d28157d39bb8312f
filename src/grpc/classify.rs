//! Triton's classification extension: an output as each row's largest values, written `value:index`.

use std::cmp::Ordering;

use crate::api::{Number, Tensor};

pub fn top_classes(tensor: &Tensor, top: usize) -> Tensor {
    let (rows, width) = (tensor.shape()[0], tensor.shape()[1..].iter().product::<usize>());
    let top = top.min(width);
    // NaN ranks last, and ties go to the lower index.
    let order = |(a, left): &(usize, Number), (b, right): &(usize, Number)| -> Ordering {
        right.partial_cmp(left).unwrap_or_else(|| left.is_nan().cmp(&right.is_nan())).then(a.cmp(b))
    };
    let mut numbers = tensor.numbers();
    let classes = (0..rows).flat_map(|_| {
        let mut row: Vec<_> = numbers.by_ref().take(width).enumerate().collect();
        if top < width {
            row.select_nth_unstable_by(top, order);
            row.truncate(top);
        }
        row.sort_unstable_by(order);
        row.into_iter().map(|(index, value)| match value {
            Number::Int(value) => format!("{value}:{index}"),
            Number::Float(value) => format!("{value:.6}:{index}"),
        })
    });
    Tensor::from_strings([rows, top][..].into(), classes).expect("each row gave `top` strings")
}
