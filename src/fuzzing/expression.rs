//! Output expressions.

use fastrand::Rng;

use super::{Target, assert_one_line, edgy, pick};
use crate::api::{Expression, Result, Selection};

pub const EXPRESSION: Target = Target { check, sample };

fn check(input: &[u8]) -> Result<()> {
    let expression = Expression::parse(&String::from_utf8_lossy(input)).inspect_err(assert_one_line)?;
    assert_eq!(Expression::parse(&expression.to_string()).as_ref(), Ok(&expression));
    for shape in [&[][..], &[0, 1], &[3, 4, 5], &[usize::MAX, 2, 7, 1]] {
        if expression.check(shape).inspect_err(assert_one_line).is_err() {
            continue;
        }
        assert_eq!(expression.selections(shape).count(), shape.len());
        for (Selection { first, count, stride }, &size) in expression.selections(shape).zip(shape) {
            // Nothing that it reads lies outside the row.
            match count.unwrap_or(1).checked_sub(1) {
                Some(later) => assert!(stride > 0 && first + later * stride < size),
                None => assert!(first <= size),
            }
        }
    }
    Ok(())
}

fn sample(rng: &mut Rng) -> Vec<u8> {
    let number = |rng: &mut Rng| format!("{}{}", pick(rng, &["", "", "-", " "]), edgy(rng));
    let index = |rng: &mut Rng| match rng.u8(..8) {
        0 => "...".to_owned(),
        1 | 2 => number(rng),
        3 => format!("{}:", number(rng)),
        4 => format!("::{}", rng.u8(1..)),
        _ => format!("{}:{}{}", number(rng), number(rng), pick(rng, &["", ":", ":2", ":3"])),
    };
    let indexes: Vec<_> = (0..rng.u8(..4)).map(|_| index(rng)).collect();
    let slices = if indexes.is_empty() { String::new() } else { format!("[{}]", indexes.join(",")) };
    let over_steps = pick(rng, &["", "", ":sum_steps", ":mean_steps", ":min_steps", " :max_steps"]);
    let (quantile, above) = (format!(":q{}", rng.f32()), format!(":above({})", number(rng)));
    let over_members = pick(rng, &["", ":mean", ":std", ":min", ":max", &quantile, &above]);
    [&slices, over_steps, over_members].concat().into_bytes()
}
