//! The sampling keys that mean the same here as in `sampling_parameters`, and the model's defaults for them.

use serde_json::{Map, Value};

use super::keys::{Keys, flag, wrong};
use super::refusal::Result;
use crate::api::invalid;
use crate::llm::SamplingParams;
use crate::wire::proto::v1::Sampling;
use crate::wire::text::generate;

/// The rest of the engine's keys also decide the answer's form, and are read with that.
pub fn shared_keys() -> impl Iterator<Item = &'static str> {
    SamplingParams::KEYS.into_iter().filter(|key| !["max_tokens", "logprobs", "n"].contains(key))
}

/// Each of those values becomes a tree, which is many times its size.
const MAX_VALUE_BYTES: usize = 128 << 10;

/// Those of [`shared_keys`] that a request gave, each of them valid.
#[derive(Debug)]
pub struct SamplingKeys(Map<String, Value>);

impl SamplingKeys {
    pub fn take(keys: &mut Keys) -> Result<Self> {
        let mut given = Map::new();
        for key in shared_keys() {
            given.extend(keys.take(key, |json| read(key, json))?.map(|value| (key.to_owned(), value)));
        }
        // transformers' word for it, which evaluation harnesses pass on.
        if keys.take("do_sample", flag)? == Some(false) {
            given.insert("temperature".into(), 0.into());
        }
        Ok(Self(given))
    }

    /// A default that is out of range is left out, since no request is to blame for it.
    pub fn with_defaults(mut self, defaults: &Map<String, Value>) -> Result<Sampling> {
        for (key, value) in defaults {
            if !self.0.contains_key(key) && check(key, value).is_ok() {
                self.0.insert(key.clone(), value.clone());
            }
        }
        Ok(generate::sampling(self.0)?)
    }
}

fn read(key: &str, json: &str) -> Result<Value> {
    if json.len() > MAX_VALUE_BYTES {
        return Err(invalid!("expected at most {MAX_VALUE_BYTES} bytes, got {}", json.len()).into());
    }
    let Ok(value) = serde_json::from_str(json) else { return wrong("a plain value", json) };
    let value = match (key, value) {
        // OpenAI takes these, and chat tools send them for a slider at its end or an empty field.
        ("top_p", value) if value == 0.0 => f32::MIN_POSITIVE.into(),
        ("stop", Value::Array(stops)) => stops.into_iter().filter(|stop| stop != "").collect(),
        ("stop", value) if value == "" => Value::Null,
        (_, value) => value,
    };
    check(key, &value)?;
    Ok(value)
}

fn check(key: &str, value: &Value) -> Result<Sampling> {
    Ok(generate::sampling(Map::from_iter([(key.to_owned(), value.clone())]))?)
}
