//! Errors as gRPC statuses.

use tonic::{Code, Status};

use crate::api::Error;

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

pub fn deadline_exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}
