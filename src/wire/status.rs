//! Errors as gRPC statuses.

use tonic::metadata::MetadataValue;
pub use tonic::{Code, Status};

use super::proto::v1::RecordedEnd;
use crate::api::Error;

/// The trailer that holds the name of an error's [`crate::api::Reason`].
pub const REASON: &str = "stepserve-reason";

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) | Error::ContextOverflow(_) | Error::UnknownSequence(_) => {
                Code::InvalidArgument
            }
            Error::NotFound(_) => Code::NotFound,
            Error::Precondition(_) | Error::PartlyDone(_) => Code::FailedPrecondition,
            Error::NotFinite(_) => Code::OutOfRange,
            Error::TooLarge(_) => Code::ResourceExhausted,
            Error::Unavailable(_) | Error::Stopping { committed: false, .. } => Code::Unavailable,
            Error::Aborted(_) | Error::Stopping { committed: true, .. } => Code::Aborted,
            Error::Unauthenticated(_) => Code::Unauthenticated,
            Error::Forbidden(_) => Code::PermissionDenied,
            Error::Unsupported(_) => Code::Unimplemented,
            Error::Internal(_) => Code::Internal,
            Error::Cancelled(_) => Code::Cancelled,
        };
        let mut status = Self::new(code, error.to_string());
        if let Some(reason) = error.reason() {
            status.metadata_mut().insert(REASON, MetadataValue::from_static(reason.name()));
        }
        status
    }
}

/// A code as [`Error::label`] spells it.
pub fn label(code: Code) -> String {
    let words = format!("{code:?}").chars().fold(String::new(), |mut label, letter| {
        label.extend(letter.is_uppercase().then_some('_'));
        label.push(letter.to_ascii_lowercase());
        label
    });
    words[1..].to_owned()
}

pub fn reason(status: &Status) -> Option<&str> {
    status.metadata().get(REASON)?.to_str().ok()
}

/// How a request ended, for a recording.
pub fn recorded_end(status: &Status) -> RecordedEnd {
    RecordedEnd {
        code: status.code().into(),
        message: status.message().to_owned(),
        reason: Some(reason(status).unwrap_or_default().to_owned()),
        ..Default::default()
    }
}
