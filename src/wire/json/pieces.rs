//! A REST response's JSON, written a piece at a time as it is sent. So a large tensor's text, which is several times
//! its size, is never held whole, and no response has to be refused after its step has committed.

use std::collections::VecDeque;
use std::mem;

use bytes::Bytes;
use serde::Serialize;
use serde_json::Value;

use super::body::BinaryOutputs;
use super::response;
use crate::api::{DType, Number, Tensor};
use crate::wire::decode::REGION;
use crate::wire::proto::inference::ModelInferResponse;

/// A piece ends once it has this much, which is enough to count as a large message while it waits to be sent.
const PIECE_BYTES: usize = 80 << 10;
/// Elements are written so many at a time.
const RUN: usize = 256;

#[derive(Clone)]
enum Part {
    Text(Vec<u8>),
    /// What is left of a tensor's raw bytes.
    Elements(DType, Bytes),
}

#[derive(Clone)]
pub struct JsonPieces(VecDeque<Part>);

impl JsonPieces {
    /// Also returns the tensors that follow the JSON. The response must be one of this server's.
    pub fn new(mut response: ModelInferResponse, binary: &BinaryOutputs) -> (Self, Vec<Bytes>) {
        let (mut parts, mut tensors) = (VecDeque::new(), Vec::new());
        let mut raw = mem::take(&mut response.raw_output_contents).into_iter();
        let mut text = Vec::new();
        open_list(&mut text, &response::head(&response), "outputs");
        for (index, output) in response.outputs.iter().enumerate() {
            text.extend((index > 0).then_some(b','));
            let (mut described, data) = (response::output_head(output), raw.next().unwrap_or_default());
            if output.parameters.contains_key(REGION) {
                write(&mut text, &described);
            } else if binary.has(&output.name) {
                described["parameters"]["binary_data_size"] = data.len().into();
                write(&mut text, &described);
                tensors.push(data);
            } else {
                open_list(&mut text, &described, "data");
                let dtype = DType::from_wire_name(&output.datatype).expect("the server wrote it");
                parts
                    .extend([Part::Text(mem::replace(&mut text, b"]}".into())), Part::Elements(dtype, data)]);
            }
        }
        text.extend(b"]}");
        parts.push_back(Part::Text(text));
        (Self(parts), tensors)
    }

    pub fn between(mut self, before: &str, after: &str) -> Self {
        self.0.push_front(Part::Text(before.into()));
        self.0.push_back(Part::Text(after.into()));
        self
    }

    /// The raw size of the tensors that are still to be written as text.
    pub fn tensor_bytes(&self) -> usize {
        self.0.iter().map(|part| if let Part::Elements(_, data) = part { data.len() } else { 0 }).sum()
    }
}

impl Iterator for JsonPieces {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let mut piece = Vec::new();
        while piece.len() < PIECE_BYTES
            && let Some(part) = self.0.pop_front()
        {
            match part {
                Part::Text(text) => piece.extend(text),
                Part::Elements(dtype, mut data) => {
                    write_run(&mut piece, dtype, &mut data);
                    if !data.is_empty() {
                        piece.push(b',');
                        self.0.push_front(Part::Elements(dtype, data));
                    }
                }
            }
        }
        (!piece.is_empty()).then(|| piece.into())
    }
}

/// Moves some elements from the front of `data` to `text`.
fn write_run(text: &mut Vec<u8>, dtype: DType, data: &mut Bytes) {
    if dtype == DType::Bytes {
        let first = Tensor::strings_in(data).next();
        let used = first.inspect(|string| write(text, &response::text(string))).map(<[u8]>::len);
        _ = data.split_to(used.map_or(0, |used| size_of::<u32>() + used));
        return;
    }
    let run = data.split_to(data.len().min(RUN * dtype.size()));
    for (index, number) in dtype.read(&run).enumerate() {
        text.extend((index > 0).then_some(b','));
        match number {
            // The same number as below, several times faster.
            Number::Float(value) if dtype != DType::F64 && value.is_finite() => write(text, &(value as f32)),
            _ => write(text, &response::number(number, dtype)),
        }
    }
}

/// Writes an object that has members, and leaves it open inside a further one, which is a list.
fn open_list(text: &mut Vec<u8>, object: &Value, key: &str) {
    write(text, object);
    text.pop();
    text.extend(format!(",\"{key}\":[").bytes());
}

fn write(text: &mut Vec<u8>, value: &impl Serialize) {
    serde_json::to_writer(text, value).expect("a vector has room");
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::wire::encode;
    use crate::wire::proto::inference::model_infer_response::InferOutputTensor;

    #[test]
    fn the_pieces_are_the_body_that_replay_writes() {
        let mut rng = fastrand::Rng::with_seed(1);
        let mut response = ModelInferResponse { model_name: "a\"".into(), ..Default::default() };
        for (dtype, length) in DType::all().flat_map(|dtype| [0, 1, RUN, 9000].map(|length| (dtype, length)))
        {
            let shape = [length][..].into();
            let most = if dtype == DType::Bool { 1 } else { u8::MAX };
            let tensor = match dtype {
                DType::Bytes => Tensor::from_strings(shape, (0..length).map(|at| vec![rng.u8(..); at % 3])),
                _ => Tensor::new(dtype, shape, (0..length * dtype.size()).map(|_| rng.u8(..=most)).collect()),
            };
            let (datatype, shape) = encode::layout(tensor.as_ref().unwrap());
            response.outputs.push(InferOutputTensor { datatype, shape, ..Default::default() });
            response.raw_output_contents.push(tensor.unwrap().into_data());
        }
        let pieces: Vec<_> = JsonPieces::new(response.clone(), &BinaryOutputs::default()).0.collect();
        assert!(pieces.len() > 5 && pieces.iter().all(|piece| piece.len() < 2 * PIECE_BYTES));
        let written: Value = serde_json::from_slice(&pieces.concat()).unwrap();
        let expected = response::write(&response).unwrap();
        // A number that lies halfway between two shortest spellings may get either.
        let narrow = |value: &Value| value.as_f64().filter(|_| value.is_f64()).map(|value| value as f32);
        let outputs = |body: &Value| body["outputs"].as_array().unwrap().clone();
        assert_eq!(outputs(&written).len(), response.outputs.len());
        for (ours, theirs) in outputs(&written).iter().zip(&outputs(&expected)) {
            let (data, expected) = (ours["data"].as_array().unwrap(), theirs["data"].as_array().unwrap());
            assert_eq!((&ours["shape"], data.len()), (&theirs["shape"], expected.len()));
            for (left, right) in data.iter().zip(expected) {
                assert!(
                    left == right || narrow(left).is_some() && narrow(left) == narrow(right),
                    "{left} {right}"
                );
            }
        }
    }
}
