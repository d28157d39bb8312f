//! Linear layers and norms as tensors on a device.

use tch::{Device, Kind, TchError, Tensor};

use crate::kernels::{Norm, WeightType};
use crate::llm::model::ModelError;
use crate::llm::model::source::StoredLinear;

/// Weights go to the device in pieces of about this size, so that the host never holds a whole matrix.
const UPLOAD_BYTES: usize = 1 << 20;

/// Quantised weights are widened, to a type that no model's activations overflow.
pub fn kind_of(weight_type: WeightType) -> Kind {
    match weight_type {
        WeightType::F32 => Kind::Float,
        WeightType::F16 => Kind::Half,
        _ => Kind::BFloat16,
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
        let [outputs, inputs] = [stored.spec.outputs, stored.spec.inputs].map(|size| size as i64);
        let weight = Tensor::f_empty([outputs, inputs], (kind, device))?;
        let mut uploaded = 0;
        let mut upload = |weight_type: WeightType, bytes: &[u8]| {
            let rows = (bytes.len() / weight_type.bytes(stored.spec.inputs)) as i64;
            let on_host = match weight_type.is_quantized() {
                true => Tensor::f_from_slice(&weight_type.decode(bytes))?.f_view([rows, inputs])?,
                // tch trusts the length of these bytes, from which the shape was worked out.
                false => Tensor::f_from_data_size(bytes, &[rows, inputs], kind_of(weight_type))?,
            };
            uploaded += rows;
            weight.f_narrow(0, uploaded - rows, rows)?.f_copy_(&on_host.f_to_device(device)?)
        };
        let (mut pending, mut outcome) = (Vec::new(), Ok(()));
        stored.for_each_output(|run, output, weights| {
            pending.extend_from_slice(weights);
            if pending.len() >= UPLOAD_BYTES || output + 1 == stored.runs[run].outputs {
                if outcome.is_ok() {
                    outcome = upload(stored.runs[run].weight_type, &pending);
                }
                pending.clear();
            }
        })?;
        outcome?;
        Ok(Self { weight, bias: stored.bias.map(|bias| upload_vector(&bias, (kind, device))).transpose()? })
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
