//! Products with quantised weights, in integers. See `docs/kernels.md`.
//!
//! Inputs are rounded to 8 bits, a group at a time. A group's sum is exact, and is scaled and added to its output
//! in a fixed order, so a row's bits still depend on nothing but the row.

#[cfg(target_arch = "x86_64")]
mod avx2;
mod formats;
mod inputs;
mod lanes;
mod panels;
mod product;
#[cfg(test)]
mod tests;
mod tile;
#[cfg(target_arch = "x86_64")]
mod vnni;

pub use inputs::RoundedInputs;
pub use panels::{Panels, decode};
pub use product::multiply;
