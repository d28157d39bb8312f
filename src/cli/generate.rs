//! `stepserve generate`.

use std::io::{self, IsTerminal};
use std::time::Instant;

use clap::Args;

use super::{CommandError, Target, print};
use crate::wire::proto::v1::constraint::Kind;
use crate::wire::proto::v1::generate_request::Input;
use crate::wire::proto::v1::{
    Chat, ChatMessage, Constraint, FinishReason, GenerateRequest, GenerateResponse, Sampling,
};

/// Stream text from a language model to the terminal
#[derive(Args)]
#[command(after_help = "Examples:
  stepserve generate 'The capital of France is' --temperature 0 --max-tokens 20
  stepserve generate --chat 'Why is the sky blue?'
  stepserve generate --system 'Summarize this.' --model SmolLM2-135M-Instruct < notes.txt")]
pub struct Generate {
    /// The text to continue or, with --chat, the user's message [default: standard input]
    prompt: Option<String>,
    /// The model's name [default: the server's only language model]
    #[arg(long, value_name = "NAME")]
    model: Option<String>,
    #[command(flatten)]
    target: Target,
    /// Send the prompt through the model's chat template, and print the assistant's answer
    #[arg(long)]
    chat: bool,
    /// A system message to put first. Implies --chat
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// Variables for the chat template, such as '{"enable_thinking": false}'. Implies --chat
    #[arg(long, value_name = "JSON")]
    template_kwargs: Option<String>,
    /// Make the text JSON that follows this schema, such as '{"type": "object"}'
    #[arg(long, value_name = "JSON", group = "constraint")]
    json_schema: Option<String>,
    /// Make the whole text match this regular expression
    #[arg(long, value_name = "PATTERN", group = "constraint", allow_hyphen_values = true)]
    regex: Option<String>,
    /// Make the text follow this grammar, in llguidance's dialect of Lark
    #[arg(long, value_name = "GRAMMAR", group = "constraint")]
    lark: Option<String>,
    /// Afterwards, print the token counts, speed and seed to standard error
    #[arg(long)]
    stats: bool,
    #[command(flatten)]
    sampling: SamplingFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Sampling", allow_negative_numbers = true)]
struct SamplingFlags {
    /// Stop after this many tokens
    #[arg(long, short = 'n', value_name = "N", default_value_t = 256)]
    max_tokens: u32,
    /// 0 always takes the likeliest token, and more is more random
    #[arg(long, value_name = "T", default_value_t = 1.0)]
    temperature: f32,
    /// Choose among the likeliest tokens that together have this probability
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,
    /// Choose among this many of the likeliest tokens
    #[arg(long, value_name = "K")]
    top_k: Option<u32>,
    /// Drop tokens whose probability is below this share of the likeliest's
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,
    /// Above 1, discourage tokens that have appeared already
    #[arg(long, value_name = "X")]
    repetition_penalty: Option<f32>,
    /// The same seed gives the same text [default: the server draws one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// End the text in front of this string. Repeatable
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,
    /// Go on past the model's end-of-sequence token
    #[arg(long)]
    ignore_eos: bool,
}

impl Generate {
    pub async fn run(self) -> Result<(), CommandError> {
        let client = self.target.connect_when_loaded(self.model.as_deref()).await?;
        let prompt = self.prompt.map_or_else(read_standard_input, Ok)?;
        let input = if self.chat || self.system.is_some() || self.template_kwargs.is_some() {
            let turns = self.system.map(|text| ("system", text)).into_iter().chain([("user", prompt)]);
            let messages =
                turns.map(|(role, content)| ChatMessage { role: role.into(), content, ..Default::default() });
            Input::Chat(Chat {
                tools: None,
                messages: messages.collect(),
                template_kwargs_json: self.template_kwargs.unwrap_or_default(),
            })
        } else {
            Input::Prompt(prompt)
        };
        let (model, sampling) = (self.model.unwrap_or_default(), Some(self.sampling.into()));
        let kind = self
            .json_schema
            .map(Kind::JsonSchema)
            .or(self.regex.map(Kind::Regex))
            .or(self.lark.map(Kind::Lark));
        let constraint = kind.map(|kind| Constraint { kind: Some(kind) });
        let request =
            GenerateRequest { model, input: Some(input), sampling, constraint, ..Default::default() };

        let (sent, mut first_token) = (Instant::now(), None);
        let mut responses = client.generate(request).await?;
        let (mut last, mut mid_line) = (GenerateResponse::default(), false);
        let outcome = loop {
            match responses.message().await {
                Ok(Some(response)) => last = response,
                ended => break ended,
            }
            first_token.get_or_insert_with(Instant::now);
            mid_line = last.text.chars().next_back().map_or(mid_line, |character| character != '\n');
            if !print(last.text.as_bytes())? {
                return Ok(());
            }
            _ = io::Write::flush(&mut io::stdout());
        };
        if mid_line {
            print(b"\n")?;
        }
        outcome?;
        if self.stats {
            eprintln!("{}", statistics(&last, sent, first_token.unwrap_or(sent)));
        } else if last.finish_reason() == FinishReason::Length && io::stderr().is_terminal() {
            eprintln!("[stopped by --max-tokens {}]", last.generated_tokens);
        }
        Ok(())
    }
}

impl From<SamplingFlags> for Sampling {
    fn from(flags: SamplingFlags) -> Self {
        Self {
            max_tokens: Some(flags.max_tokens),
            temperature: Some(flags.temperature),
            top_p: flags.top_p,
            top_k: flags.top_k.unwrap_or_default(),
            min_p: flags.min_p.unwrap_or_default(),
            repetition_penalty: flags.repetition_penalty,
            seed: flags.seed,
            stop: flags.stop,
            ignore_eos: flags.ignore_eos,
            ..Self::default()
        }
    }
}

fn read_standard_input() -> Result<String, CommandError> {
    if io::stdin().is_terminal() {
        eprintln!("Type the prompt, and end it with Ctrl-D.");
    }
    io::read_to_string(io::stdin())
        .map_err(|error| CommandError::Input(format!("cannot read the prompt: {error}")))
}

fn statistics(last: &GenerateResponse, sent: Instant, first_token: Instant) -> String {
    let GenerateResponse { prompt_tokens, generated_tokens, seed, .. } = last;
    let reason = if last.finish_reason() == FinishReason::Length { "length" } else { "stop" };
    let wait = (first_token - sent).as_millis();
    let pace = f64::from(generated_tokens.saturating_sub(1)) / first_token.elapsed().as_secs_f64();
    format!(
        "{prompt_tokens} tokens in, {generated_tokens} out ({reason}); \
         the first after {wait} ms, then {pace:.1} a second; seed {seed}"
    )
}
