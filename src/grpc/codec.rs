//! prost's codec, with a bound on how many things a message may hold.
//!
//! An empty tensor takes two bytes on the wire and hundreds once decoded, so `--max-message` alone would let
//! one request ask for tens of gigabytes.

use std::any::{Any, TypeId};

use bytes::{Buf, Bytes};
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
/// In typed contents, shapes and lists of tokens. One may take a byte on the wire, and eight once decoded.
const MAX_INTEGERS: usize = 1 << 24;
/// What a request may hold beside its raw tensors, and an eighth of their size, before they are copied out.
const SLACK_BYTES: usize = 2048;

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
        let layout = match TypeId::of::<U>() {
            id if id == TypeId::of::<ModelInferRequest>() => INFER,
            id if id == TypeId::of::<GenerateRequest>() => GENERATE,
            _ => FLAT,
        };
        let size = buffer.remaining();
        if size > MAX_PARTS * SMALLEST_PART_BYTES {
            // tonic holds a whole message in one chunk.
            Tally::default().add(buffer.chunk(), &layout)?;
        }
        let mut message = self.0.decode(buffer)?;
        if let Some(request) = message.as_mut().and_then(|message| (message as &mut dyn Any).downcast_mut()) {
            unpin_tensors(request, size);
        }
        Ok(message)
    }
}

/// Raw tensors are views that keep their whole message alive, but only they count against `--max-queue`.
fn unpin_tensors(request: &mut ModelInferRequest, message_bytes: usize) {
    let tensor_bytes: usize = request.raw_input_contents.iter().map(Bytes::len).sum();
    if message_bytes > tensor_bytes + tensor_bytes / 8 + SLACK_BYTES {
        request.raw_input_contents.iter_mut().for_each(|data| *data = Bytes::copy_from_slice(data));
    }
}

#[derive(Default)]
struct Tally {
    parts: usize,
    integers: usize,
}

impl Tally {
    /// Stops at a malformed field, which prost then reports.
    fn add(&mut self, mut bytes: &[u8], layout: &Layout) -> Result<(), Status> {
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
        Ok(())
    }
}

fn too_many(most: usize, things: &str) -> Status {
    Status::resource_exhausted(format!("the message has more than {most} {things}"))
}
