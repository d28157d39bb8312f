//! The part of a request's start that takes time in proportion to its size.

use super::Service;
use super::admit::Decoded;
use super::record::RequestCopy;
use super::shared_memory::{SharedInputs, SharedOutputs};
use crate::api::{Delivery, Error, Result};
use crate::wire::AnyRequest;
use crate::wire::decode::Envelope;
use crate::worker::Permit;

/// A request that has been completed from shared memory, copied for the recorder, and decoded.
pub struct Read {
    pub copy: Option<RequestCopy>,
    pub envelope: Envelope,
    pub request: Decoded,
    pub shared: Option<(SharedOutputs, Permit)>,
}

impl Read {
    pub fn new(
        service: &Service,
        mut message: AnyRequest,
        shared: Option<Result<SharedInputs>>,
        stream: u64,
        delivery: Delivery,
    ) -> Self {
        let shared = match (shared, &mut message) {
            (Some(shared), AnyRequest::Infer(infer)) => shared
                .and_then(|shared| shared.copy_into(infer, service.registry.queue_budget.host()))
                .map(Some),
            _ => Ok(None),
        };
        // One that had no room for its inputs is left out, as a message with no room is. Any other refusal recurs in
        // a replay, which has no regions.
        let is_recorded = matches!(shared, Ok(_) | Err(Error::Invalid(_)));
        let (copy, message) = match service.settings.recorder.clone().filter(|_| is_recorded) {
            Some(recorder) => {
                let (copy, message) = RequestCopy::new(recorder, stream, message);
                (Some(copy), message)
            }
            None => (None, message),
        };
        let (envelope, mut request) = Decoded::new(&service.registry, message, delivery);
        let shared = shared.map_err(|refusal| request.refuse(refusal)).unwrap_or_default();
        Self { copy, envelope, request, shared }
    }
}
