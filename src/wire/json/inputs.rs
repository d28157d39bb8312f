//! Inputs that are written as bare values, and take their types from the model.

use std::collections::{BTreeMap, HashSet};

use serde_json::value::RawValue;

use super::fields::{Fields, expected};
use super::values;
use crate::api::{DType, Error, Result, Tensor, TensorInfo, invalid, quoted, unknown_name};
use crate::wire::proto::inference::ModelMetadataResponse;

/// The inputs that a client may send to a step model, with those that it must send first.
pub fn listed(metadata: &ModelMetadataResponse) -> Vec<TensorInfo> {
    let inputs = metadata.inputs.iter().chain(&metadata.optional_inputs).filter_map(|input| {
        let dims = input.shape.get(1..).unwrap_or_default().to_vec();
        Some(TensorInfo { dtype: DType::from_wire_name(&input.datatype)?, name: input.name.clone(), dims })
    });
    inputs.collect()
}

/// Each label of an object, with its value. A null stays, since it stands for NaN.
pub fn members(json: &str) -> Result<Vec<(String, &str)>> {
    let mut labels = HashSet::new();
    if let Some((label, _)) = Fields::parse(json)?.0.iter().find(|(label, _)| !labels.insert(label.clone())) {
        return Err(invalid!("{} is given twice; keep one", quoted(label)));
    }
    let members: BTreeMap<String, &RawValue> =
        serde_json::from_str(json).map_err(|_| expected("an object", json))?;
    Ok(members.into_iter().map(|(label, value)| (label, value.get())).collect())
}

/// What a label and the model say of one input.
pub struct LabelledInput<'a> {
    pub name: &'a str,
    /// Of one row, if the model lists the input.
    pub dims: Option<&'a [i64]>,
    /// An error only for a value that has no type of its own.
    pub dtype: Result<DType>,
}

impl<'a> LabelledInput<'a> {
    /// `label` is `NAME` or `NAME:DTYPE`.
    pub fn find(label: &'a str, listed: &'a [TensorInfo]) -> Self {
        let typed = label
            .rsplit_once(':')
            .and_then(|(name, dtype)| Some((name, DType::all().find(|known| known.torch_name() == dtype)?)));
        let name = typed.map_or(label, |(name, _)| name);
        let info = listed.iter().find(|input| input.name == name);
        let dtype = typed.map(|(_, dtype)| dtype).or(info.map(|input| input.dtype)).ok_or_else(|| {
            Error::Invalid(unknown_name("input", name, listed.iter().map(|input| input.name.as_str())))
        });
        Self { name, dims: info.map(|input| &input.dims[..]), dtype }
    }

    pub fn read(&self, json: &str) -> Result<Tensor> {
        values::nested(json, self.dtype.clone()?).map_err(|error| error.about(quoted(self.name)))
    }

    /// A value without the row axis is one row.
    pub fn with_row_axis(&self, tensor: Tensor) -> Result<(String, Tensor)> {
        let shape = match (tensor.shape(), self.dims) {
            ([], Some([1])) => [1, 1][..].into(),
            (shape, Some(dims)) if shape.len() == dims.len() => [&[1], shape].concat().into(),
            (shape, _) => shape.into(),
        };
        Ok((self.name.to_owned(), tensor.reshaped(shape)?))
    }
}
