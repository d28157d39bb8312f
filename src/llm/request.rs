//! A request for text, and the checks that it passes before the worker sees it.

use std::num::NonZeroU64;
use std::time::{Duration, Instant};

use super::choice::Choice;
use super::masks::Masks;
use super::sampling::{Sampler, choice_seed};
use super::speculation::{Guesser, MAX_GUESSES};
use super::{LanguageModel, SamplingParams, TextSubmission};
use crate::api::units::show_size;
use crate::api::{Error, Result, draw_seed, invalid};
use crate::text::{Chat, Constraint, GrammarCompiler, TextStream};
use crate::worker::reply::{MESSAGE_OVERHEAD_BYTES, WINDOW_BYTES};

/// A prompt up to this size is prepared in less time than a change of thread would cost.
const QUICK_BYTES: usize = 512;
/// Tokenizing takes up to this many times a text's size in memory, when every byte is a word of its own.
const TOKENIZER_EXPANSION: usize = 400;
/// One logprob in a response, apart from its token's text.
const LOGPROB_BYTES: usize = 80;
/// One of `logit_bias`, in its map.
const BIAS_BYTES: usize = 24;

#[derive(Debug)]
pub enum Prompt {
    /// It gets the tokenizer's special tokens, and no chat template.
    Text(String),
    /// From [`LanguageModel::token_ids`].
    Tokens(Vec<u32>),
    Chat(Chat),
    /// What a template has made of a chat. It holds its special tokens already.
    Rendered(String),
}

impl Prompt {
    fn text_bytes(&self) -> usize {
        match self {
            Self::Text(text) | Self::Rendered(text) => text.len(),
            Self::Tokens(_) => 0,
            Self::Chat(chat) => chat.bytes(),
        }
    }
}

#[derive(Debug)]
pub struct TextRequest {
    pub prompt: Prompt,
    pub sampling: SamplingParams,
    pub constraint: Option<Constraint>,
    /// In place of `sampling.max_tokens`, as many as fit.
    pub open_ended: bool,
    pub cumulative_logprob: bool,
    /// The first token's text begins with the prompt.
    pub echo: bool,
    /// Each token is a message of its own, rather than all being gathered into one.
    pub streams: bool,
    pub priority: Option<NonZeroU64>,
    /// How long it may wait for its first step.
    pub timeout: Option<Duration>,
}

impl TextRequest {
    pub fn tokenizing_bytes(&self) -> usize {
        self.prompt.text_bytes() * TOKENIZER_EXPANSION
    }

    /// Whether [`LanguageModel::prepare`] may run on a thread that has others to serve.
    pub fn is_quick(&self) -> bool {
        let stop_bytes = self.sampling.stop.iter().map(String::len).sum::<usize>();
        match &self.prompt {
            _ if self.sampling.n > 1 => false,
            Prompt::Text(text) => text.len() + stop_bytes <= QUICK_BYTES,
            Prompt::Tokens(_) => stop_bytes <= QUICK_BYTES && !self.echo,
            Prompt::Chat(_) | Prompt::Rendered(_) => false,
        }
    }
}

impl LanguageModel {
    pub fn token_ids(&self, ids: impl ExactSizeIterator<Item = i64>) -> Result<Vec<u32>> {
        let (last, context) = (self.vocab_size - 1, self.context_tokens);
        if ids.len() > context {
            return Err(Error::ContextOverflow(format!(
                "the prompt has {} tokens, and the context holds {context}",
                ids.len()
            )));
        }
        let check = |(index, id)| {
            let known = u32::try_from(id).ok().filter(|&id| id as usize <= last);
            known.ok_or_else(|| invalid!("expected token ids from 0 to {last}, got {id} at index {index}"))
        };
        ids.enumerate().map(check).collect()
    }

    /// The checks that need no tokenizer. Returns the host memory that the request holds until it is answered.
    pub fn check_and_size(&self, request: &TextRequest) -> Result<usize> {
        let TextRequest { prompt, sampling, constraint, .. } = request;
        sampling.validate_n()?;
        constraint.iter().try_for_each(Constraint::check_size)?;
        let (context, token_bytes) = (self.context_tokens, self.tokenizer.longest_token_bytes());
        // A hopeless text is not worth the tokenizer's memory.
        let text_bytes = prompt.text_bytes();
        if text_bytes > context * token_bytes {
            return Err(Error::ContextOverflow(format!(
                "the prompt has {text_bytes} bytes, which is at least {} tokens, \
                 and the context holds {context}",
                text_bytes.div_ceil(token_bytes)
            )));
        }
        if let Prompt::Chat(Chat { messages, .. }) = prompt
            && messages.len() > context
        {
            return Err(Error::ContextOverflow(format!(
                "the chat has {} messages, and the context holds {context} tokens",
                messages.len()
            )));
        }
        let new_tokens = if request.open_ended { context } else { sampling.max_tokens.min(context) };
        let piece_bytes = self.piece_bytes(sampling.logprobs);
        let message_bytes = if request.streams { piece_bytes } else { new_tokens * piece_bytes + text_bytes };
        self.check_message(message_bytes, "stream it, or lower `max_tokens` or `logprobs`")?;
        let prompt_tokens = if let Prompt::Tokens(tokens) = prompt { tokens.len() } else { text_bytes };
        let max_tokens = context.min(prompt_tokens + new_tokens);
        let guesses = if self.speculates(request) { MAX_GUESSES } else { 0 };
        let sequence_bytes = size_of::<u32>() * max_tokens;
        let queued_bytes = piece_bytes + MESSAGE_OVERHEAD_BYTES;
        // Each further choice or guess of a step may send its token into a window that is full.
        let unread_bytes = (sampling.n * new_tokens * queued_bytes)
            .min(WINDOW_BYTES + (sampling.n - 1 + guesses) * queued_bytes);
        let stop_bytes: usize = sampling.stop.iter().map(String::len).sum();
        // A constrained choice keeps a row of logits while its mask is late.
        let row_bytes = constraint.as_ref().map_or(0, |_| self.vocab_size * size_of::<f32>());
        let choice_bytes = stop_bytes + sampling.logit_bias.len() * BIAS_BYTES + sequence_bytes + row_bytes;
        let source_bytes = text_bytes + constraint.as_ref().map_or(0, Constraint::bytes);
        Ok(source_bytes + sampling.n * choice_bytes + unread_bytes + message_bytes)
    }

    /// A constrained choice does not, since each guess would have to wait for a mask.
    fn speculates(&self, request: &TextRequest) -> bool {
        self.settings.speculate && request.constraint.is_none()
    }

    /// The most that a token takes in a response, with the logprobs of `top` others.
    fn piece_bytes(&self, top: Option<usize>) -> usize {
        let (logprobs, token_bytes) =
            (top.map_or(0, |top| top.min(self.vocab_size) + 1), self.tokenizer.longest_token_bytes());
        size_of::<u32>() + token_bytes + logprobs * (LOGPROB_BYTES + token_bytes)
    }

    fn check_message(&self, bytes: usize, advice: &str) -> Result<()> {
        if bytes <= self.settings.max_message_bytes {
            return Ok(());
        }
        let (bytes, limit) = (show_size(bytes), show_size(self.settings.max_message_bytes));
        Err(Error::TooLarge(format!(
            "a response could reach {bytes}, and --max-message is {limit}; {advice}"
        )))
    }

    /// Puts a chat through its template. The text may be far longer than the chat, so it is checked again.
    pub fn render(&self, mut request: TextRequest) -> Result<TextRequest> {
        if let Prompt::Chat(chat) = &request.prompt {
            request.prompt = Prompt::Rendered(self.tokenizer.render_chat(chat)?);
            self.check_and_size(&request)?;
        }
        Ok(request)
    }

    /// Tokenizes a request that has passed [`Self::check_and_size`], and refuses what can never run.
    pub fn prepare(&self, request: TextRequest, arrived: Instant) -> Result<TextSubmission> {
        let request = self.render(request)?;
        let mut held_bytes = self.check_and_size(&request)?;
        let speculates = self.speculates(&request);
        let TextRequest { prompt, mut sampling, constraint, open_ended, echo, .. } = request;
        // A tokenizer may have added tokens that the model lacks.
        let checked = |tokens: Vec<u32>| self.token_ids(tokens.into_iter().map(i64::from));
        let (tokens, text) = match prompt {
            // Special tokens alone are no prompt, and whether there are any depends on the model.
            Prompt::Text(text) if text.is_empty() => (Vec::new(), None),
            Prompt::Text(text) => (checked(self.tokenizer.encode(&text, true)?)?, Some(text)),
            Prompt::Rendered(text) => (checked(self.tokenizer.encode(&text, false)?)?, None),
            Prompt::Chat(_) => unreachable!("it has just been rendered"),
            Prompt::Tokens(tokens) => (tokens, None),
        };
        if open_ended {
            let most = self.context_tokens.min(self.limits.cache_tokens() + 1);
            sampling.max_tokens = most.saturating_sub(tokens.len()).max(sampling.min_tokens).max(1);
        }
        sampling.validate(self.vocab_size)?;
        self.check_length(tokens.len(), sampling.max_tokens, open_ended)?;

        if sampling.prompt_logprobs.is_some() {
            let prompt_bytes = tokens.len() * self.piece_bytes(sampling.prompt_logprobs);
            let message_bytes = prompt_bytes + self.piece_bytes(sampling.logprobs);
            self.check_message(message_bytes, "shorten the prompt, or lower `prompt_logprobs`")?;
            held_bytes += prompt_bytes;
        }

        let seed = sampling.seed.unwrap_or_else(draw_seed);
        let choice = |index| {
            let sampler =
                Sampler::new(&sampling, choice_seed(seed, index), &tokens, self.tokenizer.eos_ids());
            let mut text = TextStream::new(self.tokenizer.clone(), &tokens, sampling.text_options());
            if constraint.is_some() {
                text.keep_leading_space();
            }
            let guesser = speculates.then(|| Guesser::new(tokens.len(), sampling.max_tokens));
            Choice::new(index, sampler.with_cumulative_logprob(request.cumulative_logprob), text, guesser)
        };
        let prompt_text =
            || text.unwrap_or_else(|| self.tokenizer.decode(&tokens, sampling.skip_special_tokens));
        Ok(TextSubmission {
            choices: (0..sampling.n).map(choice).collect(),
            prompt_logprobs: sampling.prompt_logprobs,
            echo: echo.then(prompt_text).unwrap_or_default(),
            rank: request.priority.into(),
            start_by: request.timeout.and_then(|timeout| arrived.checked_add(timeout)),
            prompt: tokens,
            seed,
            arrived,
            held_bytes,
            constraint,
            grammar_bytes: 0,
        })
    }

    /// Compiles a request's constraint. That may take seconds, and needs a very large stack.
    pub fn constrain(&self, mut submission: TextSubmission) -> Result<TextSubmission> {
        let Some(constraint) = submission.constraint.take() else { return Ok(submission) };
        let compiler = self.grammars.get_or_init(|| GrammarCompiler::new(&self.tokenizer, self.vocab_size));
        let (matcher, first_mask) = compiler.as_ref().map_err(Error::clone)?.compile(&constraint)?;
        submission.grammar_bytes = first_mask.grammar_bytes;
        for (choice, masks) in submission.choices.iter_mut().zip(Masks::for_choices(matcher, first_mask)) {
            choice.masks = Some(masks);
        }
        Ok(submission)
    }

    fn check_length(&self, prompt_tokens: usize, max_tokens: usize, open_ended: bool) -> Result<()> {
        let (context, cache) = (self.context_tokens, self.limits.cache_tokens());
        let total = prompt_tokens.saturating_add(max_tokens);
        let sum = || {
            let answer = match (open_ended, max_tokens) {
                (false, _) => format!("`max_tokens` of {max_tokens}"),
                (true, 1) => "one new token".to_owned(),
                (true, _) => format!("`min_tokens` of {max_tokens}"),
            };
            format!("the prompt's {prompt_tokens} tokens and {answer} make {total}")
        };
        if prompt_tokens == 0 {
            Err(invalid!("the prompt is empty: expected 1 to {} tokens, got 0", context - 1))
        } else if total > context {
            Err(Error::ContextOverflow(format!("{}, and the context holds {context}", sum())))
        } else if total - 1 > cache {
            // The last token is sampled but never computed, so it needs no slot.
            Err(Error::TooLarge(format!(
                "{}, and the KV cache holds {cache}; raise --kv-tokens or --memory",
                sum()
            )))
        } else {
            Ok(())
        }
    }
}
