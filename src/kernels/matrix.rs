//! Weights packed for products: panels of [`LANES`] outputs, in the form they were stored in.

use half::{bf16, f16};

use super::element::Element;
use super::memory::{Arena, Buffer};
use super::quantized::Panels;
use super::simd::LANES;
use super::tile::Panel;
use super::weight_type::WeightType;

/// The weights of a linear layer, or an embedding table with a row for each output.
pub struct Matrix {
    pub(super) values: Values,
    pub(super) outputs: usize,
    pub(super) inputs: usize,
}

/// Floats are `[panel][input][lane]`, with the last panel padded by zeros.
pub(super) enum Values {
    F32(Buffer<f32>),
    F16(Buffer<f16>),
    Bf16(Buffer<bf16>),
    Quantized(Panels),
}

/// Evaluates `$body` with `$values` bound to the buffer of whichever float, or else `$quantized`.
macro_rules! with_values {
    ($from:expr, |$values:ident| $body:expr, |$panels:ident| $quantized:expr) => {
        match $from {
            Values::F32($values) => $body,
            Values::F16($values) => $body,
            Values::Bf16($values) => $body,
            Values::Quantized($panels) => $quantized,
        }
    };
}
pub(super) use with_values;

impl Matrix {
    /// What such a matrix takes from its arena.
    pub fn bytes(weight_type: WeightType, outputs: usize, inputs: usize) -> usize {
        Arena::footprint(outputs.next_multiple_of(LANES) * weight_type.bytes(inputs))
    }

    pub fn zeroed(arena: &mut Arena, weight_type: WeightType, outputs: usize, inputs: usize) -> Self {
        let len = outputs.next_multiple_of(LANES) * inputs;
        let values = match weight_type {
            WeightType::F32 => Values::F32(arena.take(len)),
            WeightType::F16 => Values::F16(arena.take(len)),
            WeightType::Bf16 => Values::Bf16(arena.take(len)),
            _ => Values::Quantized(Panels::zeroed(arena, weight_type, outputs, inputs)),
        };
        Self { values, outputs, inputs }
    }

    /// Sets one output's weights from little-endian blocks of the matrix's type.
    pub fn set_row(&mut self, output: usize, bytes: &[u8]) {
        fn set<E: Element>(values: &mut [E], inputs: usize, output: usize, bytes: &[u8]) {
            assert_eq!(bytes.len(), inputs * size_of::<E>());
            let panel = &mut values.as_chunks_mut::<LANES>().0[output / LANES * inputs..][..inputs];
            for (lanes, value) in panel.iter_mut().zip(E::decode(bytes)) {
                lanes[E::index_of(output % LANES)] = value;
            }
        }
        assert!(output < self.outputs);
        with_values!(&mut self.values, |values| set(values, self.inputs, output, bytes), |panels| panels
            .set_row(output, bytes));
    }

    /// Adds one output's weights to `sums`: an embedding lookup, which lets a tied head share the table.
    pub fn add_row_to(&self, output: usize, sums: &mut [f32]) {
        fn add<E: Element>(values: &[E], output: usize, sums: &mut [f32]) {
            for (lanes, sum) in panel(values, sums.len(), output / LANES).iter().zip(sums) {
                *sum += lanes[E::index_of(output % LANES)].into();
            }
        }
        assert!(output < self.outputs && sums.len() == self.inputs);
        with_values!(&self.values, |values| add(values, output, sums), |panels| panels
            .add_row_to(output, sums));
    }
}

#[inline(always)]
pub(super) fn panel<E>(values: &[E], inputs: usize, index: usize) -> &Panel<E> {
    &values.as_chunks().0[index * inputs..][..inputs]
}
