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

/// Rewords tonic's own status for a message that is too large, which does not name the flag.
pub fn reword(status: &Status, max_message_bytes: usize) -> Option<Status> {
    match status.code() {
        Code::OutOfRange | Code::ResourceExhausted if status.message().starts_with("Error") => {
            let limit = show_size(max_message_bytes);
            Some(Status::resource_exhausted(format!(
                "the message is larger than the {limit} of --max-message ({})",
                status.message()
            )))
        }

        _ => None,
    }
}

pub fn deadline_exceeded() -> Status {
    Status::deadline_exceeded("the call's deadline passed")
}
