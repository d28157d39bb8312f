//! The back end that runs on our own CPU kernels. Activations are f32 and the cache is f16.

use super::architecture::{Activation, Architecture};
use super::checkpoint::{Checkpoint, TensorSpec};
use super::rope::Rope;
use super::weights::{LinearSpec, NormSpec, Weights};
use super::{Backend, Capacity, Footprint, Model, ModelError, Segment, StepLimits, step};
use crate::kernels::{
    Arena, Buffer, CacheShape, Cpu, Finish, Isa, KvCache, Matrix, Norm, Queries, Rows, RowsMut, Slot,
};

pub struct Tuned {
    architecture: Architecture,
    capacity: Capacity,
    weights: Weights<Linear, Norm>,
    cache: KvCache,
    scratch: Scratch,
    cpu: Cpu,
}

pub fn footprint(model: &Model, threads: usize, step: StepLimits) -> Result<Footprint, ModelError> {
    let vector_elements: usize = model.layout.vectors().map(TensorSpec::elements).sum();
    let attention_bytes = threads * Cpu::attention_scratch_bytes(model.context_tokens());
    Ok(Footprint {
        weight_bytes: matrix_bytes(model)? + vector_elements * size_of::<f32>(),
        scratch_bytes: Scratch::bytes(&model.architecture, step) + attention_bytes,
        page_bytes: cache_shape(&model.architecture).page_bytes(),
    })
}

fn matrix_bytes(Model { layout, checkpoint, .. }: &Model) -> Result<usize, ModelError> {
    let bytes = |spec: &LinearSpec| {
        Ok(Matrix::bytes(checkpoint.common_dtype(&spec.parts)?, spec.outputs, spec.inputs))
    };
    layout.linears().map(bytes).sum()
}

fn cache_shape(architecture: &Architecture) -> CacheShape {
    CacheShape {
        layers: architecture.layers(),
        kv_heads: architecture.kv_heads,
        head_dim: architecture.head_dim,
    }
}

impl Backend for Tuned {
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError> {
        step::check(segments, &self.architecture, self.capacity)?;
        let slots: Vec<_> =
            segments.iter().flat_map(|s| s.positions().map(|position| s.slot(position))).collect();
        let mut queries: Vec<_> =
            segments.iter().map(|s| Queries { positions: s.positions(), pages: s.pages }).collect();
        let mut rows = slots.len();

        self.embed(segments);
        for layer in 0..self.architecture.layers() {
            self.project_and_remember(layer, &slots);
            // The last layer's keys and values are cached now, and the rest of it only leads to logits.
            if layer + 1 == self.architecture.layers() {
                queries = self.keep_wanted_rows(segments);
                rows = queries.len();
            }
            self.attend(layer, rows, &queries);
            self.feed_forward(layer, rows);
        }
        Ok(self.logits(rows))
    }

    fn resize_cache(&mut self, pages: usize) -> Result<(), ModelError> {
        self.cache.resize(pages).map_err(ModelError::System)?;
        self.capacity.pages = pages;
        Ok(())
    }
}

impl Tuned {
    pub fn load(model: &Model, threads: usize, capacity: Capacity) -> Result<Self, ModelError> {
        let Model { architecture, layout, checkpoint } = model;
        let mut arena = Arena::new(matrix_bytes(model)?).map_err(ModelError::System)?;
        let weights = layout.try_map(
            |spec| Linear::load(checkpoint, spec, &mut arena),
            |spec| load_norm(checkpoint, spec, architecture.norm_epsilon),
        )?;
        Ok(Self {
            architecture: architecture.clone(),
            capacity,
            weights,
            cache: KvCache::new(cache_shape(architecture), capacity.pages).map_err(ModelError::System)?,
            scratch: Scratch::new(architecture, capacity.step).map_err(ModelError::System)?,
            cpu: Cpu::new(Isa::best(), threads).map_err(ModelError::System)?,
        })
    }

    #[cfg(test)]
    pub fn fill_cache_with_nan(&mut self) {
        self.cache.fill_with_nan();
    }

    /// Starts each token's residual, and works out the turns that every layer will apply to it.
    fn embed(&mut self, segments: &[Segment]) {
        let Self { architecture, weights, scratch, .. } = self;
        let tokens = segments.iter().flat_map(|segment| segment.tokens.iter().zip(segment.positions()));
        for (row, (&token, position)) in tokens.enumerate() {
            let residual = scratch.residual.row(row);
            residual.fill(0.0);
            weights.embedding.matrix.add_row_to(token as usize, residual);
            if let Some(positions) = &weights.positions {
                positions.matrix.add_row_to(position, residual);
            }
            if let Some(Rope { frequencies, magnitude, .. }) = &architecture.rope {
                let (cosines, sines) = scratch.turns.row(row).split_at_mut(frequencies.len());
                for ((frequency, cos), sin) in frequencies.iter().zip(cosines).zip(sines) {
                    let (unit_sin, unit_cos) = (position as f32 * frequency).sin_cos();
                    (*sin, *cos) = (unit_sin * magnitude, unit_cos * magnitude);
                }
            }
        }
    }

    /// Computes each token's queries, and puts its keys and values in the cache.
    fn project_and_remember(&mut self, index: usize, slots: &[Slot]) {
        let Self { architecture, weights, cache, scratch, cpu, .. } = self;
        let (layer, rows, width) = (&weights.layers[index], slots.len(), architecture.qkv_width());
        let (normed, qkv) = (scratch.normed.rows(rows), scratch.qkv.rows(rows));
        cpu.normalize(scratch.residual.rows(rows), &layer.attention_norm, normed);
        layer.qkv.apply(cpu, normed, Finish::Store, qkv);
        if let Some([query_norm, key_norm]) = &layer.head_norms {
            let keys = architecture.query_width()..architecture.query_width() + architecture.kv_width();
            cpu.normalize_heads(RowsMut::new(qkv, width), 0..keys.start, query_norm);
            cpu.normalize_heads(RowsMut::new(qkv, width), keys, key_norm);
        }
        if architecture.rope.is_some() {
            let turns = Rows::new(scratch.turns.rows(rows), architecture.head_dim);
            cpu.rotate(RowsMut::new(qkv, width), architecture.heads + architecture.kv_heads, turns);
        }
        cpu.remember(cache, index, Rows::new(qkv, width), slots);
    }

    /// Moves the rows whose logits are wanted to the front, and describes them.
    fn keep_wanted_rows<'a>(&mut self, segments: &'a [Segment]) -> Vec<Queries<'a>> {
        let mut kept = Vec::new();
        for (segment, rows) in step::with_rows(segments).filter(|(segment, _)| segment.wants_logits) {
            self.scratch.residual.copy_row(rows.end - 1, kept.len());
            self.scratch.qkv.copy_row(rows.end - 1, kept.len());
            let end = segment.positions().end;
            kept.push(Queries { positions: end - 1..end, pages: segment.pages });
        }
        kept
    }

    fn attend(&mut self, index: usize, rows: usize, queries: &[Queries]) {
        let Self { architecture, weights, cache, scratch, cpu, .. } = self;
        let qkv = Rows::new(scratch.qkv.rows(rows), architecture.qkv_width());
        let attended = scratch.attended.rows(rows);
        let out = RowsMut::new(attended, architecture.query_width());
        cpu.attend(cache, index, architecture.windows[index], queries, qkv, out);
        weights.layers[index].attention_out.apply(cpu, attended, Finish::Add, scratch.residual.rows(rows));
    }

    fn feed_forward(&mut self, index: usize, rows: usize) {
        let Self { architecture, weights, scratch, cpu, .. } = self;
        let layer = &weights.layers[index];
        let (residual, normed, inner) =
            (scratch.residual.rows(rows), scratch.normed.rows(rows), scratch.mlp.rows(rows));
        cpu.normalize(residual, &layer.mlp_norm, normed);
        match architecture.activation {
            Activation::Silu => layer.mlp_in.apply(cpu, normed, Finish::Silu, inner),
            Activation::GeluTanh => layer.mlp_in.apply(cpu, normed, Finish::GeluTanh, inner),
            Activation::Gelu => {
                layer.mlp_in.apply(cpu, normed, Finish::Store, inner);
                cpu.gelu(RowsMut::new(inner, architecture.mlp_width));
            }
        }
        if let Some(gated) = &layer.mlp_gated {
            gated.apply(cpu, normed, Finish::Multiply, inner);
        }
        layer.mlp_out.apply(cpu, inner, Finish::Add, residual);
    }

    fn logits(&mut self, rows: usize) -> &mut [f32] {
        let Self { weights, scratch, cpu, .. } = self;
        let (normed, logits) = (scratch.normed.rows(rows), scratch.logits.rows(rows));
        cpu.normalize(scratch.residual.rows(rows), &weights.final_norm, normed);
        weights.head().apply(cpu, normed, Finish::Store, logits);
        logits
    }
}

struct Linear {
    matrix: Matrix,
    bias: Option<Vec<f32>>,
}

impl Linear {
    fn load(checkpoint: &Checkpoint, spec: &LinearSpec, arena: &mut Arena) -> Result<Self, ModelError> {
        let mut matrix =
            Matrix::zeroed(arena, checkpoint.common_dtype(&spec.parts)?, spec.outputs, spec.inputs);
        let mut output = 0;
        let mut push = |weights: &[u8]| {
            matrix.set_row(output, weights);
            output += 1;
        };
        for part in &spec.parts {
            let part = checkpoint.tensor(part)?;
            if spec.transposed { part.for_each_column(&mut push)? } else { part.for_each_row(&mut push)? }
        }
        let biases =
            spec.biases.iter().map(|bias| load_vector(checkpoint, bias)).collect::<Result<Vec<_>, _>>()?;
        Ok(Self { matrix, bias: (!biases.is_empty()).then(|| biases.concat()) })
    }

    fn apply(&self, cpu: &mut Cpu, input: &[f32], finish: Finish, out: &mut [f32]) {
        cpu.product(input, &self.matrix, self.bias.as_deref(), finish, out);
    }
}

fn load_norm(checkpoint: &Checkpoint, spec: &NormSpec, epsilon: f32) -> Result<Norm, ModelError> {
    let bias = spec.bias.as_ref().map(|bias| load_vector(checkpoint, bias)).transpose()?;
    Ok(Norm { weight: load_vector(checkpoint, &spec.weight)?, bias, epsilon })
}

fn load_vector(checkpoint: &Checkpoint, spec: &TensorSpec) -> Result<Vec<f32>, ModelError> {
    let stored = checkpoint.tensor(spec)?;
    Ok(stored.dtype.decode(&stored.read()?))
}

/// A step's activations, with a row for each token.
struct Scratch {
    residual: Table,
    normed: Table,
    turns: Table,
    qkv: Table,
    attended: Table,
    mlp: Table,
    logits: Table,
}

impl Scratch {
    /// The rows and width of each field, in order.
    fn shapes(a: &Architecture, StepLimits { tokens, logit_rows }: StepLimits) -> [(usize, usize); 7] {
        [
            (tokens, a.hidden_width),
            (tokens, a.hidden_width),
            (tokens, a.head_dim),
            (tokens, a.qkv_width()),
            (tokens, a.query_width()),
            (tokens, a.mlp_width),
            (logit_rows.min(tokens), a.vocab_size),
        ]
    }

    fn bytes(architecture: &Architecture, step: StepLimits) -> usize {
        let bytes = |(rows, width)| Arena::footprint(size_of::<f32>() * rows * width);
        Self::shapes(architecture, step).map(bytes).iter().sum()
    }

    fn new(architecture: &Architecture, step: StepLimits) -> std::io::Result<Self> {
        let mut arena = Arena::new(Self::bytes(architecture, step))?;
        let [residual, normed, turns, qkv, attended, mlp, logits] = Self::shapes(architecture, step)
            .map(|(rows, width)| Table { values: arena.take(rows * width), width });
        Ok(Self { residual, normed, turns, qkv, attended, mlp, logits })
    }
}

struct Table {
    values: Buffer<f32>,
    width: usize,
}

impl Table {
    /// The first `count` rows.
    fn rows(&mut self, count: usize) -> &mut [f32] {
        &mut self.values[..count * self.width]
    }

    fn row(&mut self, index: usize) -> &mut [f32] {
        &mut self.values[index * self.width..][..self.width]
    }

    fn copy_row(&mut self, from: usize, to: usize) {
        self.values.copy_within(from * self.width..(from + 1) * self.width, to * self.width);
    }
}
