//! Sampling parameters from a JSON object. Common clients send numbers and bools as strings.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::{Map, Value};

use super::SamplingParams;
use crate::api::{Error, Result, invalid, quoted, unknown_name};

impl SamplingParams {
    /// Every key that [`Self::from_json`] takes.
    pub const KEYS: [&str; 18] = [
        "max_tokens",
        "min_tokens",
        "temperature",
        "top_p",
        "top_k",
        "min_p",
        "repetition_penalty",
        "presence_penalty",
        "frequency_penalty",
        "seed",
        "stop",
        "stop_token_ids",
        "ignore_eos",
        "skip_special_tokens",
        "include_stop_str_in_output",
        "logprobs",
        "n",
        "logit_bias",
    ];

    /// Parses and validates. A null leaves the default.
    pub fn from_json(object: &Map<String, Value>, vocab_size: usize) -> Result<Self> {
        let mut params = Self::default();
        for (key, value) in object {
            if !Self::KEYS.contains(&key.as_str()) {
                return Err(Error::Invalid(unknown_name("sampling parameter", key, Self::KEYS)));
            }
            if !value.is_null() {
                let about = |error: Error| error.about(format_args!("sampling parameter `{key}`"));
                params.set(key, value, vocab_size).map_err(about)?;
            }
        }
        params.validate(vocab_size)?;
        Ok(params)
    }

    fn set(&mut self, key: &str, value: &Value, vocab_size: usize) -> Result<()> {
        match key {
            "max_tokens" => self.max_tokens = count(value, 1)?,
            "min_tokens" => self.min_tokens = count(value, 0)?,
            "temperature" => self.temperature = number(value)?,
            "top_p" => self.top_p = number(value)?,
            "top_k" => self.top_k = count(value, -1)?,
            "min_p" => self.min_p = number(value)?,
            "repetition_penalty" => self.repetition_penalty = number(value)?,
            "presence_penalty" => self.presence_penalty = number(value)?,
            "frequency_penalty" => self.frequency_penalty = number(value)?,
            "seed" => self.seed = seed(value)?,
            "stop" => self.stop = items(value).iter().map(string).collect::<Result<_>>()?,
            "stop_token_ids" => self.stop_token_ids = token_ids(value, vocab_size)?,
            "ignore_eos" => self.ignore_eos = flag(value)?,
            "skip_special_tokens" => self.skip_special_tokens = flag(value)?,
            "include_stop_str_in_output" => self.include_stop_str_in_output = flag(value)?,
            "logprobs" => self.logprobs = Some(count(value, 0)?),
            "n" => self.n = count(value, 1)?,
            "logit_bias" => self.logit_bias = biases(value)?,
            _ => unreachable!("each of `KEYS` has an arm"),
        }
        Ok(())
    }
}

/// A string's contents, or any other value as it is written.
fn text(value: &Value) -> Cow<'_, str> {
    value.as_str().map_or_else(|| value.to_string().into(), |text| text.trim().into())
}

fn expected(what: &str, value: &Value) -> Error {
    invalid!("expected {what}, got {}", quoted(&text(value)))
}

fn number(value: &Value) -> Result<f32> {
    text(value)
        .parse()
        .ok()
        .filter(|number: &f32| number.is_finite())
        .ok_or_else(|| expected("a finite number", value))
}

fn integer(value: &Value) -> Result<i128> {
    const EXACT: f64 = (1u64 << f64::MANTISSA_DIGITS) as f64;
    let text = text(value);
    let whole_float = || text.parse().ok().filter(|float: &f64| float.fract() == 0.0 && float.abs() <= EXACT);
    let integer = text.parse().ok().or_else(|| whole_float().map(|float| float as i128));
    integer.ok_or_else(|| expected("an integer", value))
}

/// The upper limit keeps sums of counts from overflowing. A `least` below 0 reads as 0.
fn count(value: &Value, least: i128) -> Result<usize> {
    const MOST: i128 = u32::MAX as i128;
    match integer(value)? {
        count if count < least => Err(invalid!("expected at least {least}, got {count}")),
        count if count > MOST => Err(invalid!("expected at most {MOST}, got {count}")),
        count => Ok(count.max(0) as usize),
    }
}

/// Signed or not, since many clients have only int64. As in vLLM, -1 means no seed.
fn seed(value: &Value) -> Result<Option<u64>> {
    match integer(value)? {
        -1 => Ok(None),
        seed if (i64::MIN.into()..=u64::MAX.into()).contains(&seed) => Ok(Some(seed as u64)),
        _ => Err(expected("a 64-bit integer", value)),
    }
}

fn flag(value: &Value) -> Result<bool> {
    text(value).to_ascii_lowercase().parse().map_err(|_| expected("true or false", value))
}

fn string(value: &Value) -> Result<String> {
    value.as_str().map(str::to_owned).ok_or_else(|| expected("a string", value))
}

/// A list's items, or a lone value as the only one.
fn items(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

fn token_ids(value: &Value, vocab_size: usize) -> Result<Vec<u32>> {
    // A request's own parameters cannot hold a list, except inside a string.
    let inside = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    let as_id = |value| {
        let id = integer(value)?;
        u32::try_from(id).map_err(|_| invalid!("expected 0 to {}, got {id}", vocab_size.saturating_sub(1)))
    };
    items(inside.as_ref().unwrap_or(value)).iter().map(as_id).collect()
}

/// An object whose keys are token ids.
fn biases(value: &Value) -> Result<BTreeMap<u32, f32>> {
    let inside: Option<Value> = value.as_str().and_then(|text| serde_json::from_str(text).ok());
    let object = inside.as_ref().unwrap_or(value).as_object().ok_or_else(|| expected("an object", value))?;
    let entry = |(key, bias): (&String, &Value)| {
        let id = key.parse().map_err(|_| invalid!("expected token ids as keys, got {}", quoted(key)))?;
        Ok((id, number(bias)?))
    };
    object.iter().map(entry).collect()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn parse(json: Value) -> Result<SamplingParams> {
        SamplingParams::from_json(json.as_object().unwrap(), 100)
    }

    #[test]
    fn numbers_and_bools_may_be_strings() {
        let params = parse(json!({
            "max_tokens": "100", "min_tokens": 3.0, "temperature": "0.1", "top_k": "-1", "ignore_eos": "true",
            "seed": u64::MAX, "stop": " x", "stop_token_ids": "[1, \"99\"]", "logprobs": 0, "n": "1",
        }));
        let expected = SamplingParams {
            max_tokens: 100,
            min_tokens: 3,
            temperature: 0.1,
            ignore_eos: true,
            seed: Some(u64::MAX),
            stop: vec![" x".into()],
            stop_token_ids: vec![1, 99],
            logprobs: Some(0),
            ..SamplingParams::default()
        };
        assert_eq!(params, Ok(expected));
    }

    #[test]
    fn every_key_takes_null_and_refuses_an_object() {
        for key in SamplingParams::KEYS {
            assert_eq!(parse(json!({key: null})), Ok(SamplingParams::default()));
            assert!(parse(json!({key: {"a": 1}})).unwrap_err().to_string().contains(key));
        }
    }

    #[test]
    fn refusals_give_the_name_and_the_numbers() {
        for (json, message) in [
            (json!({"best_of": 2}), "unknown sampling parameter `best_of`"),
            (json!({"n": 129}), "`n`: expected 1 to 128, got 129"),
            (json!({"logit_bias": {"100": 1}}), "`logit_bias`: expected token ids from 0 to 99, got 100"),
            (json!({"logit_bias": {"7": 101}}), "`logit_bias`: expected -100 to 100 for token 7, got 101"),
            (json!({"max_tokens": 0}), "`max_tokens`: expected at least 1, got 0"),
            (json!({"max_tokens": 1.5}), "`max_tokens`: expected an integer, got `1.5`"),
            (json!({"max_tokens": u64::MAX}), "`max_tokens`: expected at most 4294967295"),
            (json!({"min_tokens": 17}), "`min_tokens`: expected at most `max_tokens` (16), got 17"),
            (json!({"temperature": "nan"}), "`temperature`: expected a finite number, got `nan`"),
            (json!({"temperature": -1}), "0 or more, got -1"),
            (json!({"top_p": 0}), "`top_p`: expected more than 0 and at most 1, got 0"),
            (json!({"top_k": -2}), "`top_k`: expected at least -1, got -2"),
            (json!({"min_p": 1.5}), "`min_p`: expected 0 to 1, got 1.5"),
            (json!({"repetition_penalty": 0}), "above 0, got 0"),
            (json!({"frequency_penalty": 2.5}), "`frequency_penalty`: expected -2 to 2, got 2.5"),
            (json!({"logprobs": 101}), "`logprobs`: expected 0 to 100, got 101"),
            (json!({"stop": [""]}), "`stop`: expected strings of 1 to 1024 bytes, got 0"),
            (json!({"stop": vec!["x"; 65]}), "`stop`: expected at most 64 strings, got 65"),
            (json!({"stop_token_ids": [100]}), "`stop_token_ids`: expected 0 to 99, got 100"),
            (json!({"stop_token_ids": [-1]}), "`stop_token_ids`: expected 0 to 99, got -1"),
        ] {
            let error = parse(json).unwrap_err();
            assert!(matches!(&error, Error::Invalid(text) if text.contains(message)), "{error}");
        }
    }
}
