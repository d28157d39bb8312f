//! `/v1/completions` and `/v1/chat/completions`: a call to the service for each prompt, and one answer for them all.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::{self, BoxStream, SelectAll};

use super::refusal::Refused;
use crate::api::{Delivery, Result, draw_seed};
use crate::http::Response;
use crate::http::exchange::Exchange;
use crate::memory::HostReservation;
use crate::service::{Call, Origin, Received, Service, wait};
use crate::wire::openai::{Answer, Refusal, Request, Requests, Route};
use crate::wire::proto::v1::{GenerateRequest, GenerateResponse};
use crate::wire::{AnyRequest, AnyResponse};

/// The rest of a list waits here, so that it neither fills the queue nor goes ahead of every other client.
const RUNNING_PROMPTS: usize = 64;
/// An answer's memory is reserved in steps of this size. A stream of plain text never needs one.
const MEMORY_STEP_BYTES: usize = 16 << 10;

pub async fn answer(route: Route, exchange: &mut Exchange, now_seconds: u64) -> Result<Response, Refused> {
    let Received { message, size, memory, lease } =
        exchange.json(move |body| Ok(Request::parse(route, body))).await?;
    // Its client is no longer sending, however long the answer takes.
    drop(lease);
    let (request, service) = (message?, exchange.service.clone());
    let model = match service.registry.language(request.model(), "") {
        Ok(language) => language.model,
        Err(error) => {
            // The service refuses it too, and so traces and records it.
            let first = request.with_defaults(&Default::default())?.next().unwrap_or_default();
            let received = Received { message: AnyRequest::Generate(first), size, memory, lease: None };
            _ = Call::start(&service, received, &exchange.origin(Delivery::Unary)).await?.queued().await;
            return Err(Refusal::from_lookup(error).into());
        }
    };
    let waiting = request.with_defaults(model.tokenizer.sampling_defaults())?;
    let (is_streamed, messages) = (waiting.is_streamed(), exchange.frontend.messages.clone());
    let id = u128::from(draw_seed()) << 64 | u128::from(draw_seed());
    let answer = Answer::new(
        &waiting,
        (&model.name, model.tokenizer.clone()),
        (id, now_seconds),
        messages.max_message_bytes,
    );
    let calls = Calls {
        origin: exchange.origin(if is_streamed { Delivery::Stream } else { Delivery::Unary }),
        service,
        waiting,
        body_bytes: size,
        memory,
        running: SelectAll::new(),
    };
    let completion = Box::new(Completion { calls, answer, memory: messages.host().empty() });
    let context_tokens = model.context_tokens;
    let refuse = move |error| Refused::from(Refusal::from_model(error, context_tokens));
    if !is_streamed {
        return Ok(exchange.written_response(completion.whole().await.map_err(refuse)?));
    }

    // Until there is something to send, an error can still have its status.
    let (first, rest) = completion.next_events().await.map_err(refuse)?;
    let rest = stream::unfold(rest, move |rest| async move {
        Some(rest?.next_events().await.unwrap_or_else(|error| (refuse(error).event(), None)))
    });
    Ok(exchange.events(stream::iter([first]).chain(rest)))
}

/// Dropping it cancels every call.
struct Calls {
    service: Arc<Service>,
    origin: Origin,
    waiting: Requests,
    body_bytes: usize,
    /// Covers the prompts that wait.
    memory: HostReservation,
    /// Each response comes with the number of its prompt.
    running: SelectAll<BoxStream<'static, (usize, Result<AnyResponse>)>>,
}

impl Calls {
    async fn next(&mut self, answer: &mut Answer) -> Result<Option<(usize, GenerateResponse)>> {
        loop {
            while self.running.len() < RUNNING_PROMPTS
                && let Some(request) = self.waiting.next()
            {
                Box::pin(self.start(answer.begin_prompt(&request), request)).await?;
            }
            match self.running.next().await {
                Some((prompt, Ok(AnyResponse::Generate(response)))) => return Ok(Some((prompt, response))),
                Some((_, Ok(AnyResponse::Infer(_)))) => unreachable!("an answer has the form of its request"),
                Some((_, Err(error))) => return Err(error),
                None if self.waiting.len() == 0 => return Ok(None),
                None => {}
            }
        }
    }

    async fn start(&mut self, prompt: usize, request: GenerateRequest) -> Result<()> {
        let mut memory = self.service.registry.queue_budget.host().empty();
        let is_last = self.waiting.len() == 0;
        if is_last {
            mem::swap(&mut memory, &mut self.memory);
        }
        let received =
            Received { message: AnyRequest::Generate(request), size: self.body_bytes, memory, lease: None };
        let mut call = Call::start(&self.service, received, &self.origin).await?;
        let subject = (prompt > 0 || !is_last).then(|| format!("`prompt[{prompt}]`"));
        call.queued().await.map_err(|error| error.about_any(subject))?;
        self.running.push(call.responses().map(move |response| (prompt, response)).boxed());
        Ok(())
    }
}

/// It is boxed, and passed by value, so that it can go to another thread.
struct Completion {
    calls: Calls,
    answer: Answer,
    /// Covers the answer.
    memory: HostReservation,
}

impl Completion {
    async fn whole(mut self: Box<Self>) -> Result<String> {
        while let Some((prompt, response)) = self.calls.next(&mut self.answer).await? {
            (self, _) = self.add(prompt, response).await?;
        }
        wait::offload(self.memory.bytes(), move || self.answer.body()).await?
    }

    /// At least one event, and itself unless they are the last.
    async fn next_events(mut self: Box<Self>) -> Result<(Bytes, Option<Box<Self>>)> {
        while let Some((prompt, response)) = self.calls.next(&mut self.answer).await? {
            let events;
            (self, events) = self.add(prompt, response).await?;
            if !events.is_empty() {
                return Ok((events.into(), Some(self)));
            }
        }
        Ok((self.answer.last_events().into(), None))
    }

    /// Returns the events that a stream now has to send.
    async fn add(
        mut self: Box<Self>,
        prompt: usize,
        response: GenerateResponse,
    ) -> Result<(Box<Self>, String)> {
        let added_bytes = self.answer.added_bytes(prompt, &response);
        let needed = self.answer.memory_bytes(added_bytes);
        if needed > self.memory.bytes().max(MEMORY_STEP_BYTES) {
            let reserved = wait::for_memory(&self.memory, needed.next_multiple_of(MEMORY_STEP_BYTES)).await;
            reserved.map_err(|error| error.about("writing the answer"))?;
        }
        wait::offload(added_bytes, move || {
            let events = self.answer.add(prompt, response)?;
            if added_bytes > MEMORY_STEP_BYTES {
                self.memory.resize(self.answer.memory_bytes(0).min(self.memory.bytes()));
            }
            Ok((self, events))
        })
        .await?
    }
}
