//! Errors as gRPC statuses.

use tonic::{Code, Status};

use crate::api::Error;
use crate::api::units::show_size;

impl From<Error> for Status {
    fn from(error: Error) -> Self {
        let code = match error {
            Error::Invalid(_) => Code::InvalidArgument,
            Error::NotFound(_) => Code::NotFound,
            Error::WrongPosition(_) => Code::FailedPrecondition,
            Error::TooLarge(_) => Code::ResourceExhausted,
            Error::Unavailable(_) => Code::Unavailable,
            Error::Aborted(_) => Code::Aborted,
            Error::Forbidden(_) => Code::PermissionDenied,
            Error::Unsupported(_) => Code::Unimplemented,
            Error::Internal(_) => Code::Internal,
            Error::Cancelled(_) => Code::Cancelled,
        };
        Self::new(code, error.to_string())
    }
}

/// Gives tonic's own status for a message that is too large the code that gRPC prescribes.
pub fn recode(status: &Status) -> Option<Status> {
    let is_about_size = matches!(status.code(), Code::OutOfRange | Code::ResourceExhausted);
    (is_about_size && status.message().starts_with("Error"))
        .then(|| Status::resource_exhausted(status.message()))
}

/// The same, for a call that `--max-message` bounds, whose flag tonic does not name.
pub fn reword(status: &Status, max_message_bytes: usize) -> Option<Status> {
    recode(status).map(|status| {
        let (limit, cause) = (show_size(max_message_bytes), status.message());
        Status::resource_exhausted(format!(
            "the message is larger than the {limit} of --max-message ({cause})"
        ))
    })
}

pub fn deadline_exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}
