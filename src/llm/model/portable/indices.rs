//! A step's indices on the device, and the slots that its page tables stand for.

use tch::{TchError, Tensor};

use crate::llm::model::PAGE_TOKENS;
use crate::torch::scalar;

/// Hands out the parts of a [`Plan`](super::plan::Plan)'s list, in order.
pub struct Indices<'a> {
    all: &'a Tensor,
    taken: i64,
}

impl<'a> Indices<'a> {
    pub fn new(all: &'a Tensor) -> Self {
        Self { all, taken: 0 }
    }

    pub fn take<const N: usize>(&mut self, shape: [usize; N]) -> Result<Tensor, TchError> {
        let shape = shape.map(|size| size as i64);
        let (first, count) = (self.taken, shape.iter().product());
        self.taken += count;
        self.all.f_narrow(0, first, count)?.f_view(&shape[..])
    }
}

/// 0, 1, 2 and so on, on the device of `beside`, which is not empty.
pub fn count_to(count: usize, beside: &Tensor) -> Result<Tensor, TchError> {
    // `arange` itself takes a `Scalar`: see `scalar`.
    Tensor::f_internal_dim_arange(&beside.f_as_strided([count as i64], [0], None)?, 0)
}

/// The slot of each key, `[tables, keys]`, from page `tables`, the keys' `positions`, and each sequence's `last` one.
///
/// A key beyond the last gets the last's slot: a mask hides a number, but not the NaN that an unwritten slot may hold.
pub fn seen_slots(tables: &Tensor, positions: &Tensor, last: &Tensor) -> Result<Tensor, TchError> {
    let (page_tokens, count) = (PAGE_TOKENS as i64, tables.size2()?.0);
    let offsets = positions.f_minimum(last)?.f_remainder_tensor(&scalar(page_tokens)?)?;
    let firsts =
        tables.f_mul(&scalar(page_tokens)?)?.f_unsqueeze(2)?.f_expand([-1, -1, page_tokens], false)?;
    firsts.f_reshape([count, -1])?.f_narrow(1, 0, offsets.size2()?.1)?.f_add(&offsets)
}
