//! Copies requests and their answers to the recorder.

use std::sync::Arc;

use prost::Message;
use tonic::Status;

use super::proto::v1::{RecordedEnd, RecordedRequest, RecordedResponse};
use super::{AnyRequest, AnyResponse};
use crate::api::Standing;
use crate::memory::HostReservation;
use crate::recording::{Recorder, Topic};

/// The most that the field `seed` takes.
const SEED_BYTES: usize = 11;

/// Where one call's requests are recorded. The default is nowhere.
#[derive(Default, Clone)]
pub struct Tap {
    recorder: Option<Arc<Recorder>>,
    stream: u64,
}

impl Tap {
    pub fn single(recorder: &Option<Arc<Recorder>>) -> Self {
        Self { recorder: recorder.clone(), stream: 0 }
    }

    pub fn stream(recorder: &Option<Arc<Recorder>>) -> Self {
        Self { recorder: recorder.clone(), stream: recorder.as_deref().map_or(0, Recorder::number_stream) }
    }

    /// Copies a request before decoding takes it apart.
    pub fn copy<M: Default + Recordable<AnyRequest>>(&self, message: &mut M) -> Draft {
        let Some(recorder) = &self.recorder else { return Draft::default() };
        let number = recorder.number_request();
        let data = recorder.reserve(message.encoded_len()).map(|memory| {
            let data = message.lend(|request| {
                let record =
                    RecordedRequest { number, stream: self.stream, seed: None, request: Some(request) };
                let mut data = Vec::with_capacity(record.encoded_len() + SEED_BYTES);
                record.encode(&mut data).expect("a vector has room");
                (data, record.request)
            });
            (data, memory)
        });
        Draft(Some((recorder.clone(), number, data)))
    }
}

/// A message that can stand in a record for a moment, which spares a deep copy.
pub trait Recordable<Any>: Message {
    fn lend(&mut self, encode: impl FnOnce(Any) -> (Vec<u8>, Option<Any>)) -> Vec<u8>;
}

macro_rules! recordable {
    ($message:ty, $any:ident::$variant:ident) => {
        impl Recordable<$any> for $message {
            fn lend(&mut self, encode: impl FnOnce($any) -> (Vec<u8>, Option<$any>)) -> Vec<u8> {
                let (data, returned) = encode($any::$variant(std::mem::take(self)));
                if let Some($any::$variant(message)) = returned {
                    *self = message;
                }
                data
            }
        }
    };
}

recordable!(super::proto::inference::ModelInferRequest, AnyRequest::Infer);
recordable!(super::proto::inference::ModelInferResponse, AnyResponse::Infer);
recordable!(super::proto::v1::GenerateRequest, AnyRequest::Generate);
recordable!(super::proto::v1::GenerateResponse, AnyResponse::Generate);

/// A request that waits only for its seed. It has no data if the recorder had no room.
#[derive(Default)]
pub struct Draft(Option<(Arc<Recorder>, u64, Option<Encoded>)>);

type Encoded = (Vec<u8>, HostReservation);

impl Draft {
    pub fn record(self, seed: Option<u64>) -> Track {
        let Some((recorder, number, data)) = self.0 else { return Track(None) };
        let is_in_file = data.is_some();
        match data {
            Some((mut data, memory)) => {
                // Protobuf reads two messages end to end as one.
                RecordedRequest { seed, ..Default::default() }.encode(&mut data).expect("a vector has room");
                recorder.push(Topic::Requests, data, Some(memory));
            }
            None => recorder.leave_out(Topic::Requests),
        }
        let end = RecordedEnd { number, responses_dropped: !is_in_file, ..Default::default() };
        Track(Some(Open { recorder, is_in_file, end }))
    }
}

/// One request's place in the recording. Dropping it before the end records a cancellation.
pub struct Track(Option<Open>);

struct Open {
    recorder: Arc<Recorder>,
    is_in_file: bool,
    end: RecordedEnd,
}

impl Track {
    pub fn respond(&mut self, message: &mut impl Recordable<AnyResponse>, position: Option<u64>, last: bool) {
        let Some(Open { recorder, end, .. }) = &mut self.0 else { return };
        end.position = position;
        // Once one is missing, later ones could not be told from it.
        let memory = if end.responses_dropped { None } else { recorder.reserve(message.encoded_len()) };
        end.responses_dropped = memory.is_none();
        if end.responses_dropped {
            recorder.leave_out(Topic::Responses);
        } else {
            let data = message.lend(|response| {
                let record = RecordedResponse { number: end.number, response: Some(response) };
                (record.encode_to_vec(), record.response)
            });
            recorder.push(Topic::Responses, data, memory);
        }
        if last {
            self.end(|| Status::ok(""));
        }
    }

    pub fn stand(&mut self, standing: Option<Standing>) {
        if let Some((Open { end, .. }, Standing { origin, lifetime })) = self.0.as_mut().zip(standing) {
            end.start_position = Some(origin);
            end.lifetime_microseconds = Some(lifetime.as_micros().try_into().unwrap_or(u64::MAX));
        }
    }

    pub fn end(&mut self, status: impl FnOnce() -> Status) {
        if let Some(Open { recorder, is_in_file: true, end }) = self.0.take() {
            let status = status();
            let end = RecordedEnd { code: status.code().into(), message: status.message().to_owned(), ..end };
            recorder.push(Topic::Ends, end.encode_to_vec(), None);
        }
    }
}

impl Drop for Track {
    fn drop(&mut self) {
        self.end(|| Status::cancelled(""));
    }
}
