//! Reads and edits whole messages, for code that passes them on and does not serve them.

use super::proto::inference::infer_parameter::ParameterChoice as Choice;
use super::proto::inference::model_infer_request::InferInputTensor;
use super::proto::inference::{ModelInferRequest, ModelInferResponse};
use super::{AnyRequest, decode, encode};
use crate::api::{Result, SequenceId, Tensor};

impl AnyRequest {
    pub fn model(&self) -> &str {
        match self {
            Self::Infer(request) => &request.model_name,
            Self::Generate(request) => &request.model,
        }
    }

    /// The client's own name for the request, or nothing.
    pub fn version(&self) -> &str {
        match self {
            Self::Infer(request) => &request.model_version,
            Self::Generate(request) => &request.model_version,
        }
    }

    pub fn id(&self) -> &str {
        if let Self::Infer(request) = self { &request.id } else { "" }
    }
}

/// A parameter of the wrong type reads as absent. It is the server's to refuse.
impl ModelInferRequest {
    pub fn count(&self, name: &str) -> Option<u64> {
        decode::count(self.parameters.get(name)?, 0).ok()
    }

    pub fn flag(&self, name: &str) -> bool {
        self.parameters.get(name).is_some_and(|value| decode::flag(value).unwrap_or(false))
    }

    pub fn sequence(&self) -> Option<SequenceId> {
        decode::sequence_id(self.parameters.get("sequence_id")?).ok()?
    }

    /// The sequence that it branches from.
    pub fn source(&self) -> Option<SequenceId> {
        decode::sequence_id(self.parameters.get("from_sequence")?).ok()?
    }

    pub fn set(&mut self, name: &str, choice: Choice) {
        self.parameters.extend([encode::parameter(name, choice)]);
    }

    pub fn has_input(&self, name: &str) -> bool {
        self.inputs.iter().any(|input| input.name == name)
    }

    pub fn tensors(&self) -> Result<Vec<(String, Tensor)>> {
        decode::tensors(self.inputs.clone(), self.raw_input_contents.clone())
    }

    pub fn set_tensors(&mut self, tensors: Vec<(String, Tensor)>) {
        let raw = |(name, tensor): (String, Tensor)| {
            let (datatype, shape) = encode::layout(&tensor);
            (InferInputTensor { name, datatype, shape, ..Default::default() }, tensor.into_data())
        };
        (self.inputs, self.raw_input_contents) = tensors.into_iter().map(raw).unzip();
    }
}

impl ModelInferResponse {
    /// The 64 bits of an integer parameter.
    pub fn integer(&self, name: &str) -> Option<u64> {
        match self.parameters.get(name)?.parameter_choice.as_ref()? {
            Choice::Int64Param(number) => Some(*number as u64),
            Choice::Uint64Param(number) => Some(*number),
            _ => None,
        }
    }

    /// Raw or typed, since another server may answer either way.
    pub fn tensor(&self, name: &str) -> Option<Result<Tensor>> {
        let (index, output) = self.outputs.iter().enumerate().find(|(_, output)| output.name == name)?;
        let raw = self.raw_output_contents.get(index).cloned();
        Some(decode::tensor(&output.datatype, &output.shape, output.contents.as_ref(), raw))
    }

    pub fn remove_output(&mut self, name: &str) {
        if let Some(index) = self.outputs.iter().position(|output| output.name == name) {
            self.outputs.remove(index);
            if index < self.raw_output_contents.len() {
                self.raw_output_contents.remove(index);
            }
        }
    }
}

impl From<SequenceId> for Choice {
    fn from(id: SequenceId) -> Self {
        match id {
            SequenceId::Number(number) => Self::Int64Param(number as i64),
            SequenceId::Text(text) => Self::StringParam(text.to_string()),
        }
    }
}
