//! A manifest once it has been checked: what a program takes and returns, and how to serve it.

use std::fmt::Display;
use std::path::PathBuf;
use std::time::Duration;

use crate::api::units::show_size;
use crate::api::{Advertise, DType, Error, Number, Result, Shape, Tensor, TensorInfo, invalid};
use crate::torch::Mode;

/// The output that counts each row's steps.
pub const STEPS_RUN: &str = "steps_run";
/// The output that gives an ensemble's seeds, unless the model has a tensor of this name.
pub const MEMBER_SEEDS: &str = "member_seeds";

pub struct Manifest {
    pub path: PathBuf,
    pub step: Function,
    pub start: Option<Function>,
    /// The index of the output that ends a sequence.
    pub done: Option<usize>,
    /// The indexes of the outputs in which a step may not make NaN or infinity.
    pub finite: Vec<usize>,
    /// With its line. `None` is `auto`.
    pub mode: Option<(Mode, usize)>,
    pub advertise: Advertise,
    pub max_batch: usize,
    /// Ascending. Empty when any size will do.
    pub batch_sizes: Vec<usize>,
    pub max_wait: Duration,
    pub idle_timeout: Duration,
    pub stall_timeout: Duration,
    /// The line that makes its sequences durable, if one does.
    pub durable: Option<usize>,
    pub max_sequences: usize,
    pub max_steps: u64,
    pub operators: Vec<FileRef>,
}

impl Manifest {
    /// The start program's, and then the step's.
    pub fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.start.iter().chain([&self.step]).flat_map(|function| &function.inputs)
    }

    pub fn is_fed(&self, input: usize) -> bool {
        self.step.inputs[input].feed.is_some()
    }

    pub fn error_at(&self, line: usize, message: impl Display) -> Error {
        invalid!("{}:{line}: {message}", self.path.display())
    }
}

/// Which of a model's functions a batch runs.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub enum Stage {
    Start,
    Step,
    /// Neither: a request with `steps = 0` only commits its inputs.
    Hold,
}

/// A file that the manifest names, and the line that names it.
pub struct FileRef {
    pub path: PathBuf,
    pub line: usize,
}

pub struct Function {
    pub program: FileRef,
    pub inputs: Vec<Input>,
    pub outputs: Vec<Output>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Dim {
    Fixed(usize),
    /// Inputs whose free dimensions share a name must agree in them.
    Free {
        max: usize,
        name: Option<String>,
    },
}

/// What inputs and outputs have in common.
pub struct Signature {
    pub name: String,
    pub dtype: DType,
    /// Of one row.
    pub dims: Vec<Dim>,
    pub batch_axis: usize,
    pub line: usize,
}

impl Signature {
    pub fn info(&self) -> TensorInfo {
        let dims = self.dims.iter().map(|dim| if let Dim::Fixed(size) = dim { *size as i64 } else { -1 });
        TensorInfo { name: self.name.clone(), dtype: self.dtype, dims: dims.collect() }
    }

    pub fn is_fixed(&self) -> bool {
        self.dims.iter().all(|dim| matches!(dim, Dim::Fixed(_)))
    }

    /// The shape with each free dimension as near to `size` as its bound allows.
    pub fn shape_near(&self, size: usize) -> Shape {
        let size_of = |dim: &Dim| match *dim {
            Dim::Fixed(fixed) => fixed,
            Dim::Free { max, .. } => size.min(max),
        };
        self.dims.iter().map(size_of).collect()
    }

    pub fn bytes_of(&self, shape: &[usize]) -> usize {
        shape.iter().fold(self.dtype.size(), |bytes, &size| bytes.saturating_mul(size))
    }

    /// With each free dimension at 1.
    pub fn least_bytes(&self) -> usize {
        self.bytes_of(&self.shape_near(1))
    }

    pub fn accepts(&self, shape: &[usize]) -> bool {
        let fits = |(dim, &size): (&Dim, &usize)| match *dim {
            Dim::Fixed(fixed) => size == fixed,
            Dim::Free { max, .. } => size <= max,
        };
        shape.len() == self.dims.len() && self.dims.iter().zip(shape).all(fits)
    }

    /// The shape for a message, after the axes named in `leading`: `[rows, 3, up to 512]`.
    pub fn describe(&self, leading: &[&str]) -> String {
        let dims = self.dims.iter().map(|dim| match dim {
            Dim::Fixed(size) => size.to_string(),
            Dim::Free { max: usize::MAX, .. } => "any".to_owned(),
            Dim::Free { max, .. } => format!("up to {max}"),
        });
        format!(
            "[{}]",
            leading.iter().map(|&axis| axis.to_owned()).chain(dims).collect::<Vec<_>>().join(", ")
        )
    }
}

pub struct Input {
    pub signature: Signature,
    pub range: Option<(Number, Number)>,
    pub padding: Option<Padding>,
    pub per_step: bool,
    /// Every request that steps must send it, so it is no part of a sequence's state.
    pub required: bool,
    /// The program never writes into it, so it may be given committed state uncopied.
    pub read_only: bool,
    pub fill: Option<Fill>,
    pub init: Option<Init>,
    pub feed: Option<Feed>,
    /// One row to warm up with.
    pub example: Option<Tensor>,
}

impl Input {
    /// Whether a sequence keeps its value between requests.
    pub fn is_state(&self) -> bool {
        self.fill.is_none() && !self.required
    }

    /// Whether only a client can give it its first value.
    pub fn lacks_default(&self) -> bool {
        self.init.is_none() && self.fill.is_none()
    }

    /// The shape to which padding grows a row of `shape`, where that is a change.
    pub fn padded_shape(&self, shape: &[usize]) -> Option<Shape> {
        let padding = self.padding.as_ref().filter(|_| shape.len() == self.signature.dims.len())?;
        let grown = self.signature.dims.iter().zip(shape).map(|(dim, &size)| match *dim {
            Dim::Fixed(fixed) => fixed.max(size),
            Dim::Free { .. } => padding.sizes.iter().copied().find(|&next| next >= size).unwrap_or(size),
        });
        Some(grown.collect::<Shape>()).filter(|grown| grown[..] != *shape)
    }

    /// Whether `pad_to` can hide its length along a dimension that has a name.
    pub fn pads_named_dim(&self) -> bool {
        self.padding.as_ref().is_some_and(|padding| !padding.sizes.is_empty())
            && self.signature.dims.iter().any(|dim| matches!(dim, Dim::Free { name: Some(_), .. }))
    }

    /// The size of the copy that [`Self::accept`] makes of a value, if it pads it.
    pub fn padded_bytes(&self, value: &Tensor) -> Option<usize> {
        let (outer, row) =
            value.shape().split_at(value.shape().len().checked_sub(self.signature.dims.len())?);
        let row_bytes = self.signature.bytes_of(&self.padded_shape(row)?);
        Some(outer.iter().fold(row_bytes, |bytes, &size| bytes.saturating_mul(size)))
    }

    /// The first element of `data` that lies outside `range`.
    pub fn first_out_of_range(&self, data: &[u8]) -> Option<Number> {
        let allows_nan = self.padding.as_ref().is_some_and(|padding| padding.is_nan);
        self.signature.dtype.first_outside(data, self.range?, allows_nan)
    }

    pub fn out_of_range(&self, value: Number) -> Error {
        let (low, high) = self.range.expect("only an input with a range has strays");
        invalid!("expected {low} to {high}, got {value}")
    }

    /// Checks a value, and pads it if it is short. Its shape begins with the axes named in `leading`.
    pub fn accept(&self, value: &Tensor, leading: &[&str], limit_bytes: usize) -> Result<Tensor> {
        let signature = &self.signature;
        if value.dtype() != signature.dtype {
            return Err(invalid!("expected {}, got {}", signature.dtype, value.dtype()));
        }
        let wrong_shape =
            || invalid!("expected the shape {}, got {:?}", signature.describe(leading), value.shape());
        let (outer, row) = value.shape().split_at_checked(leading.len()).ok_or_else(wrong_shape)?;
        let padded = self.padded_shape(row);
        let row = padded.as_deref().unwrap_or(row);
        if !signature.accepts(row) {
            return Err(wrong_shape());
        }
        // Only a value that grows by feeding has a reason to begin empty.
        if row.contains(&0) && self.feed.is_none() {
            return Err(invalid!("expected no empty dimension, got the shape {:?}", value.shape()));
        }
        if let Some(stray) = self.first_out_of_range(value.data()) {
            return Err(self.out_of_range(stray));
        }
        let Some(padding) = self.padding.as_ref().filter(|_| padded.is_some()) else {
            return Ok(value.clone());
        };
        let shape: Shape = outer.iter().chain(row).copied().collect();
        if signature.bytes_of(&shape) > limit_bytes {
            let (needed, limit) = (show_size(signature.bytes_of(&shape)), show_size(limit_bytes));
            let (row_bytes, step_bytes) = (signature.bytes_of(&shape[1..]), signature.bytes_of(row));
            let advice = if row_bytes <= limit_bytes {
                format!("send fewer rows, at most {}", limit_bytes / row_bytes)
            } else if step_bytes <= limit_bytes {
                format!("one row needs {}, so send fewer steps", show_size(row_bytes))
            } else {
                format!("one row needs {}, so raise --max-message or change `pad_to`", show_size(step_bytes))
            };
            return Err(Error::TooLarge(format!(
                "padded to {shape:?} it needs {needed}, and --max-message gives {limit}; {advice}"
            )));
        }
        Ok(value.padded(shape, &padding.element, padding.at_start))
    }
}

pub struct Padding {
    pub element: Vec<u8>,
    pub is_nan: bool,
    pub at_start: bool,
    /// What a free dimension is padded to, ascending.
    pub sizes: Vec<usize>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fill {
    Step,
    Normal,
    Uniform,
}

pub enum Init {
    Value(Tensor),
    /// The index of an output of the start program.
    Start(usize),
}

#[derive(Debug, Clone, Copy)]
pub struct Feed {
    pub output: usize,
    /// The axis of a row along which the output is appended.
    pub window: Option<usize>,
}

pub struct Output {
    pub signature: Signature,
    pub send: bool,
}
