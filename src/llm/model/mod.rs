//! Language models from Hugging Face folders and GGUF files: tokens in, logits out, over a paged cache of keys and values.
//!
//! [`Checkpoint::open`] checks a folder without reading its weights. The caller sizes a [`Capacity`] from the
//! model's [`Footprint`], and [`Checkpoint::load`] builds a [`Backend`]. The caller decides which sequence has which page.
//!
//! One of the `families` turns the configuration into an `architecture` and the names of its `weights`, which are read
//! from a `source`. The `decoder` is the forward pass. The `tuned` and `portable` back ends supply its operations.

mod architecture;
mod config;
mod decoder;
mod error;
mod families;
mod gguf;
mod portable;
mod rope;
mod safetensors;
mod source;
mod step;
#[cfg(any(test, fuzzing))]
pub mod testing;
#[cfg(test)]
mod tests;
mod tuned;
mod weights;

use std::path::Path;

use architecture::Architecture;
pub use error::ModelError;
pub use portable::GpuBackend;
use safetensors::Safetensors;
use source::WeightSource;
pub use step::Segment;
use weights::WeightLayout;

use super::sampling::Draw;
use crate::api::Fingerprint;
use crate::gguf::Header;
pub use crate::kernels::PAGE_TOKENS;
use crate::kernels::{Isa, Quantization};

/// A loaded model and its cache.
pub trait Backend: Send {
    /// Runs one step, which adds every segment's tokens to the cache. Returns a row of
    /// [`Checkpoint::vocab_size`] logits for each token that wants them, in order.
    ///
    /// Only the slots of the given tokens are written, so a step that failed can be run again.
    fn forward(&mut self, segments: &[Segment]) -> Result<&mut [f32], ModelError>;

    /// As `forward`, with an entry of `draws` for each row of logits. For a row that has a draw, a back end may make
    /// it and give only the token.
    fn predict(
        &mut self,
        segments: &[Segment],
        draws: &[Option<Draw>],
    ) -> Result<Vec<Prediction<'_>>, ModelError> {
        let logits = self.forward(segments)?;
        let Some(vocab_size) = logits.len().checked_div(draws.len()) else { return Ok(Vec::new()) };
        Ok(logits.chunks_exact_mut(vocab_size).map(Prediction::Logits).collect())
    }

    /// Gives the cache this many pages. Those that it had below that number keep their contents.
    /// After an error it still has as many as the smaller of the two sizes.
    fn resize_cache(&mut self, pages: usize) -> Result<(), ModelError>;

    /// Frees what it keeps only to be quicker, and says whether there was any.
    fn release_memory(&mut self) -> bool {
        false
    }
}

/// What a step gives for a token that wants logits.
pub enum Prediction<'a> {
    Logits(&'a mut [f32]),
    /// What its draw gave: `None` if every logit was NaN or minus infinity.
    Token(Option<u32>),
}

impl<'a> Prediction<'a> {
    /// For a row that had no draw.
    pub fn into_logits(self) -> &'a mut [f32] {
        let Self::Logits(logits) = self else { unreachable!("only a draw gives a token") };
        logits
    }
}

/// Which back end runs a model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackendKind {
    /// Our CPU kernels, on `threads` threads counting the caller's. A row's logits are bit-identical in any
    /// batch, under any chunking and page placement, and on any number of threads.
    Tuned { threads: usize },
    /// libtorch's operations: in f32 on the CPU, and in the checkpoint's precision elsewhere.
    Portable(tch::Device),
}

impl BackendKind {
    /// The fastest kind for `device` on this machine.
    pub fn best(device: tch::Device, threads: usize) -> Self {
        if device == tch::Device::Cpu && Isa::best() != Isa::Plain {
            Self::Tuned { threads }
        } else {
            Self::Portable(device)
        }
    }
}

/// The most that one step may hold.
#[derive(Clone, Copy, Debug)]
pub struct StepLimits {
    pub tokens: usize,
    /// Tokens that want logits.
    pub logit_rows: usize,
}

/// What a back end is built to hold.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// Pages are numbered from 0. On the CPU they become resident as they are used, so reuse low ones first.
    pub pages: usize,
    pub step: StepLimits,
}

/// The memory that a back end needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Footprint {
    pub weight_bytes: usize,
    /// For the largest step. An estimate for the portable back end, whose temporaries are libtorch's.
    pub scratch_bytes: usize,
    /// For each page of [`PAGE_TOKENS`] tokens.
    pub page_bytes: usize,
}

/// A model whose configuration is supported, and whose files have every tensor in the right shape.
pub struct Checkpoint {
    architecture: Architecture,
    layout: WeightLayout,
    source: Box<dyn WeightSource>,
}

impl Checkpoint {
    /// The part of [`Checkpoint::open`] that needs only `config.json`.
    pub fn check_config(folder: &Path) -> Result<(), ModelError> {
        families::describe(folder).map(drop)
    }

    pub fn open(folder: &Path) -> Result<Self, ModelError> {
        let (architecture, mut layout) = families::describe(folder)?;
        let source = Box::new(Safetensors::open(folder)?);
        source.untie_stored_head(&mut layout)?;
        layout.tensors().try_for_each(|tensor| source.type_of(tensor).map(drop))?;
        Ok(Self { architecture, layout, source })
    }

    /// The header is returned for the tokenizer that it holds.
    pub fn open_gguf(path: &Path) -> Result<(Self, Header), ModelError> {
        let ((architecture, layout), source, header) = gguf::open(path)?;
        Ok((Self { architecture, layout, source: Box::new(source) }, header))
    }

    /// Has the weights that are stored as floats quantised as they are read.
    pub fn quantize(&mut self, quantization: Quantization) {
        self.layout.quantize(quantization);
    }

    /// The longest sequence that the model can take.
    pub fn context_tokens(&self) -> usize {
        self.architecture.context_tokens
    }

    /// Of its weights, once they have been loaded.
    pub fn fingerprint(&self) -> String {
        match self.layout.layers[0].qkv.quantization {
            Some(quantization) => [self.source.fingerprint(), quantization.weight_type().to_string()]
                .iter()
                .collect::<Fingerprint>()
                .finish(),
            None => self.source.fingerprint(),
        }
    }

    pub fn vocab_size(&self) -> usize {
        self.architecture.vocab_size
    }

    pub fn footprint(&self, kind: BackendKind, step: StepLimits) -> Result<Footprint, ModelError> {
        match kind {
            BackendKind::Tuned { threads } => tuned::footprint(self, threads, step),
            BackendKind::Portable(device) => portable::footprint(self, device, step),
        }
    }

    /// Reads the weights. The back end keeps no hold on `self` or its files.
    pub fn load(&self, kind: BackendKind, capacity: Capacity) -> Result<Box<dyn Backend>, ModelError> {
        Ok(match kind {
            BackendKind::Tuned { threads } => Box::new(tuned::Tuned::load(self, threads, capacity)?),
            BackendKind::Portable(device) => Box::new(portable::Portable::load(self, device, capacity)?),
        })
    }
}
