//! Pieces of an answer as a message's tensors.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use smallvec::smallvec;

use crate::api::{DType, Message, Number, Result, Tensor};
use crate::llm::{Finish, GeneratedToken, LanguageModel, Logprob};

/// What every response says of its request.
pub struct Generation {
    pub model: Arc<LanguageModel>,
    pub seed: u64,
    pub prompt_tokens: usize,
    /// By each choice, so far.
    pub generated_tokens: Vec<usize>,
}

/// Which outputs go with `text_output`, and how often.
#[derive(Debug, Clone, Copy)]
pub struct Wanted {
    pub each_piece: bool,
    pub token_ids: bool,
    pub finish_reason: bool,
    pub num_input_tokens: bool,
    pub num_output_tokens: bool,
    pub cumulative_logprob: bool,
    pub logprobs: bool,
}

/// The pieces of one message.
#[derive(Default)]
pub struct Gathered {
    text: String,
    tokens: Vec<u32>,
    /// A JSON array that has yet to be closed, or nothing.
    logprobs: String,
    cumulative_logprob: f32,
    finish: Option<Finish>,
}

impl Gathered {
    pub fn add(&mut self, piece: GeneratedToken, generation: &Generation, wanted: Wanted) {
        self.text += &piece.text;
        self.tokens.push(piece.token);
        self.cumulative_logprob = piece.cumulative_logprob.unwrap_or_default();
        self.finish = piece.finish;
        if wanted.logprobs && !piece.logprobs.is_empty() {
            let entry = |Logprob { token, logprob, rank }| {
                // JSON has no minus infinity.
                let (logprob, text) = (logprob.max(f32::MIN), generation.model.tokenizer.token_text(token));
                (token.to_string(), json!({"logprob": logprob, "rank": rank, "decoded_token": text}))
            };
            self.logprobs.push(if self.logprobs.is_empty() { '[' } else { ',' });
            self.logprobs +=
                &Value::from(piece.logprobs.into_iter().map(entry).collect::<Map<_, _>>()).to_string();
        }
    }

    pub fn into_message(self, generation: &Generation, wanted: Wanted) -> Message {
        let text = |text: &str| Tensor::from_strings(smallvec![1], [text]);
        let count =
            |count: usize| Tensor::from_numbers(DType::U32, smallvec![1], [Number::Int(count as i128)]);
        let mut outputs = Vec::new();
        let mut add = |name: &str, tensor: Result<Tensor>| {
            outputs.push((
                name.to_owned(),
                tensor.expect("token ids and counts fit 31 bits, and a logprob is an f32"),
            ))
        };
        add("text_output", text(&self.text));
        if wanted.token_ids {
            let ids = self.tokens.iter().map(|&token| Number::Int(token.into()));
            add("token_ids", Tensor::from_numbers(DType::I32, smallvec![self.tokens.len()], ids));
        }
        if wanted.finish_reason {
            add("finish_reason", text(self.finish.map_or("None", Finish::name)));
        }
        if wanted.num_input_tokens {
            add("num_input_tokens", count(generation.prompt_tokens));
        }
        if wanted.num_output_tokens {
            add("num_output_tokens", count(self.tokens.len()));
        }
        if wanted.cumulative_logprob {
            let sum = [Number::Float(self.cumulative_logprob.into())];
            add("cumulative_logprob", Tensor::from_numbers(DType::F32, smallvec![1], sum));
        }
        if wanted.logprobs {
            add(
                "logprobs",
                text(&if self.logprobs.is_empty() { "null".into() } else { self.logprobs + "]" }),
            );
        }
        Message {
            members: None,
            version: generation.model.number,
            step: (generation.generated_tokens[0] - self.tokens.len()) as u64,
            position: None,
            sequence_status: None,
            seed: generation.seed,
            last: self.finish.is_some(),
            outputs,
        }
    }
}
