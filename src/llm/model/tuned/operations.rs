//! The decoder's operations as calls to the kernels, over buffers that every step reuses.

use std::cell::{RefCell, RefMut};
use std::convert::Infallible;

use super::PackedLinear;
use crate::kernels::{Arena, Buffer, Cpu, Epilogue, KvCache, Norm, Queries, Rows, RowsMut, Scoring, Slot};
use crate::llm::model::architecture::{Activation, Architecture};
use crate::llm::model::decoder::Operations;
use crate::llm::model::rope::Rope;
use crate::llm::model::{Segment, StepLimits};

/// Room for the results of the largest step.
///
/// An operation returns a loan of its buffer, so a result can't be overwritten while the decoder still holds it.
pub struct StepScratch {
    residual: RefCell<Buffer<f32>>,
    normed: RefCell<Buffer<f32>>,
    /// For each rope and each token, the cosines and then the sines of its rotary angles.
    angles: RefCell<Buffer<f32>>,
    qkv: RefCell<Buffer<f32>>,
    attended: RefCell<Buffer<f32>>,
    mlp: RefCell<Buffer<f32>>,
    pub logits: RefCell<Buffer<f32>>,
}

impl StepScratch {
    fn lengths(a: &Architecture, StepLimits { tokens, logit_rows }: StepLimits) -> [usize; 7] {
        [
            tokens * a.hidden_width,
            tokens * a.hidden_width,
            tokens * a.head_dim * a.ropes.len(),
            tokens * a.qkv_width(),
            tokens * a.query_width(),
            tokens * a.mlp_width,
            logit_rows.min(tokens) * a.vocab_size,
        ]
    }

    pub fn bytes(architecture: &Architecture, step: StepLimits) -> usize {
        Self::lengths(architecture, step).map(|len| Arena::footprint(len * size_of::<f32>())).iter().sum()
    }

    pub fn new(architecture: &Architecture, step: StepLimits) -> std::io::Result<Self> {
        let mut arena = Arena::new(Self::bytes(architecture, step))?;
        let [residual, normed, angles, qkv, attended, mlp, logits] =
            Self::lengths(architecture, step).map(|len| RefCell::new(arena.take(len)));
        Ok(Self { residual, normed, angles, qkv, attended, mlp, logits })
    }
}

pub struct TunedOps<'a> {
    segments: &'a [Segment<'a>],
    /// Where each token's keys and values go.
    slots: Vec<Slot>,
    /// What each of the `row_count` rows attends to.
    queries: Vec<Queries<'a>>,
    row_count: usize,
    architecture: &'a Architecture,
    cpu: &'a mut Cpu,
    cache: &'a mut KvCache,
    scratch: &'a StepScratch,
}

impl<'a> TunedOps<'a> {
    pub fn new(
        segments: &'a [Segment],
        architecture: &'a Architecture,
        cpu: &'a mut Cpu,
        cache: &'a mut KvCache,
        scratch: &'a StepScratch,
    ) -> Self {
        let slots: Vec<_> = segments.iter().flat_map(|s| s.positions().map(|at| s.slot(at))).collect();
        let queries = segments.iter().map(|s| Queries { positions: s.positions(), pages: s.pages }).collect();
        let ops =
            Self { segments, row_count: slots.len(), slots, queries, architecture, cpu, cache, scratch };
        for (index, rope) in architecture.ropes.iter().enumerate() {
            let positions = segments.iter().flat_map(Segment::positions);
            for (row, position) in ops.angles(index).chunks_exact_mut(rope.width()).zip(positions) {
                set_angles(row, rope, position);
            }
        }
        ops
    }

    fn angles(&self, rope: usize) -> RefMut<'a, [f32]> {
        let (a, tokens) = (self.architecture, self.slots.len());
        let (start, len) = (rope * tokens * a.head_dim, tokens * a.ropes[rope].width());
        RefMut::map(self.scratch.angles.borrow_mut(), |values| &mut values[start..][..len])
    }

    fn borrow(&self, buffer: &'a RefCell<Buffer<f32>>, width: usize) -> RefMut<'a, [f32]> {
        RefMut::map(buffer.borrow_mut(), |values| &mut values[..self.row_count * width])
    }

    fn product(&mut self, x: &[f32], linear: &PackedLinear, epilogue: Epilogue, out: &mut [f32]) {
        self.cpu.product(x, &linear.matrices, linear.bias.as_deref(), epilogue, out);
    }
}

fn set_angles(row: &mut [f32], Rope { frequencies, magnitude, .. }: &Rope, position: usize) {
    let (cosines, sines) = row.split_at_mut(frequencies.len());
    for ((frequency, cos), sin) in frequencies.iter().zip(cosines).zip(sines) {
        let (unit_sin, unit_cos) = (position as f32 * frequency).sin_cos();
        (*sin, *cos) = (unit_sin * magnitude, unit_cos * magnitude);
    }
}

type Result<T> = std::result::Result<T, Infallible>;

impl<'a> Operations for TunedOps<'a> {
    type Linear = PackedLinear;
    type Norm = Norm;
    type Rows = RefMut<'a, [f32]>;
    /// A row is a token's query heads, then its key heads, then its value heads.
    type Qkv = RefMut<'a, [f32]>;
    type Error = Infallible;

    fn embed(&mut self, tokens: &PackedLinear, positions: Option<&PackedLinear>) -> Result<Self::Rows> {
        let width = self.architecture.hidden_width;
        let mut x = self.borrow(&self.scratch.residual, width);
        let inputs = self.segments.iter().flat_map(|segment| segment.tokens.iter().zip(segment.positions()));
        for (row, (&token, position)) in x.chunks_exact_mut(width).zip(inputs) {
            row.fill(0.0);
            tokens.add_row_to(token as usize, row);
            if let Some(positions) = positions {
                positions.add_row_to(position, row);
            }
        }
        Ok(x)
    }

    fn normalize(&mut self, x: &Self::Rows, norm: &Norm) -> Result<Self::Rows> {
        let mut normed = self.borrow(&self.scratch.normed, self.architecture.hidden_width);
        self.cpu.normalize(x, norm, &mut normed);
        Ok(normed)
    }

    fn activated_linear(
        &mut self,
        x: &Self::Rows,
        linear: &PackedLinear,
        activation: Activation,
    ) -> Result<Self::Rows> {
        let width = self.architecture.mlp_width;
        let mut out = self.borrow(&self.scratch.mlp, width);
        match activation {
            Activation::Silu => self.product(x, linear, Epilogue::Silu, &mut out),
            Activation::GeluTanh => self.product(x, linear, Epilogue::GeluTanh, &mut out),
            Activation::Gelu => {
                self.product(x, linear, Epilogue::Store, &mut out);
                self.cpu.gelu(RowsMut::new(&mut out, width));
            }
        }
        Ok(out)
    }

    fn multiply_linear(
        &mut self,
        mut factor: Self::Rows,
        x: &Self::Rows,
        linear: &PackedLinear,
    ) -> Result<Self::Rows> {
        self.product(x, linear, Epilogue::Multiply, &mut factor);
        Ok(factor)
    }

    fn add_linear(
        &mut self,
        mut residual: Self::Rows,
        x: &Self::Rows,
        linear: &PackedLinear,
    ) -> Result<Self::Rows> {
        self.product(x, linear, Epilogue::Add, &mut residual);
        Ok(residual)
    }

    fn add_scaled_linear(
        &mut self,
        mut residual: Self::Rows,
        x: &Self::Rows,
        linear: &PackedLinear,
        norm: Option<&Norm>,
        scale: Option<f32>,
    ) -> Result<Self::Rows> {
        let width = self.architecture.hidden_width;
        let mut branch = self.borrow(&self.scratch.normed, width);
        self.product(x, linear, Epilogue::Store, &mut branch);
        self.cpu.add_scaled(RowsMut::new(&mut branch, width), norm, scale.unwrap_or(1.0), &mut residual);
        Ok(residual)
    }

    fn scale(&mut self, mut x: Self::Rows, factor: f32) -> Result<Self::Rows> {
        x.iter_mut().for_each(|value| *value *= factor);
        Ok(x)
    }

    fn soft_cap(&mut self, mut x: Self::Rows, cap: f32) -> Result<Self::Rows> {
        self.cpu.soft_cap(&mut x, cap);
        Ok(x)
    }

    fn project_qkv(&mut self, x: Self::Rows, linear: &PackedLinear) -> Result<Self::Qkv> {
        let mut qkv = self.borrow(&self.scratch.qkv, self.architecture.qkv_width());
        self.product(&x, linear, Epilogue::Store, &mut qkv);
        Ok(qkv)
    }

    fn normalize_heads(&mut self, qkv: &mut Self::Qkv, [query_norm, key_norm]: &[Norm; 2]) -> Result<()> {
        let a = self.architecture;
        let keys = a.query_width()..a.query_width() + a.kv_width();
        self.cpu.normalize_heads(RowsMut::new(qkv, a.qkv_width()), 0..keys.start, query_norm);
        self.cpu.normalize_heads(RowsMut::new(qkv, a.qkv_width()), keys, key_norm);
        Ok(())
    }

    fn rotate(&mut self, qkv: &mut Self::Qkv, rope: usize) -> Result<()> {
        let a = self.architecture;
        let angles = self.angles(rope);
        self.cpu.rotate(
            RowsMut::new(qkv, a.qkv_width()),
            a.heads + a.kv_heads,
            a.head_dim,
            Rows::new(&angles, a.ropes[rope].width()),
        );
        Ok(())
    }

    /// The queries stay where they are, since attention reads only the start of each row.
    fn store_kv(&mut self, layer: usize, qkv: Self::Qkv) -> Result<Self::Rows> {
        self.cpu.store_kv(self.cache, layer, Rows::new(&qkv, self.architecture.qkv_width()), &self.slots);
        Ok(qkv)
    }

    fn attend(&mut self, layer: usize, window: Option<usize>, queries: Self::Rows) -> Result<Self::Rows> {
        let a = self.architecture;
        let mut attended = self.borrow(&self.scratch.attended, a.query_width());
        let (input, out) = (Rows::new(&queries, a.qkv_width()), RowsMut::new(&mut attended, a.query_width()));
        let scale = a.scales.scores.unwrap_or((a.head_dim as f32).sqrt().recip());
        let scoring = Scoring { window, scale, cap: a.scales.score_cap };
        self.cpu.attend(self.cache, layer, scoring, &self.queries, input, out);
        Ok(attended)
    }

    fn drop_unwanted_rows_early(&mut self, x: Self::Rows, queries: Self::Rows) -> [Self::Rows; 2] {
        let a = self.architecture;
        let wanted = self.segments.iter().filter(|segment| segment.logit_rows > 0);
        self.queries.clear();
        self.queries.extend(wanted.map(|segment| {
            let end = segment.positions().end;
            Queries { positions: end - segment.logit_rows..end, pages: segment.pages }
        }));
        self.row_count = self.segments.iter().map(|segment| segment.logit_rows).sum();
        [(x, a.hidden_width), (queries, a.qkv_width())].map(|(mut rows, width)| {
            let (mut end, mut kept) = (0, 0);
            for segment in self.segments {
                end += segment.tokens.len() * width;
                rows.copy_within(end - segment.logit_rows * width..end, kept);
                kept += segment.logit_rows * width;
            }
            RefMut::map(rows, |rows| &mut rows[..kept])
        })
    }

    /// The others have been dropped already.
    fn wanted_rows(&mut self, x: Self::Rows) -> Result<Self::Rows> {
        Ok(x)
    }

    fn logits(&mut self, x: &Self::Rows, head: &PackedLinear) -> Result<Self::Rows> {
        let mut logits = self.borrow(&self.scratch.logits, self.architecture.vocab_size);
        self.product(x, head, Epilogue::Store, &mut logits);
        Ok(logits)
    }
}
