//! The end of every product: the bias and what follows it, applied before the sums are stored.

use super::math;
use super::rows::RowsMut;
use super::simd::{LANES, Simd, Vector};

/// What becomes of each result `y = x · W + bias`.
#[derive(Clone, Copy, Debug)]
pub enum Epilogue {
    /// `out = y`
    Store,
    /// `out += y`
    Add,
    /// `out *= y`
    Multiply,
    /// `out = silu(y)`
    Silu,
    /// `out = gelu(y)`, by the tanh approximation
    GeluTanh,
}

/// Where a product's sums go.
pub struct Output<'a> {
    pub rows: &'a RowsMut<'a>,
    /// As wide as a row.
    pub bias: Option<&'a [f32]>,
    pub epilogue: Epilogue,
    /// The columns that this product fills.
    pub first_column: usize,
    pub width: usize,
}

impl Output<'_> {
    pub fn panels(&self) -> usize {
        self.width.div_ceil(LANES)
    }

    /// Finishes the sums of one row and panel.
    ///
    /// # Safety
    ///
    /// No other thread may have this row of this panel.
    #[inline(always)]
    pub unsafe fn store<S: Simd>(&self, simd: S, row: usize, panel: usize, mut y: S::Vector) {
        let columns =
            self.first_column + panel * LANES..self.first_column + self.width.min((panel + 1) * LANES);
        if let Some(bias) = self.bias {
            y = y + simd.load_padded(&bias[columns.clone()], 0.0);
        }
        // SAFETY: the caller's promise.
        let out = unsafe { self.rows.part(row, columns) };
        let result = match self.epilogue {
            Epilogue::Store => y,
            Epilogue::Add => simd.load_padded(out, 0.0) + y,
            Epilogue::Multiply => simd.load_padded(out, 0.0) * y,
            Epilogue::Silu => math::silu(simd, y),
            Epilogue::GeluTanh => math::gelu_tanh(simd, y),
        };
        result.store(out);
    }
}
