//! `stepserve.v1.GenerationService`.

use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt, try_unfold};
use tokio::time::{Instant, timeout_at};
use tonic::{Request, Response, Status};
use tracing::{Instrument, Span};

use super::generation::{Admitted, Generation};
use crate::api::{Result, draw_seed, invalid};
use crate::grpc::proto::v1::generate_request::Input;
use crate::grpc::proto::v1::generation_service_server::GenerationService;
use crate::grpc::proto::v1::{self, FinishReason, GenerateRequest, GenerateResponse, Sampling};
use crate::grpc::tap::{Tap, Track};
use crate::grpc::trace::{self, Trace};
use crate::grpc::{deadline, status};
use crate::llm::{Finish, LanguageModel, Logprob, Piece, Prompt, SamplingParams, TextRequest};
use crate::recording::Recorder;
use crate::registry::Registry;
use crate::text::ChatMessage;

pub struct Generator {
    pub registry: Arc<Registry>,
    pub recorder: Option<Arc<Recorder>>,
}

#[tonic::async_trait]
impl GenerationService for Generator {
    type GenerateStream = BoxStream<'static, Result<GenerateResponse, Status>>;

    async fn generate(
        &self,
        call: Request<GenerateRequest>,
    ) -> Result<Response<Self::GenerateStream>, Status> {
        let (headers, _, mut message) = call.into_parts();
        let deadline = deadline::of(headers.as_ref());
        let span = Trace::of(&headers).span(&message.model, "");
        let draft = Tap::single(&self.recorder).copy(&mut message);
        let seed = *message.sampling.get_or_insert_default().seed.get_or_insert_with(draw_seed);
        let mut track = draft.record(Some(seed));

        let started = self.start(message).instrument(span.clone()).await;
        let generation = started.map_err(|error| failed(error.into(), &mut track, &span))?;
        let responses = try_unfold(Some((generation, track)), move |open| {
            respond(open, deadline).instrument(span.clone())
        });
        Ok(Response::new(responses.boxed()))
    }
}

impl Generator {
    async fn start(&self, message: GenerateRequest) -> Result<Generation> {
        let language = self.registry.language(&message.model, &message.model_version)?;
        let request = request(&language.model, message);
        Admitted::new(&self.registry, language, request)?.start().await
    }
}

type Open = (Generation, Track);

/// The next response, with the generation unless that was its last.
async fn respond(
    open: Option<Open>,
    deadline: Option<Instant>,
) -> Result<Option<(GenerateResponse, Option<Open>)>, Status> {
    let Some((mut generation, mut track)) = open else {
        trace::succeeded(&Span::current());
        return Ok(None);
    };
    let piece = match deadline {
        Some(deadline) => {
            timeout_at(deadline, generation.next()).await.map_err(|_| status::deadline_exceeded())
        }
        None => Ok(generation.next().await),
    };
    let piece = piece.and_then(|piece| Ok(piece?));
    let piece = piece.map_err(|status| failed(status, &mut track, &Span::current()))?;
    let goes_on = piece.finish.is_none();
    let mut response = response(&generation, piece);
    track.respond(&mut response, None, !goes_on);
    Ok(Some((response, goes_on.then_some((generation, track)))))
}

fn failed(status: Status, track: &mut Track, span: &Span) -> Status {
    trace::failed(span, status.message());
    track.end(|| status.clone());
    status
}

pub(crate) fn request(model: &LanguageModel, message: GenerateRequest) -> Result<TextRequest> {
    let turn = |v1::ChatMessage { role, content }| ChatMessage { role, content };
    let prompt = match message.input {
        Some(Input::Prompt(text)) => Prompt::Text(text),
        Some(Input::TokenIds(tokens)) => {
            Prompt::Tokens(model.token_ids(tokens.ids.into_iter().map(i64::from))?)
        }
        Some(Input::Chat(chat)) => Prompt::Chat(chat.messages.into_iter().map(turn).collect()),
        None => return Err(invalid!("expected one of `prompt`, `token_ids` and `chat`, got none")),
    };
    let sampling = message.sampling.unwrap_or_default();
    Ok(TextRequest {
        prompt,
        open_ended: sampling.max_tokens.is_none(),
        sampling: parameters(sampling),
        cumulative_logprob: false,
        echo: false,
        streams: true,
        priority: NonZeroU64::new(message.priority),
        timeout: Some(Duration::from_micros(message.queue_timeout_microseconds))
            .filter(|timeout| !timeout.is_zero()),
    })
}

fn parameters(sampling: Sampling) -> SamplingParams {
    let default = SamplingParams::default();
    SamplingParams {
        max_tokens: sampling.max_tokens.map_or(default.max_tokens, |tokens| tokens as usize),
        min_tokens: sampling.min_tokens as usize,
        temperature: sampling.temperature.unwrap_or(default.temperature),
        top_p: sampling.top_p.unwrap_or(default.top_p),
        top_k: sampling.top_k as usize,
        min_p: sampling.min_p,
        repetition_penalty: sampling.repetition_penalty.unwrap_or(default.repetition_penalty),
        presence_penalty: sampling.presence_penalty,
        frequency_penalty: sampling.frequency_penalty,
        seed: sampling.seed,
        stop: sampling.stop,
        stop_token_ids: sampling.stop_token_ids,
        ignore_eos: sampling.ignore_eos,
        skip_special_tokens: sampling.skip_special_tokens.unwrap_or(default.skip_special_tokens),
        include_stop_str_in_output: sampling.include_stop_str_in_output,
        logprobs: sampling.logprobs.map(|top| top as usize),
    }
}

fn response(generation: &Generation, piece: Piece) -> GenerateResponse {
    let logprob = |Logprob { token, logprob, rank }| v1::Logprob {
        token_id: token,
        text: generation.model.tokenizer.token_text(token),
        logprob,
        rank,
    };
    let finish_reason = match piece.finish {
        None => FinishReason::Unspecified,
        Some(Finish::Stop) => FinishReason::Stop,
        Some(Finish::Length) => FinishReason::Length,
    };
    GenerateResponse {
        text: piece.text,
        token_id: piece.token,
        finish_reason: finish_reason.into(),
        seed: generation.seed,
        prompt_tokens: generation.prompt_tokens as u32,
        generated_tokens: generation.generated_tokens as u32,
        logprobs: piece.logprobs.into_iter().map(logprob).collect(),
        cumulative_logprob: piece.cumulative_logprob,
    }
}
