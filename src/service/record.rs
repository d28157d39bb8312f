//! Copies a request, its responses and its end to the recorder.

use std::sync::Arc;

use prost::Message;

use crate::api::SequenceStatus;
use crate::memory::HostReservation;
use crate::recording::{REVISION, Recorder, Topic};
use crate::wire::proto::v1::{RecordedEnd, RecordedRequest, RecordedResponse};
use crate::wire::status::{self, Status};
use crate::wire::{AnyRequest, AnyResponse};

/// The most that the field `seed` takes.
const SEED_BYTES: usize = 11;

/// A request as it arrived, which waits for its seed before it is recorded.
pub struct RequestCopy {
    recorder: Arc<Recorder>,
    number: u64,
    /// `None` if the recorder had no room.
    data: Option<(Vec<u8>, HostReservation)>,
}

impl RequestCopy {
    /// Gives the request back. Lending it to the record spares a deep copy.
    pub fn new(recorder: Arc<Recorder>, stream: u64, request: AnyRequest) -> (Self, AnyRequest) {
        let (number, memory) = (recorder.number_request(), recorder.reserve(request.encoded_len()));
        let record =
            RecordedRequest { number, stream, seed: None, revision: REVISION, request: Some(request) };
        let data = memory.map(|memory| {
            let mut data = Vec::with_capacity(record.encoded_len() + SEED_BYTES);
            record.encode(&mut data).expect("a vector has room");
            (data, memory)
        });
        (Self { recorder, number, data }, record.request.expect("it was just put there"))
    }

    pub fn record(self, seed: Option<u64>) -> CallRecord {
        let Self { recorder, number, data } = self;
        let is_in_file = data.is_some();
        match data {
            Some((mut data, memory)) => {
                // Protobuf reads two messages end to end as one.
                RecordedRequest { seed, ..Default::default() }.encode(&mut data).expect("a vector has room");
                recorder.push(Topic::Requests, data, Some(memory));
            }
            None => recorder.leave_out(Topic::Requests),
        }
        CallRecord {
            recorder,
            number,
            is_in_file,
            responses_dropped: !is_in_file,
            position: None,
            sequence_status: None,
            status: None,
        }
    }
}

/// The rest of a request's record. Dropping it writes the end, as a cancellation unless [`Self::end`] says otherwise.
pub struct CallRecord {
    recorder: Arc<Recorder>,
    number: u64,
    is_in_file: bool,
    responses_dropped: bool,
    pub position: Option<u64>,
    pub sequence_status: Option<SequenceStatus>,
    status: Option<Status>,
}

impl CallRecord {
    /// Gives the response back.
    pub fn add(&mut self, response: AnyResponse) -> AnyResponse {
        // Once one is missing, later ones could not be told from it.
        let memory =
            if self.responses_dropped { None } else { self.recorder.reserve(response.encoded_len()) };
        self.responses_dropped = memory.is_none();
        if self.responses_dropped {
            self.recorder.leave_out(Topic::Responses);
            return response;
        }
        let record = RecordedResponse { number: self.number, response: Some(response) };
        self.recorder.push(Topic::Responses, record.encode_to_vec(), memory);
        record.response.expect("it was just put there")
    }

    pub fn end(mut self, status: Status) {
        self.status = Some(status);
    }
}

impl Drop for CallRecord {
    fn drop(&mut self) {
        if !self.is_in_file {
            return;
        }
        let microseconds = |SequenceStatus { lifetime, is_durable, .. }| {
            lifetime.as_micros().try_into().ok().filter(|_| !is_durable).unwrap_or(u64::MAX)
        };
        let end = RecordedEnd {
            number: self.number,
            position: self.position,
            responses_dropped: self.responses_dropped,
            start_position: self.sequence_status.map(|sequence_status| sequence_status.origin),
            lifetime_microseconds: self.sequence_status.map(microseconds),
            ..status::recorded_end(&self.status.take().unwrap_or_else(|| Status::cancelled("")))
        };
        self.recorder.push(Topic::Ends, end.encode_to_vec(), None);
    }
}
