//! Linear layers and norms as tensors on a device.

use tch::{Device, Kind, TchError, Tensor};

use crate::kernels::{Norm, WeightType};
use crate::llm::model::ModelError;
use crate::llm::model::source::StoredLinear;

pub fn kind_of(weight_type: WeightType) -> Kind {
    match weight_type {
        WeightType::F32 => Kind::Float,
        WeightType::F16 => Kind::Half,
        WeightType::Bf16 => Kind::BFloat16,
    }
}

pub fn upload_vector(values: &[f32], (kind, device): (Kind, Device)) -> Result<Tensor, TchError> {
    Tensor::f_from_slice(values)?.f_to_device(device)?.f_to_kind(kind)
}

pub struct TorchLinear {
    /// `[outputs, inputs]`
    weight: Tensor,
    bias: Option<Tensor>,
}

impl TorchLinear {
    pub fn load(stored: StoredLinear, (kind, device): (Kind, Device)) -> Result<Self, ModelError> {
        let StoredLinear { source, spec, weight_type, bias } = stored;
        let mut parts = Vec::new();
        for part in &spec.parts {
            let shape = [0, 1].map(|axis| part.shape[axis] as i64);
            // tch trusts the length of these bytes, which `read` checks against the shape.
            let on_host = Tensor::f_from_data_size(&source.read(part)?, &shape, kind_of(weight_type))?;
            let matrix = on_host.f_to_device(device)?.f_to_kind(kind)?;
            parts.push(if spec.transposed { matrix.f_transpose(0, 1)? } else { matrix });
        }
        let weight = if let [only] = &parts[..] { only.shallow_clone() } else { Tensor::f_cat(&parts, 0)? };
        Ok(Self { weight, bias: bias.map(|bias| upload_vector(&bias, (kind, device))).transpose()? })
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor, TchError> {
        input.f_linear(&self.weight, self.bias.as_ref())
    }

    pub fn look_up(&self, rows: &Tensor) -> Result<Tensor, TchError> {
        self.weight.f_index_select(0, rows)
    }
}

/// RMSNorm, or LayerNorm when it has a bias.
pub struct TorchNorm {
    weight: Tensor,
    bias: Option<Tensor>,
    width: i64,
    epsilon: f64,
}

impl TorchNorm {
    pub fn load(Norm { weight, bias, epsilon }: Norm, options: (Kind, Device)) -> Result<Self, ModelError> {
        Ok(Self {
            weight: upload_vector(&weight, options)?,
            bias: bias.map(|bias| upload_vector(&bias, options)).transpose()?,
            width: weight.len() as i64,
            epsilon: epsilon.into(),
        })
    }

    pub fn apply(&self, input: &Tensor) -> Result<Tensor, TchError> {
        match &self.bias {
            Some(bias) => {
                input.f_layer_norm([self.width], Some(&self.weight), Some(bias), self.epsilon, false)
            }
            None => input.f_rms_norm([self.width], Some(&self.weight), self.epsilon),
        }
    }
}
