//! A smooth limit, for attention's scores and for logits.

use tch::{TchError, Tensor};

use crate::torch::scalar;

/// `cap * tanh(x / cap)`, in place.
pub fn soft_cap(mut x: Tensor, cap: f32) -> Result<Tensor, TchError> {
    x.f_mul_(&scalar(cap.recip())?)?.f_tanh_()?.f_mul_(&scalar(cap)?)
}
