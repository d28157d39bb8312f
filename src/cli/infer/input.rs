//! Turns `--input` arguments into the tensors that a model expects.

use std::fs;
use std::io::{Cursor, Read};
use std::path::Path;

use serde::de::IgnoredAny;

use super::table;
pub use super::table::TableFlags;
use crate::api::{Result, Tensor, TensorInfo, encoding, invalid, npy, quoted};
use crate::wire::json::inputs::{self, LabelledInput};

/// A value as it was written, before the model's type and shape are applied.
enum RawInput {
    Array(Tensor),
    Json(String),
    Table(table::Table),
}

/// `required` is the part of `listed` that a client must send.
pub fn read_all(
    arguments: &[String],
    flags: TableFlags,
    required: &[TensorInfo],
    listed: &[TensorInfo],
) -> Result<Vec<(String, Tensor)>> {
    let mut inputs = Vec::new();
    for argument in arguments {
        let (label, source) = match argument.split_once('=') {
            Some((label, source)) if !Path::new(argument).exists() && !argument.starts_with('{') => {
                (Some(label), source)
            }
            _ => (None, argument.as_str()),
        };
        let tensors = read(source, flags).and_then(|values| {
            let convert = |(key, value): (Option<String>, _)| {
                to_tensor(key.as_deref().or(label), value, required, listed)
            };
            values.into_iter().map(convert).collect::<Result<Vec<_>>>()
        });
        inputs.extend(tensors.map_err(|error| error.about(format_args!("--input {}", quoted(argument))))?);
    }
    Ok(inputs)
}

/// A JSON object gives a value for each key. Anything else gives one value, without a key.
fn read(source: &str, flags: TableFlags) -> Result<Vec<(Option<String>, RawInput)>> {
    let (path, column) =
        match source.match_indices(':').map(|(at, _)| at).find(|&at| Path::new(&source[..at]).is_file()) {
            Some(at) if !Path::new(source).exists() => (&source[..at], Some(&source[at + 1..])),
            _ => (source, None),
        };
    let bytes = match fs::read(path) {
        Ok(bytes) => bytes,
        Err(_) if source.starts_with(['[', '{']) || serde_json::from_str::<IgnoredAny>(source).is_ok() => {
            return read_json(source);
        }
        Err(error) => return Err(invalid!("cannot read the file: {error}")),
    };
    let whole = || match column {
        Some(column) => Err(invalid!("only a CSV file has columns to choose from; remove `:{column}`")),
        None => Ok(()),
    };
    if bytes.starts_with(b"\x93NUMPY") || path.ends_with(".npy") {
        whole()?;
        return Ok(vec![(None, RawInput::Array(npy::read(&bytes)?))]);
    }
    let text = decode(bytes)?;
    let has_extension = |extension: &str| path.to_lowercase().ends_with(extension);
    let is_table = has_extension(".csv") || has_extension(".tsv");
    if has_extension(".json") || !is_table && text.trim_start().starts_with(['[', '{']) {
        whole()?;
        return read_json(&text);
    }
    Ok(vec![(None, RawInput::Table(table::read(&text, column, flags)?))])
}

/// Only numbers matter, so a header in another encoding does no harm.
fn decode(bytes: Vec<u8>) -> Result<String> {
    let mut text = Vec::new();
    let read = encoding::decoded(Cursor::new(bytes)).and_then(|mut stream| stream.read_to_end(&mut text));
    if read.is_err() || text.contains(&0) {
        return Err(invalid!("it is neither .npy nor text; unpack it, or save it as CSV"));
    }
    Ok(String::from_utf8_lossy(&text).into_owned())
}

fn read_json(text: &str) -> Result<Vec<(Option<String>, RawInput)>> {
    let json = encoding::without_python_numbers(text.trim(), "null");
    serde_json::from_str::<IgnoredAny>(&json).map_err(|error| invalid!("it is not JSON: {error}"))?;
    if !json.starts_with('{') {
        return Ok(vec![(None, RawInput::Json(json))]);
    }
    let members = inputs::members(&json)?.into_iter();
    Ok(members.map(|(label, value)| (Some(label), RawInput::Json(value.into()))).collect())
}

fn to_tensor(
    label: Option<&str>,
    value: RawInput,
    required: &[TensorInfo],
    listed: &[TensorInfo],
) -> Result<(String, Tensor)> {
    let label = match (label, required) {
        (Some(label), _) => label,
        (None, [only]) => &only.name,
        (None, _) => {
            return Err(invalid!(
                "say which input it is, as NAME=VALUE; the model needs {:?}",
                required.iter().map(|input| &input.name).collect::<Vec<_>>()
            ));
        }
    };
    let input = LabelledInput::find(label, listed);
    let tensor = match value {
        RawInput::Array(array) => match input.dtype {
            Ok(dtype) => array.converted(dtype)?,
            Err(_) => array,
        },
        RawInput::Json(json) => input.read(&json)?,
        RawInput::Table(mut table) => {
            table.check_order(input.dims)?;
            for warning in &table.warnings {
                eprintln!("warning: input {}: {warning}", quoted(input.name));
            }
            Tensor::from_numbers(input.dtype.clone()?, table.shape_for(input.dims), table.numbers)?
        }
    };
    input.with_row_axis(tensor)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_may_hold_nan_and_infinity_as_python_writes_them() {
        let inputs =
            read_all(&["x:float32=[1.5, NaN, -Infinity]".into()], TableFlags::default(), &[], &[]).unwrap();
        assert_eq!(
            inputs[0].1.numbers().map(|number| number.to_string()).collect::<Vec<_>>(),
            ["1.5", "NaN", "-inf"]
        );
    }
}
