//! What a client asks of a model, and what comes back.

use std::fmt;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use super::{Tensor, quoted};

/// A client's name for a sequence. The number 7 and the text "7" are different names.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(i128),
    /// Shared, since a live sequence is looked up by its id in several places.
    Text(Arc<str>),
}

impl SequenceId {
    /// The id alone, for a field of the log.
    pub fn text(&self) -> String {
        match self {
            Self::Number(number) => number.to_string(),
            Self::Text(text) => text.to_string(),
        }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => write!(f, "sequence {number}"),
            Self::Text(text) => write!(f, "sequence {}", quoted(text)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Delivery {
    /// The whole answer in one message.
    Unary,
    Stream,
}

/// The request parameters that steer a step program. docs/requests.md says what each means.
#[derive(Debug, Clone, Default)]
pub struct StepOptions {
    pub steps: Option<u64>,
    pub chunk: Option<NonZeroU64>,
    pub every: Option<NonZeroU64>,
    pub sequence_start: bool,
    pub sequence_end: bool,
    pub position: Option<u64>,
    pub expect_position: Option<u64>,
    pub seed: Option<u64>,
    pub members: Option<usize>,
    pub from_sequence: Option<SequenceId>,
    pub durable: Option<bool>,
    pub checkpoint: bool,
    pub return_state: bool,
    /// Outputs to turn into each row's top K classes.
    pub classes: Vec<(String, usize)>,
    /// Outputs that may take only so many bytes, over all of the request's responses.
    pub output_limits: Vec<(String, u64)>,
}

/// A seed for a request that gave none. It is below 2^53, so that JavaScript clients hold it exactly.
pub fn draw_seed() -> u64 {
    fastrand::u64(..1 << 53)
}

/// A request that is well formed, but not yet checked against a model.
#[derive(Debug, Clone)]
pub struct Request {
    pub delivery: Delivery,
    pub inputs: Vec<(String, Tensor)>,
    /// Empty for the model's default outputs.
    pub outputs: Vec<String>,
    /// 1 is the most urgent, and `None` the least.
    pub priority: Option<NonZeroU64>,
    /// How long it may wait for its first step.
    pub timeout: Option<Duration>,
    pub options: StepOptions,
}

/// One response. A request gets any number, and ends exactly once: with a `last` one, or an error.
#[derive(Debug, Clone)]
pub struct Message {
    /// The version of the model that ran.
    pub version: u64,
    pub outputs: Vec<(String, Tensor)>,
    /// The index, within the request, of the first step in this message.
    pub step: u64,
    /// Where a client-driven sequence or a branch stands after the steps in this message.
    pub position: Option<u64>,
    pub seed: u64,
    pub members: Option<u64>,
    pub last: bool,
    /// In the last message of a client-driven sequence's request.
    pub sequence_status: Option<SequenceStatus>,
}

/// How a request has left its sequence, mostly for a recording.
#[derive(Debug, Clone, Copy)]
pub struct SequenceStatus {
    /// Its position before the request.
    pub origin: u64,
    /// How long it now stays in memory without another request. Zero if it has ended.
    pub lifetime: Duration,
    /// It lives on in a store after that.
    pub is_durable: bool,
}
