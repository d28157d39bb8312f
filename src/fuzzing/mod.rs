//! What must hold of each of our parsers, whatever the input. The tests here and libFuzzer, in `fuzz/`, run the
//! same checks. A release has none of this.

mod expression;
mod gguf;
mod gguf_model;
mod manifest;
mod npy;
mod openai;
mod replay;
mod request;
mod rest;
mod sampling;
#[cfg(test)]
mod tests;
mod tool_calls;

use fastrand::Rng;

pub use self::expression::EXPRESSION;
pub use self::gguf::GGUF;
pub use self::gguf_model::GGUF_MODEL;
pub use self::manifest::MANIFEST;
pub use self::npy::NPY;
pub use self::openai::OPENAI;
pub use self::replay::REPLAY;
pub use self::request::REQUEST;
pub use self::rest::REST;
pub use self::sampling::SAMPLING;
pub use self::tool_calls::TOOL_CALLS;
use crate::api::{DType, Error, Number, Result, Shape, Tensor};
use crate::wire::json::measure::{self, Parsed};

/// Inputs are a few KiB, so this is passed only by trusting a size that one states.
const MAX_HELD_BYTES: u64 = 16 << 20;
/// What parsing any body takes, and is not reserved for.
const SMALL_BODY_BYTES: usize = 4 << 10;

pub struct Target {
    /// Panics where a property fails, and passes on the parser's refusal.
    check: fn(&[u8]) -> Result<()>,
    /// Makes an input that is valid, or nearly.
    sample: fn(&mut Rng) -> Vec<u8>,
}

impl Target {
    /// Whether the parser took the input.
    pub fn run(&self, input: &[u8]) -> bool {
        let mut outcome = Ok(());
        let held_bytes = allocation_counter::measure(|| outcome = (self.check)(input)).bytes_max;
        assert!(held_bytes <= MAX_HELD_BYTES, "{} bytes of input took {held_bytes}", input.len());
        assert!(
            matches!(
                outcome,
                Ok(()) | Err(Error::Invalid(_) | Error::ContextOverflow(_) | Error::TooLarge(_))
            ),
            "{outcome:?}"
        );
        outcome.is_ok()
    }

    pub fn sample(&self, seed: u64) -> Vec<u8> {
        (self.sample)(&mut Rng::with_seed(seed))
    }
}

/// Parses a body as its route does, and within the memory that its route reserves.
fn parse_json<T>(json: &[u8], parsed: Parsed, parse: impl FnOnce() -> Result<T>) -> Result<T> {
    let (reserved_bytes, mut outcome) = (measure::parsing_bytes(json, parsed)?, None);
    let held_bytes = allocation_counter::measure(|| outcome = Some(parse())).bytes_max as usize;
    assert!(
        held_bytes <= reserved_bytes + SMALL_BODY_BYTES,
        "{reserved_bytes} were reserved for {held_bytes}"
    );
    outcome.expect("it has been parsed")
}

/// A refusal must fit a log line and a gRPC header, whatever it quotes.
fn assert_one_line(error: &Error) {
    let message = error.to_string();
    assert!((1..2048).contains(&message.len()) && !message.contains(char::is_control), "{message:?}");
}

fn assert_whole(tensor: &Tensor) {
    let count = tensor.shape().iter().product::<usize>();
    match tensor.dtype() {
        DType::Bytes => assert_eq!(tensor.strings().count(), count),
        dtype => assert_eq!(tensor.data().len(), count * dtype.size()),
    }
    // Code that works a row at a time multiplies the other sizes, even where there are no rows.
    let mut sizes = tensor.shape().iter().map(|&size| i64::try_from(size.max(1)).ok());
    assert!(sizes.try_fold(1i64, |product, size| product.checked_mul(size?)).is_some(), "{tensor:?}");
}

fn pick<T: Clone>(rng: &mut Rng, choices: &[T]) -> T {
    choices[rng.usize(..choices.len())].clone()
}

/// A small number, or now and then one beside a power of two.
fn edgy(rng: &mut Rng) -> u64 {
    if rng.u8(..8) > 0 {
        return rng.u64(..5);
    }
    let power = 1u64.unbounded_shl(pick(rng, &[8, 16, 24, 31, 32, 62, 63, 64]));
    power.wrapping_sub(rng.u64(..2))
}

fn zeros_and_ones(rng: &mut Rng, dtype: DType, shape: &[usize]) -> Tensor {
    let numbers = (0..shape.iter().product()).map(|_: usize| Number::Int(rng.i128(0..2)));
    Tensor::from_numbers(dtype, Shape::from(shape), numbers).expect("every numeric type holds 0 and 1")
}
