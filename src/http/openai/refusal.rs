//! Errors as OpenAI's responses and events.

use axum::http::StatusCode;

use crate::api::Error;
use crate::http::Response;
use crate::http::failure::Failure;
use crate::http::send;
use crate::wire::openai::Refusal;

pub struct Refused {
    status: StatusCode,
    pub refusal: Refusal,
}

impl From<Failure> for Refused {
    fn from(Failure { status, error }: Failure) -> Self {
        Self { status, refusal: error.into() }
    }
}

impl From<Refusal> for Refused {
    fn from(Refusal { error, param }: Refusal) -> Self {
        let Failure { status, error } = error.into();
        // No request here commits anything, so one that a stop cut short may be sent again.
        let status = if status == StatusCode::CONFLICT { StatusCode::SERVICE_UNAVAILABLE } else { status };
        Self { status, refusal: Refusal { error, param } }
    }
}

impl From<Error> for Refused {
    fn from(error: Error) -> Self {
        Refusal::from(error).into()
    }
}

impl Refused {
    pub fn response(self) -> Response {
        let body = self.refusal.body(self.status.as_u16());
        Failure { status: self.status, error: self.refusal.error }.response(&body)
    }

    /// For a stream that has begun.
    pub fn event(&self) -> bytes::Bytes {
        send::event(&self.refusal.body(self.status.as_u16()))
    }
}

/// For a request that reached no route.
pub fn error_response(failure: &Failure) -> Response {
    Refused { status: failure.status, refusal: failure.error.clone().into() }.response()
}
