//! prost's codec, with a bound on how many things a message may hold.
//!
//! An empty tensor takes two bytes on the wire and hundreds once decoded, so `--max-message` alone would let
//! one request ask for tens of gigabytes.

use std::any::TypeId;

use bytes::Buf;
use prost::Message;
use prost::encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field};
use tonic::Status;
use tonic::codec::{Codec, DecodeBuf, Decoder};
use tonic_prost::{ProstDecoder, ProstEncoder};

use super::proto::inference::ModelInferRequest;
use super::proto::v1::GenerateRequest;

/// Strings, tensors, parameters and other messages, at any depth. Numbers do not count.
const MAX_PARTS: usize = 65_536;
const SMALLEST_PART_BYTES: usize = 2;

/// The numbers of a message's fields that hold repeated parts of their own. The wire does not tell.
struct Nesting(&'static [(u32, Nesting)]);

const FLAT: Nesting = Nesting(&[]);
/// `inputs` and their `contents`, and `outputs`.
const INFER: Nesting = Nesting(&[(5, Nesting(&[(5, FLAT)])), (6, FLAT)]);
/// `chat` and `sampling`.
const GENERATE: Nesting = Nesting(&[(5, FLAT), (6, FLAT)]);

pub struct Bounded<T, U>(tonic_prost::ProstCodec<T, U>);

impl<T, U> Default for Bounded<T, U> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<T: Message + 'static, U: Message + Default + 'static> Codec for Bounded<T, U> {
    type Encode = T;
    type Decode = U;
    type Encoder = ProstEncoder<T>;
    type Decoder = BoundedDecoder<U>;

    fn encoder(&mut self) -> Self::Encoder {
        self.0.encoder()
    }

    fn decoder(&mut self) -> Self::Decoder {
        BoundedDecoder(self.0.decoder())
    }
}

pub struct BoundedDecoder<U>(ProstDecoder<U>);

impl<U: Message + Default + 'static> Decoder for BoundedDecoder<U> {
    type Item = U;
    type Error = Status;

    fn decode(&mut self, buffer: &mut DecodeBuf<'_>) -> Result<Option<U>, Status> {
        let nesting = match TypeId::of::<U>() {
            id if id == TypeId::of::<ModelInferRequest>() => INFER,
            id if id == TypeId::of::<GenerateRequest>() => GENERATE,
            _ => FLAT,
        };
        // tonic holds a whole message in one chunk.
        let bytes = buffer.chunk();
        if bytes.len() > MAX_PARTS * SMALLEST_PART_BYTES && count_parts(bytes, &nesting) > MAX_PARTS {
            return Err(Status::resource_exhausted(format!(
                "the message has more than {MAX_PARTS} tensors, parameters and strings"
            )));
        }
        self.0.decode(buffer)
    }
}

/// Stops once past the bound, or at a malformed field, which prost then reports.
fn count_parts(mut bytes: &[u8], nesting: &Nesting) -> usize {
    let mut parts = 0;
    while parts <= MAX_PARTS
        && let Ok((number, wire_type)) = decode_key(&mut bytes)
    {
        let mut value = bytes;
        if skip_field(wire_type, number, &mut bytes, DecodeContext::default()).is_err() {
            break;
        }
        if wire_type == WireType::LengthDelimited
            && let Ok(length) = decode_varint(&mut value)
        {
            let inner = nesting.0.iter().find(|(nested, _)| *nested == number);
            parts += 1 + inner.map_or(0, |(_, inner)| count_parts(&value[..length as usize], inner));
        }
    }
    parts
}
