//! What a step computes on the device, captured or not: indices in, logits and tokens out.

use tch::{Kind, Tensor};

use super::sampler::{self, DRAW_WIDTH, Method};
use crate::api::DType;
use crate::llm::model::portable::Portable;
use crate::llm::model::portable::plan::StepShape;
use crate::torch::{Fault, Rows, scalar};

/// Kernels that add with atomics differ from run to run, by up to this share of the logits' norm.
const F32_TOLERANCE: f64 = 1e-4;
const HALF_TOLERANCE: f64 = 0.03;

/// With the model, it decides every operation of a step, and so which graph can replay it.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Work {
    pub shape: StepShape,
    pub method: Method,
}

pub struct Outputs {
    pub logits: Rows,
    pub tokens: Rows,
}

impl Outputs {
    pub fn share(&self) -> Self {
        Self { logits: self.logits.share(), tokens: self.tokens.share() }
    }

    pub fn copy_from(&mut self, other: &Self) -> Result<(), Fault> {
        self.logits.copy_from(&other.logits)?;
        self.tokens.copy_from(&other.tokens)
    }
}

impl Work {
    /// `inputs` are a plan's indices, and then an encoded draw for each row of logits.
    pub fn run(&self, model: &Portable, inputs: &Rows) -> Result<Outputs, Fault> {
        let logits = model.compute(&self.shape, inputs.tensor())?;
        let tokens = inputs.derived(self.sample(&logits, inputs)?, DType::I64)?;
        Ok(Outputs { logits: inputs.derived(logits, DType::F32)?, tokens })
    }

    fn sample(&self, logits: &Tensor, inputs: &Rows) -> Result<Tensor, Fault> {
        let (rows, width) = (self.shape.logit_rows as i64, DRAW_WIDTH as i64);
        let draws = inputs.tensor().f_narrow(0, inputs.count() as i64 - rows * width, rows * width)?;
        if rows == 0 {
            return Ok(draws);
        }
        Ok(sampler::sample(logits, &draws.f_view([rows, width])?, self.method)?)
    }

    /// Whether a replay's outputs are those of an uncaptured step, which gave the `expected` logits. It waits for both.
    pub fn agrees(
        &self,
        model: &Portable,
        inputs: &Rows,
        got: &Outputs,
        expected: &Rows,
    ) -> Result<bool, Fault> {
        let finite = |logits: &Rows| logits.tensor().f_nan_to_num(0.0, 0.0, 0.0);
        let tolerance = if model.kind == Kind::Float { F32_TOLERANCE } else { HALF_TOLERANCE };
        let (mut logits, expected) = (finite(&got.logits)?, finite(expected)?);
        let error = logits.f_sub_(&expected)?.f_norm()?;
        let logits_differ = error.f_gt_tensor(&expected.f_norm()?.f_mul(&scalar(tolerance)?)?)?;
        // From the replay's own logits, since rounding may settle a near tie either way.
        let tokens_differ =
            self.sample(got.logits.tensor(), inputs)?.f_ne_tensor(got.tokens.tensor())?.f_any()?;
        Ok(logits_differ.f_logical_or(&tokens_differ)?.f_int64_value(&[])? == 0)
    }
}
