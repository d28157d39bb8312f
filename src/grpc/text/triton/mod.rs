//! The text convention of Triton's vLLM backend: a prompt and its options as tensors, with no row axis.

pub(crate) mod inputs;
pub(crate) mod outputs;

use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::stream::{BoxStream, StreamExt, TryStreamExt, once, try_unfold};

use super::generation::{Admitted, Generation};
use crate::api::{Advertise, DType, Delivery, Event, Message, ModelInfo, Result, TensorInfo, draw_seed};
use crate::grpc::decode::{self, Envelope};
use crate::grpc::proto::inference::ModelInferRequest;
use crate::registry::{Language, Registry};
use outputs::{Gathered, Wanted};

pub const PLATFORM: &str = "huggingface_safetensors";

/// A tensor's name, type and one dimension.
type Spec = (&'static str, DType, i64);

pub fn info() -> ModelInfo {
    let tensor = |(name, dtype, size): Spec| TensorInfo { name: name.into(), dtype, dims: vec![size] };
    ModelInfo {
        platform: PLATFORM,
        max_batch: 0,
        inputs: inputs::SPECS.map(tensor).into(),
        outputs: outputs::SPECS.map(tensor).into(),
        advertise: Advertise::Decoupled,
        max_wait: Duration::ZERO,
        idle_timeout: Duration::ZERO,
    }
}

/// The events of one request to a language model. Dropping it cancels the request.
pub struct TextCall {
    events: BoxStream<'static, Event>,
    pub held_bytes: usize,
    /// `None` for a request that could not be read.
    pub seed: Option<u64>,
}

impl TextCall {
    pub fn start(
        registry: &Registry,
        language: Language,
        message: ModelInferRequest,
        delivery: Delivery,
    ) -> (Envelope, Self) {
        let parameters = inputs::sampling_keys(&message.parameters);
        let (envelope, incoming) = decode::request(message, delivery);
        let mut read = inputs::read(&language.model, &envelope, incoming, parameters);
        let seed =
            read.as_mut().ok().map(|(request, _)| *request.sampling.seed.get_or_insert_with(draw_seed));
        let wanted = read.as_ref().map(|&(_, wanted)| wanted).unwrap_or_default();
        let admitted = Admitted::new(registry, language, read.map(|(request, _)| request));
        let held_bytes = admitted.as_ref().map_or(0, Admitted::held_bytes);
        let messages =
            move |generation| try_unfold(generation, move |generation| next_message(generation, wanted));
        let events = once(async move { admitted?.start().await.map(messages) }).try_flatten().boxed();
        (envelope, Self { events, held_bytes, seed })
    }

    pub fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<Event> {
        self.events.poll_next_unpin(context).map(|event| event.expect("a call is not polled after its end"))
    }
}

async fn next_message(mut generation: Generation, wanted: Wanted) -> Result<Option<(Message, Generation)>> {
    let mut gathered = Gathered::default();
    loop {
        let piece = generation.next().await?;
        let last = piece.finish.is_some();
        gathered.add(piece, &generation, wanted);
        if last || wanted.each_piece {
            return Ok(Some((gathered.into_message(&generation, wanted)?, generation)));
        }
        // Pieces may be ready faster than their logprobs are written out.
        tokio::task::coop::consume_budget().await;
    }
}
