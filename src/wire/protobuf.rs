//! Decodes a request's bytes, with a bound on how many things a message may hold.
//!
//! An empty tensor takes two bytes on the wire and hundreds once decoded, so `--max-message` alone would let
//! one request ask for tens of gigabytes.

use bytes::Bytes;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};

use super::AnyRequest;
use super::proto::inference::ModelInferRequest;
use crate::api::{Error, Result};

/// Strings, tensors, parameters and other messages, at any depth. Numbers do not count.
pub(super) const MAX_PARTS: usize = 65_536;
/// In typed contents, shapes and lists of tokens. One may take a byte on the wire, and eight once decoded.
const MAX_INTEGERS: usize = 1 << 24;
/// What a request may hold beside its raw tensors, and an eighth of their size, before they are copied out.
const SLACK_BYTES: usize = 2048;
/// The most that a part takes once decoded: a tensor with a map of parameters, shared among its parts.
const DECODED_PART_BYTES: usize = 512;
/// Eight bytes in a vector that has doubled to its size, and eight in the tensor that is made of it.
const DECODED_INTEGER_BYTES: usize = 24;
/// The same for text and floats, by their bytes.
const OTHER_COPIES: usize = 3;
/// The number of the field `raw_input_contents`.
const RAW_INPUTS: u32 = 7;

/// What the wire does not tell of a message's fields, by their numbers.
struct Layout {
    /// Those that are messages with repeated fields of their own.
    nested: &'static [(u32, Layout)],
    /// Those that are lists of integers.
    packed: &'static [u32],
}

const FLAT: Layout = Layout { nested: &[], packed: &[] };
const CONTENTS: Layout = Layout { nested: &[], packed: &[2, 3, 4, 5] };
/// `contents` and `shape`.
const INPUT: Layout = Layout { nested: &[(5, CONTENTS)], packed: &[3] };
/// `inputs` and `outputs`.
const INFER: Layout = Layout { nested: &[(5, INPUT), (6, FLAT)], packed: &[] };
const TOKEN_IDS: Layout = Layout { nested: &[], packed: &[1] };
/// `stop_token_ids`.
const SAMPLING: Layout = Layout { nested: &[], packed: &[12] };
/// `token_ids`, `chat` and `sampling`.
const GENERATE: Layout = Layout { nested: &[(4, TOKEN_IDS), (5, FLAT), (6, SAMPLING)], packed: &[] };

/// Which message a call's bytes hold.
#[derive(Clone, Copy, PartialEq)]
pub enum RequestType {
    Infer,
    Generate,
}

/// The most memory that a message takes, beside its own bytes, on its way to becoming a request.
/// It refuses one that holds too many things. `None` stands for any message without nested lists.
pub fn decoding_bytes(request_type: Option<RequestType>, bytes: &[u8]) -> Result<usize> {
    let mut counts = Counts::default();
    let raw_bytes = match request_type {
        Some(RequestType::Infer) => counts.add(bytes, &INFER)?,
        Some(RequestType::Generate) => counts.add(bytes, &GENERATE).map(|_| 0)?,
        None => counts.add(bytes, &FLAT).map(|_| 0)?,
    };
    let copied_bytes = if are_worth_copying(raw_bytes, bytes.len()) { raw_bytes } else { 0 };
    Ok(counts.parts * DECODED_PART_BYTES
        + counts.integers * DECODED_INTEGER_BYTES
        + (bytes.len() - raw_bytes) * OTHER_COPIES
        + copied_bytes)
}

/// A large message must have passed [`decoding_bytes`].
pub fn decode(request_type: RequestType, bytes: Bytes) -> Result<AnyRequest> {
    let (size, malformed) = (bytes.len(), |error: prost::DecodeError| Error::Internal(error.to_string()));
    if request_type == RequestType::Generate {
        return Message::decode(bytes).map(AnyRequest::Generate).map_err(malformed);
    }
    let mut request = ModelInferRequest::decode(bytes).map_err(malformed)?;
    let raw_bytes = request.raw_input_contents.iter().map(Bytes::len).sum();
    copy_small_share(&mut request.raw_input_contents, raw_bytes, size);
    Ok(AnyRequest::Infer(request))
}

/// Gives tensors buffers of their own, if the `view_bytes` that they take of their message are too little of it.
pub(super) fn copy_small_share(tensors: &mut [Bytes], view_bytes: usize, message_bytes: usize) {
    if are_worth_copying(view_bytes, message_bytes) {
        tensors.iter_mut().for_each(|data| *data = Bytes::copy_from_slice(data));
    }
}

/// Raw tensors are views that keep their whole message alive, but only they count against `--max-queue`.
fn are_worth_copying(tensor_bytes: usize, message_bytes: usize) -> bool {
    message_bytes > tensor_bytes + tensor_bytes / 8 + SLACK_BYTES
}

#[derive(Default)]
struct Counts {
    parts: usize,
    integers: usize,
}

impl Counts {
    /// Stops at a malformed field, which prost then reports. Returns the bytes in fields numbered `RAW_INPUTS`.
    fn add(&mut self, mut bytes: &[u8], layout: &Layout) -> Result<usize> {
        let mut raw_bytes = 0;
        while let Ok((number, wire_type)) = decode_key(&mut bytes) {
            let mut value = bytes;
            if skip_field(wire_type, number, &mut bytes, DecodeContext::default()).is_err() {
                break;
            }
            self.integers += usize::from(wire_type == WireType::Varint);
            if wire_type == WireType::LengthDelimited
                && let Ok(length) = decode_varint(&mut value)
            {
                let value = &value[..length as usize];
                self.parts += 1;
                raw_bytes += if number == RAW_INPUTS { value.len() } else { 0 };
                if let Some((_, inner)) = layout.nested.iter().find(|(nested, _)| *nested == number) {
                    self.add(value, inner)?;
                } else if layout.packed.contains(&number) {
                    // An integer's last byte is the one without its top bit.
                    self.integers += value.iter().filter(|&&byte| byte < 0x80).count();
                }
            }
            if self.parts > MAX_PARTS {
                return Err(too_many(MAX_PARTS, "tensors, parameters and strings"));
            }
            if self.integers > MAX_INTEGERS {
                return Err(too_many(MAX_INTEGERS, "integers outside `raw_input_contents`"));
            }
        }
        Ok(raw_bytes)
    }
}

pub(super) fn too_many(most: usize, things: &str) -> Error {
    Error::TooLarge(format!("the message has more than {most} {things}"))
}
