//! The keys that are left once a request has been read. Chat tools send many that have no bearing on the answer,
//! so only those that are known to have one are refused, along with likely misspellings.

use super::keys::Keys;
use super::refusal::{Refusal, Result};
use super::sampling;
use crate::api::{invalid, quoted};
use crate::wire::names::foreign_key;
use crate::wire::warnings::nearest;

/// Each is compared with every key that we know.
const MAX_OTHER_KEYS: usize = 128;
/// No key, and no value that does nothing, is nearly this long.
const SHORT_BYTES: usize = 64;

/// Each would change the answer, unless it has one of these values. Some are read by one route, and not by the other.
const UNSUPPORTED: &[(&str, &[&str])] = &[
    // OpenAI's.
    ("audio", &[]),
    ("echo", &["false"]),
    ("function_call", &["\"none\"", "\"auto\""]),
    ("functions", &["[]"]),
    ("messages", &[]),
    ("modalities", &["[\"text\"]", "[]"]),
    ("moderation", &[]),
    ("prompt", &[]),
    ("suffix", &["\"\""]),
    ("tool_choice", &["\"none\"", "\"auto\""]),
    ("tools", &["[]"]),
    ("top_logprobs", &["0"]),
    ("verbosity", &["\"medium\""]),
    ("web_search_options", &[]),
    // vLLM's.
    ("allowed_token_ids", &[]),
    ("bad_words", &["[]"]),
    ("cache_salt", &[]),
    ("chat_template", &[]),
    ("continue_final_message", &["false"]),
    ("guided_whitespace_pattern", &[]),
    ("length_penalty", &["1"]),
    ("logits_processors", &["[]"]),
    ("logprob_token_ids", &["[]"]),
    ("prompt_embeds", &[]),
    ("repetition_detection", &[]),
    ("return_token_ids", &["false"]),
    ("spaces_between_special_tokens", &["true"]),
    ("structural_tag", &[]),
    ("thinking_token_budget", &[]),
    ("truncate_prompt_tokens", &[]),
    ("use_beam_search", &["false"]),
    ("vllm_xargs", &["{}"]),
    // Those of llama.cpp, Ollama and transformers.
    ("dry_multiplier", &["0"]),
    ("dynatemp_range", &["0"]),
    ("grammar", &["\"\""]),
    ("json_schema", &[]),
    ("mirostat", &["0"]),
    ("n_predict", &["-1"]),
    ("no_repeat_ngram_size", &["0"]),
    ("num_beams", &["1"]),
    ("num_predict", &["-1"]),
    ("repeat_penalty", &["1"]),
    ("tfs_z", &["1"]),
    ("top_a", &["0"]),
    ("top_n_sigma", &["-1", "0"]),
    ("typical_p", &["1"]),
    ("xtc_probability", &["0"]),
];

/// Beside the sampling keys, those whose loss by a misspelling would change the answer.
const SUPPORTED: [&str; 11] = [
    "chat_template_kwargs",
    "logprobs",
    "max_completion_tokens",
    "max_tokens",
    "n",
    "parallel_tool_calls",
    "response_format",
    "stream",
    "structured_outputs",
    "tool_choice",
    "tools",
];

pub fn refuse(keys: &Keys) -> Result<()> {
    let count = keys.rest().count();
    if count > MAX_OTHER_KEYS {
        return Err(invalid!("expected at most {MAX_OTHER_KEYS} unknown keys, got {count}").into());
    }
    let supported: Vec<_> = SUPPORTED.into_iter().chain(sampling::shared_keys()).collect();
    for (key, json) in keys.rest().filter(|(key, _)| key.len() <= SHORT_BYTES) {
        let error = match UNSUPPORTED.iter().find(|&&(name, _)| name == key) {
            Some((_, harmless)) if harmless.iter().any(|value| is_same(json, value)) => continue,
            Some((_, [])) => invalid!("it is not supported here; remove it"),
            Some((_, [harmless, ..])) => {
                invalid!("only `{harmless}` is supported here, got {}", quoted(json))
            }
            None => match foreign_key(key).flatten().or_else(|| nearest(key, &supported)) {
                Some(meant) if meant != key => invalid!("it is not supported; did you mean `{meant}`?"),
                _ => continue,
            },
        };
        return Err(Refusal::of(key, error));
    }
    Ok(())
}

fn is_same(json: &str, value: &str) -> bool {
    match (json.parse::<f64>(), value.parse::<f64>()) {
        (Ok(left), Ok(right)) => left == right,
        _ => json
            .chars()
            .filter(|letter| !value.starts_with(['[', '{']) || !letter.is_whitespace())
            .eq(value.chars()),
    }
}
