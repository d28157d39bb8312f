//! One request to play, with what is known of how it went when it was recorded.

use std::time::Duration;

use prost::Message;

use crate::api::{Delivery, Result, SequenceId, invalid, quoted};
use crate::recording::StoredMessage;
use crate::wire::proto::inference::ModelInferRequest;
use crate::wire::proto::inference::infer_parameter::ParameterChoice as Choice;
use crate::wire::proto::v1::RecordedResponse;
use crate::wire::status::Code;
use crate::wire::{AnyRequest, AnyResponse};

/// A sequence belongs to a model.
pub type SequenceKey = (String, SequenceId);

pub struct Job {
    /// Its number in the recording, or its line.
    pub number: u64,
    /// Since the file's first request that has a time.
    pub at: Option<Duration>,
    /// How far through the file it stands, from 0 to 1.
    pub share: f64,
    pub request: AnyRequest,
    /// A chat line's `id`, for which `Generate` has no field.
    pub chat_id: String,
    pub delivery: Delivery,
    /// The model that it will reach, even if it names none.
    pub model: String,
    /// What its result is made from. Empty unless results are written.
    pub fingerprint: String,
    /// It is for a language model.
    pub is_text: bool,
    pub seed: Option<u64>,
    /// The number of its sequence. Unlike an id, a number is never used again.
    pub sequence_number: Option<u64>,
    /// That of the sequence that it branches from. A source that is not live gets a number that nothing has.
    pub source_number: Option<u64>,
    /// What a shard takes whole: a lone request, or a sequence with all that branches from it.
    pub unit: u64,
    /// No later request belongs to its sequence.
    pub closes: bool,
    /// It continued or branched from an id that was not live, and so must reach no sequence now.
    pub missed_sequence: bool,
    /// It starts a sequence on a server that might otherwise make it durable.
    pub declines_store: bool,
    pub role: Role,
    /// Outputs that were asked for only to count tokens, or to see where rows ended.
    pub added_outputs: Vec<&'static str>,
    pub recorded: Option<Recorded>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    /// One of the file's requests, with a result to come.
    Counted,
    /// Its result is already written. It runs again only to rebuild its sequence's state.
    Repeat {
        /// No request of that sequence failed the first time.
        must_succeed: bool,
    },
    /// Not in the file: it ends a sequence where the recorded server let it expire.
    Expiry,
}

pub struct Recorded {
    pub arrival_ns: u64,
    pub expected: Expected,
    /// Which corrections its responses have.
    pub revision: u32,
    /// How many responses the file holds.
    pub count: usize,
    /// Those responses, if they are to be compared.
    pub responses: Vec<StoredMessage>,
    /// There were no others.
    pub has_all: bool,
    /// It is to be cancelled after `count` responses or, if that is none, after this long.
    pub cancel_after: Option<Duration>,
    /// The steps that it committed before it was interrupted, where a later request of its sequence shows them.
    pub committed_steps: Option<u64>,
}

pub enum Expected {
    Success,
    Failure(Code, String),
    /// It was cancelled, cut off or turned away, so nothing is known beyond its responses.
    Prefix,
    /// Its sequence's state depends on something that the file lacks.
    Unknown,
}

impl Job {
    pub fn new(number: u64, at: Option<Duration>, request: AnyRequest, delivery: Delivery) -> Self {
        Self {
            is_text: matches!(request, AnyRequest::Generate(_)),
            closes: matches!(&request, AnyRequest::Infer(request) if request.flag("sequence_end")),
            number,
            at,
            share: 0.0,
            chat_id: String::new(),
            model: String::new(),
            fingerprint: String::new(),
            request,
            delivery,
            seed: None,
            sequence_number: None,
            source_number: None,
            unit: 0,
            missed_sequence: false,
            declines_store: false,
            role: Role::Counted,
            added_outputs: Vec::new(),
            recorded: None,
        }
    }

    pub fn expiry((model_name, id): SequenceKey, at: Duration) -> Self {
        let mut request = ModelInferRequest { model_name, ..Default::default() };
        request.set("sequence_id", id.into());
        request.set("sequence_end", Choice::BoolParam(true));
        request.set("steps", Choice::Int64Param(0));
        Self { role: Role::Expiry, ..Self::new(0, Some(at), AnyRequest::Infer(request), Delivery::Unary) }
    }

    pub fn id(&self) -> &str {
        self.infer().map_or(&self.chat_id, |request| &request.id)
    }

    pub fn is_counted(&self) -> bool {
        self.role == Role::Counted
    }

    pub fn infer(&self) -> Option<&ModelInferRequest> {
        if let AnyRequest::Infer(request) = &self.request { Some(request) } else { None }
    }

    pub fn sequence(&self) -> Option<SequenceKey> {
        sequence_of(&self.request)
    }

    pub fn source(&self) -> Option<SequenceKey> {
        source_of(&self.request)
    }

    /// The sequences among whose requests it takes its turn.
    pub fn sequence_numbers(&self) -> impl Iterator<Item = u64> + use<> {
        let source = self.source_number.filter(|&source| Some(source) != self.sequence_number);
        self.sequence_number.into_iter().chain(source)
    }

    pub fn starts(&self) -> bool {
        self.infer().is_some_and(|request| request.flag("sequence_start"))
    }

    /// Roughly what it holds in memory.
    pub fn bytes(&self) -> usize {
        1024 + self.request.encoded_len()
    }

    /// Enough for a person to find it in the file.
    pub fn title(&self) -> String {
        let kind = if self.recorded.is_some() { "request" } else { "line" };
        let id = (!self.id().is_empty()).then(|| format!("id {}", quoted(self.id())));
        let model =
            (!self.request.model().is_empty()).then(|| format!("model {}", quoted(self.request.model())));
        let sequence = self.sequence().map(|(_, id)| id.to_string());
        let details: Vec<_> = [id, model, sequence].into_iter().flatten().collect();
        match details.is_empty() {
            true => format!("{kind} {}", self.number),
            false => format!("{kind} {} ({})", self.number, details.join(", ")),
        }
    }
}

pub fn sequence_of(request: &AnyRequest) -> Option<SequenceKey> {
    let AnyRequest::Infer(request) = request else { return None };
    request.sequence().map(|id| (request.model_name.clone(), id))
}

pub fn source_of(request: &AnyRequest) -> Option<SequenceKey> {
    let AnyRequest::Infer(request) = request else { return None };
    request.source().map(|id| (request.model_name.clone(), id))
}

/// From a slice, so that the result does not keep the whole chunk that it came in.
pub fn decode<M: Message + Default>(data: &[u8]) -> Result<M> {
    M::decode(data).map_err(|error| invalid!("the recording is damaged: {error}"))
}

pub fn read_response(stored: &StoredMessage) -> Result<AnyResponse> {
    let record: RecordedResponse = decode(&stored.read()?)?;
    record.response.ok_or_else(|| invalid!("the recording is damaged: a response is empty"))
}
