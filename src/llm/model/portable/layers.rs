//! The decoder's parts as tensors on a device.

use tch::{Device, Kind, TchError, Tensor};

use crate::kernels::Dtype;
use crate::llm::model::ModelError;
use crate::llm::model::checkpoint::{Checkpoint, TensorSpec};
use crate::llm::model::rope::Rope;
use crate::llm::model::weights::{LinearSpec, NormSpec};
use crate::torch::scalar;

pub fn kind_of(dtype: Dtype) -> Kind {
    match dtype {
        Dtype::F32 => Kind::Float,
        Dtype::F16 => Kind::Half,
        Dtype::Bf16 => Kind::BFloat16,
    }
}

pub struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub device: Device,
    pub kind: Kind,
}

impl Loader<'_> {
    pub fn linear(&self, spec: &LinearSpec) -> Result<Linear, ModelError> {
        let weight = if spec.transposed {
            self.joined(&spec.parts, 1)?.f_transpose(0, 1)?
        } else {
            self.joined(&spec.parts, 0)?
        };
        let bias = (!spec.biases.is_empty()).then(|| self.joined(&spec.biases, 0)).transpose()?;
        Ok(Linear { weight, bias })
    }

    pub fn norm(&self, spec: &NormSpec, epsilon: f32) -> Result<Norm, ModelError> {
        Ok(Norm {
            weight: self.tensor(&spec.weight)?,
            bias: spec.bias.as_ref().map(|bias| self.tensor(bias)).transpose()?,
            width: spec.weight.elements() as i64,
            epsilon: epsilon.into(),
        })
    }

    pub fn rotary(&self, rope: &Rope) -> Result<Rotary, TchError> {
        let frequencies = Tensor::f_from_slice(&rope.frequencies)?.f_to_device(self.device)?;
        Ok(Rotary { frequencies, magnitude: rope.magnitude.into() })
    }

    fn joined(&self, specs: &[TensorSpec], axis: i64) -> Result<Tensor, ModelError> {
        if let [only] = specs {
            return self.tensor(only);
        }
        let parts = specs.iter().map(|spec| self.tensor(spec)).collect::<Result<Vec<_>, _>>()?;
        Ok(Tensor::f_cat(&parts, axis)?)
    }

    fn tensor(&self, spec: &TensorSpec) -> Result<Tensor, ModelError> {
        let stored = self.checkpoint.tensor(spec)?;
        let shape: Vec<_> = stored.shape.iter().map(|&size| size as i64).collect();
        // tch trusts the length of these bytes, which the checkpoint has checked against the shape.
        let on_host = Tensor::f_from_data_size(&stored.read()?, &shape, kind_of(stored.dtype))?;
        Ok(on_host.f_to_device(self.device)?.f_to_kind(self.kind)?)
    }
}

pub struct Linear {
    /// `[outputs, inputs]`
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear {
    pub fn apply(&self, input: &Tensor) -> Result<Tensor, TchError> {
        input.f_linear(&self.weight, self.bias.as_ref())
    }

    pub fn look_up(&self, rows: &Tensor) -> Result<Tensor, TchError> {
        self.weight.f_index_select(0, rows)
    }
}

/// RMSNorm, or LayerNorm when it has a bias.
pub struct Norm {
    weight: Tensor,
    bias: Option<Tensor>,
    width: i64,
    epsilon: f64,
}

impl Norm {
    pub fn apply(&self, input: &Tensor) -> Result<Tensor, TchError> {
        match &self.bias {
            Some(bias) => {
                input.f_layer_norm([self.width], Some(&self.weight), Some(bias), self.epsilon, false)
            }
            None => input.f_rms_norm([self.width], Some(&self.weight), self.epsilon),
        }
    }
}

pub struct Rotary {
    frequencies: Tensor,
    magnitude: f64,
}

impl Rotary {
    pub fn turns(&self, positions: &Tensor, kind: Kind) -> Result<Turns, TchError> {
        let angles = positions.f_to_kind(Kind::Float)?.f_view([-1, 1, 1])?.f_mul(&self.frequencies)?;
        let angles = Tensor::f_cat(&[angles.f_neg()?, angles], 2)?;
        let scaled = |unit: Tensor| unit.f_mul(&scalar(self.magnitude)?)?.f_to_kind(kind);
        let (cosines, sines) = (scaled(angles.f_cos()?)?, scaled(angles.f_sin()?)?);
        Ok(Turns { cosines, sines, half: self.frequencies.size1()? })
    }
}

/// A step's rotary positions, each `[tokens, 1, head_dim]`.
pub struct Turns {
    cosines: Tensor,
    /// Negated in the first half.
    sines: Tensor,
    half: i64,
}

impl Turns {
    pub fn apply(&self, heads: &Tensor) -> Result<Tensor, TchError> {
        heads.f_mul(&self.cosines)?.f_addcmul(&heads.f_roll([self.half], [2])?, &self.sines)
    }
}
