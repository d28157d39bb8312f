//! What a result was made from, as each result stores it: `1:REQUEST:MODEL:FLAGS`.

use std::fmt;

use prost::Message;

use crate::api::{Delivery, Fingerprint, Result, invalid, quoted};
use crate::replay::job::Job;
use crate::wire::AnyRequest;

const VERSION: &str = "1";

pub struct ResultFingerprint<'a> {
    pub request: &'a str,
    /// Empty if the server did not list the model.
    pub model: &'a str,
    /// Those of the command line that change a result.
    pub flags: &'a str,
}

impl<'a> ResultFingerprint<'a> {
    /// The oldest results have none.
    pub fn parse(text: &'a str) -> Result<Option<Self>> {
        match text.splitn(4, ':').collect::<Vec<_>>()[..] {
            [""] => Ok(None),
            [VERSION, request, model, flags] => Ok(Some(Self { request, model, flags })),
            _ => Err(invalid!(
                "expected a fingerprint of version {VERSION}, got {}; resume with a newer stepserve",
                quoted(text)
            )),
        }
    }
}

impl fmt::Display for ResultFingerprint<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{VERSION}:{}:{}:{}", self.request, self.model, self.flags)
    }
}

/// Of the request as the file gives it, however the file was saved. Its time of arrival tells two recordings of the
/// same requests apart, whose answers may differ.
pub fn of_request(job: &Job) -> String {
    let mut fingerprint = Fingerprint::default();
    fingerprint.add(&match &job.request {
        AnyRequest::Infer(request) => request.encode_to_vec(),
        AnyRequest::Generate(request) => [&request.encode_to_vec(), job.chat_id.as_bytes()].concat(),
    });
    let arrival_ns = job.recorded.as_ref().map(|recorded| recorded.arrival_ns);
    for number in [Some(u64::from(job.delivery == Delivery::Stream)), job.seed, arrival_ns] {
        fingerprint.add(&number.unwrap_or(0).to_le_bytes());
    }
    fingerprint.finish()
}
