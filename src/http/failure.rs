//! Errors as HTTP statuses and headers. Each API has a body of its own.

use axum::http::{HeaderValue, StatusCode, header};
use serde::Serialize;

use super::{Response, send};
use crate::api::Error;
use crate::net::Compression;

/// Several gRPC codes share a status, and a client may need to tell them apart.
pub const CODE: &str = "stepserve-code";
pub const REASON: &str = crate::wire::status::REASON;

#[derive(Debug)]
pub struct Failure {
    pub status: StatusCode,
    pub error: Error,
}

impl From<Error> for Failure {
    /// Clients and proxies resend on 503, so only an error that has committed no step gets it.
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Invalid(_) | Error::ContextOverflow(_) | Error::UnknownSequence(_) => {
                StatusCode::BAD_REQUEST
            }
            Error::Unauthenticated(_) => StatusCode::UNAUTHORIZED,
            Error::Forbidden(_) => StatusCode::FORBIDDEN,
            Error::NotFound(_) => StatusCode::NOT_FOUND,
            Error::Cancelled(_) => StatusCode::REQUEST_TIMEOUT,
            Error::Precondition(_)
            | Error::PartlyDone(_)
            | Error::Aborted(_)
            | Error::Stopping { committed: true, .. } => StatusCode::CONFLICT,
            Error::TooLarge(_) => StatusCode::PAYLOAD_TOO_LARGE,
            Error::NotFinite(_) => StatusCode::UNPROCESSABLE_ENTITY,
            Error::Internal(_) => StatusCode::INTERNAL_SERVER_ERROR,
            Error::Unsupported(_) => StatusCode::NOT_IMPLEMENTED,
            Error::Unavailable(_) | Error::Stopping { committed: false, .. } => {
                StatusCode::SERVICE_UNAVAILABLE
            }
        };
        Self { status, error }
    }
}

impl Failure {
    pub fn response(&self, body: &impl Serialize) -> Response {
        let mut response = send::json(body);
        *response.status_mut() = self.status;
        let advice = match self.status {
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            StatusCode::UNSUPPORTED_MEDIA_TYPE => Some((header::ACCEPT_ENCODING, Compression::ACCEPTED)),
            StatusCode::SERVICE_UNAVAILABLE => Some((header::RETRY_AFTER, "1")),
            _ => None,
        };
        let headers = response.headers_mut();
        headers.extend(advice.map(|(name, value)| (name, HeaderValue::from_static(value))));
        headers.insert(CODE, HeaderValue::from_static(self.error.label()));
        if let Some(reason) = self.error.reason() {
            headers.insert(REASON, HeaderValue::from_static(reason.name()));
        }
        response
    }
}
