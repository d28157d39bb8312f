//! Turns `--input` arguments into the tensors that a model expects.

use std::collections::HashSet;
use std::fs;
use std::io::{Cursor, Read};
use std::path::Path;

use serde_json::Value;

use super::table;
pub use super::table::TableFlags;
use crate::api::{
    DType, Error, Number, Result, Shape, Tensor, TensorInfo, encoding, invalid, npy, quoted, unknown_name,
};
use crate::wire::json::fields::Fields;

/// A value as it was written, before the model's type and shape are applied.
enum RawInput {
    Array(Tensor),
    Json(Shape, Vec<Number>),
    Table(table::Table),
}

/// `required` is what the model's metadata lists.
pub fn read_all(
    arguments: &[String],
    flags: TableFlags,
    required: &[TensorInfo],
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
            let convert =
                |(key, value): (Option<String>, _)| to_tensor(key.as_deref().or(label), value, required);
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
        Err(_) if source.starts_with(['[', '{']) || serde_json::from_str::<Value>(source).is_ok() => {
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
    let value = serde_json::from_str(text).or_else(|error| {
        serde_json::from_str(&encoding::without_python_numbers(text))
            .map_err(|_| invalid!("it is not JSON: {error}"))
    })?;
    let array = |value: &Value| {
        let firsts = std::iter::successors(value.as_array(), |items| items.first()?.as_array());
        let (shape, mut numbers) = (firsts.map(Vec::len).collect::<Shape>(), Vec::new());
        flatten(value, &shape, &mut numbers).map(|()| RawInput::Json(shape, numbers))
    };
    match value {
        Value::Object(members) => {
            // `Value` keeps only the last member of a name.
            let valid = encoding::without_python_numbers(text);
            let mut keys = HashSet::new();
            if let Some((key, _)) = Fields::parse(&valid)?.0.iter().find(|(key, _)| !keys.insert(key.clone()))
            {
                return Err(invalid!("{} is given twice; keep one", quoted(key)));
            }
            let member = |(key, value): (&String, _)| {
                Ok((Some(key.clone()), array(value).map_err(|error| error.about(quoted(key)))?))
            };
            members.iter().map(member).collect()
        }
        value => Ok(vec![(None, array(&value)?)]),
    }
}

fn flatten(value: &Value, shape: &[usize], numbers: &mut Vec<Number>) -> Result<()> {
    let number = match (value, shape) {
        (Value::Array(items), [length, inner @ ..]) if items.len() == *length => {
            return items.iter().try_for_each(|item| flatten(item, inner, numbers));
        }
        (_, [length, ..]) => {
            return Err(invalid!(
                "the lists are ragged: expected {length} items, got {}",
                quoted(&value.to_string())
            ));
        }
        (Value::Number(number), []) => Number::parse(&number.to_string()),
        (Value::String(text), []) => Number::parse(text),
        (Value::Bool(flag), []) => Some(Number::Int((*flag).into())),
        (Value::Null, []) => Some(Number::Float(f64::NAN)),
        _ => None,
    };
    numbers.push(number.ok_or_else(|| invalid!("expected a number, got {}", quoted(&value.to_string())))?);
    Ok(())
}

/// `label` is `NAME` or `NAME:DTYPE`.
fn to_tensor(label: Option<&str>, value: RawInput, required: &[TensorInfo]) -> Result<(String, Tensor)> {
    let names = || required.iter().map(|input| input.name.as_str());
    let label = match (label, required) {
        (Some(label), _) => label,
        (None, [only]) => &only.name,
        (None, _) => {
            return Err(invalid!(
                "say which input it is, as NAME=VALUE; the model needs {:?}",
                names().collect::<Vec<_>>()
            ));
        }
    };
    let typed = label
        .rsplit_once(':')
        .and_then(|(name, dtype)| Some((name, DType::all().find(|known| known.torch_name() == dtype)?)));
    let name = typed.map_or(label, |(name, _)| name);
    let expected = required.iter().find(|input| input.name == name);
    let dims = expected.map(|input| &input.dims[..]);
    let dtype = typed.map(|(_, dtype)| dtype).or(expected.map(|input| input.dtype));
    let unlisted = || {
        Error::Invalid(format!(
            "{}. If it has `init`, give its type too, as in {name}:float32",
            unknown_name("input", name, names())
        ))
    };

    let tensor = match value {
        RawInput::Array(array) => match dtype {
            Some(dtype) => array.converted(dtype)?,
            None => array,
        },
        RawInput::Json(shape, numbers) => Tensor::from_numbers(dtype.ok_or_else(unlisted)?, shape, numbers)?,
        RawInput::Table(mut table) => {
            table.check_order(dims)?;
            for warning in &table.warnings {
                eprintln!("warning: input {}: {warning}", quoted(name));
            }
            Tensor::from_numbers(dtype.ok_or_else(unlisted)?, table.shape_for(dims), table.numbers)?
        }
    };
    let shape = match (tensor.shape(), dims) {
        ([], Some([1])) => [1, 1][..].into(),
        (shape, Some(dims)) if shape.len() == dims.len() => [&[1], shape].concat().into(),
        (shape, _) => shape.into(),
    };
    Ok((name.to_owned(), tensor.reshaped(shape)?))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn json_may_hold_nan_and_infinity_as_python_writes_them() {
        let inputs =
            read_all(&["x:float32=[1.5, NaN, -Infinity]".into()], TableFlags::default(), &[]).unwrap();
        assert_eq!(
            inputs[0].1.numbers().map(|number| number.to_string()).collect::<Vec<_>>(),
            ["1.5", "NaN", "-inf"]
        );
    }
}
