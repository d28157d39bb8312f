//! Sampling parameters as JSON, and the sampler under whichever are accepted.

use fastrand::Rng;
use serde_json::{Map, Value, json};

use super::{Target, assert_one_line, edgy, pick};
use crate::api::{Error, Result, invalid};
use crate::llm::sampling::{Sampler, Scratch};
use crate::llm::{Finish, SamplingParams};

pub const SAMPLING: Target = Target { check, sample };

const VOCAB_SIZE: usize = 37;
const EOS: u32 = 2;

fn check(json: &[u8]) -> Result<()> {
    let object: Map<String, Value> = serde_json::from_slice(json).map_err(|error| invalid!("{error}"))?;
    let names_its_key = |error: &Error| {
        assert_one_line(error);
        let message = error.to_string();
        let names = |key| message.starts_with(&format!("sampling parameter `{key}`: "));
        assert!(object.keys().any(names) || message.starts_with("unknown sampling parameter `"), "{message}");
    };
    let params = SamplingParams::from_json(&object, VOCAB_SIZE).inspect_err(names_its_key)?;

    let as_string = |(key, value): (String, Value)| match value {
        Value::Number(_) | Value::Bool(_) => (key, value.to_string().into()),
        _ => (key, value),
    };
    let strings = object.into_iter().map(as_string).collect();
    assert_eq!(SamplingParams::from_json(&strings, VOCAB_SIZE).as_ref(), Ok(&params));
    generate(&params);
    Ok(())
}

/// Parameters that were accepted must give tokens, from any ordinary logits.
fn generate(params: &SamplingParams) {
    let seed = params.seed.unwrap_or_default();
    let (mut rng, mut scratch) = (Rng::with_seed(seed), Scratch::default());
    let mut sampler = Sampler::new(params, seed, &[0, 1, 1], &[EOS]);
    let stops = |token| params.stop_token_ids.contains(&token) || token == EOS && !params.ignore_eos;
    if params.min_tokens > 0 && (0..VOCAB_SIZE as u32).all(stops) {
        return;
    }
    for count in 1..=params.max_tokens.min(4) {
        let mut logits: [f32; VOCAB_SIZE] = std::array::from_fn(|_| rng.f32() * 40.0 - 20.0);
        let sample = sampler.sample(&mut logits, &mut scratch).expect("a token is left to choose");
        assert!((sample.token as usize) < VOCAB_SIZE);
        assert!(count > params.min_tokens || !stops(sample.token));
        let at_length = (count == params.max_tokens).then_some(Finish::Length);
        assert_eq!(sample.finish, stops(sample.token).then_some(Finish::Stop).or(at_length));
        assert_eq!(sample.logprobs.first().map(|first| first.token), params.logprobs.map(|_| sample.token));
        assert!(sample.logprobs.iter().all(|entry| (f32::MIN..=1e-5).contains(&entry.logprob)), "{sample:?}");
    }
}

pub fn sample(rng: &mut Rng) -> Vec<u8> {
    let entry = |rng: &mut Rng| {
        let key = pick(rng, &SamplingParams::KEYS);
        let value = match key {
            "stop" => json!(["\n", "é"]),
            "stop_token_ids" => json!([edgy(rng), edgy(rng)]),
            "logit_bias" => json!({edgy(rng).to_string(): edgy(rng)}),
            "ignore_eos" | "skip_special_tokens" | "include_stop_str_in_output" => rng.bool().into(),
            "max_tokens" | "min_tokens" | "top_k" | "seed" | "logprobs" | "n" => edgy(rng).into(),
            _ => pick(rng, &[0.0, 1e-45, 0.1, 0.5, 0.999_999_9, 1.0, 2.0, 3e38]).into(),
        };
        (key.to_owned(), value)
    };
    Value::Object((0..rng.u8(..6)).map(|_| entry(rng)).collect()).to_string().into()
}
