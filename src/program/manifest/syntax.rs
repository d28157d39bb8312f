//! The keys of `model.toml`, as written. Each value keeps its place in the file for error messages.

use serde::Deserialize;
use toml::{Spanned, Value};

use crate::api::Advertise;
use crate::program::spec::Fill;

pub type Key<T> = Option<Spanned<T>>;

/// Read first and alone, so that a newer manifest is refused for its version and not for a new key.
#[derive(Deserialize)]
pub struct Versioned {
    pub version: Key<u32>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Root {
    #[serde(rename = "version")]
    pub _version: Option<u32>,
    pub program: Spanned<Value>,
    #[serde(default)]
    pub input: Vec<Spanned<InputTable>>,
    #[serde(default)]
    pub output: Vec<Spanned<OutputTable>>,
    pub start: Option<StartTable>,
    pub mode: Key<String>,
    #[serde(default)]
    pub advertise: Advertise,
    pub max_batch: Key<u32>,
    pub batch_sizes: Key<Vec<u32>>,
    pub max_wait: Key<Value>,
    pub idle_timeout: Key<Value>,
    pub stall_timeout: Key<Value>,
    pub durable: Key<bool>,
    pub max_sequences: Key<u32>,
    pub max_steps: Key<u64>,
    #[serde(default)]
    pub ops: Vec<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct StartTable {
    pub program: Spanned<Value>,
    #[serde(default)]
    pub input: Vec<Spanned<InputTable>>,
    #[serde(default)]
    pub output: Vec<Spanned<OutputTable>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct InputTable {
    pub name: Spanned<String>,
    pub dtype: Spanned<String>,
    pub shape: Spanned<Vec<Value>>,
    pub max_shape: Key<Vec<usize>>,
    pub batch_axis: Key<usize>,
    pub range: Key<Vec<Value>>,
    pub pad: Key<Value>,
    pub pad_side: Key<Side>,
    pub pad_to: Key<Vec<u32>>,
    pub per_step: Key<bool>,
    pub required: Key<bool>,
    #[serde(default)]
    pub read_only: bool,
    pub fill: Key<Fill>,
    pub init: Key<String>,
    pub feed: Key<String>,
    pub window: Key<usize>,
    pub example: Key<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct OutputTable {
    pub name: Spanned<String>,
    pub dtype: Spanned<String>,
    pub shape: Spanned<Vec<Value>>,
    pub max_shape: Key<Vec<usize>>,
    pub batch_axis: Key<usize>,
    pub send: Option<bool>,
    pub done: Key<bool>,
    pub finite: Key<bool>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Side {
    Start,
    End,
}

/// The keys that inputs and outputs share.
pub struct SignatureKeys<'a> {
    pub name: &'a Spanned<String>,
    pub dtype: &'a Spanned<String>,
    pub shape: &'a Spanned<Vec<Value>>,
    pub max_shape: &'a Key<Vec<usize>>,
    pub batch_axis: &'a Key<usize>,
}

impl InputTable {
    pub fn signature(&self) -> SignatureKeys<'_> {
        let Self { name, dtype, shape, max_shape, batch_axis, .. } = self;
        SignatureKeys { name, dtype, shape, max_shape, batch_axis }
    }
}

impl OutputTable {
    pub fn signature(&self) -> SignatureKeys<'_> {
        let Self { name, dtype, shape, max_shape, batch_axis, .. } = self;
        SignatureKeys { name, dtype, shape, max_shape, batch_axis }
    }
}
