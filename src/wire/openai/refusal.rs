//! OpenAI's error body.

use serde_json::{Value, json};

use crate::api::{Error, quoted};

pub type Result<T> = std::result::Result<T, Refusal>;

/// An error, and the part of the request that it is about.
#[derive(Debug, Clone, PartialEq)]
pub struct Refusal {
    pub error: Error,
    /// Such as `messages[0].content`.
    pub param: Option<String>,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, param: None }
    }
}

impl Refusal {
    /// Says that the error lies within this key, or this index in brackets.
    pub(super) fn within(self, outer: &str) -> Self {
        let inner = self.param.unwrap_or_default();
        let dot = if inner.is_empty() || inner.starts_with('[') { "" } else { "." };
        Self { error: self.error, param: Some(format!("{outer}{dot}{inner}")) }
    }

    pub(super) fn of(key: &str, error: Error) -> Self {
        Self::from(error).within(key)
    }

    /// The error, with the name of what it is about.
    pub fn named_error(&self) -> Error {
        let name = self.param.as_deref().map(quoted);
        self.error.clone().about_any(name.filter(|name| !self.error.to_string().contains(name)))
    }

    /// `status` is the HTTP status that the error has, or would have had before the answer began.
    pub fn body(&self, status: u16) -> Value {
        let kind = match status {
            401 => "authentication_error",
            403 => "permission_error",
            500.. => "server_error",
            _ => "invalid_request_error",
        };
        let code = match &self.error {
            Error::ContextOverflow(_) => "context_length_exceeded",
            Error::NotFound(_) if self.param.is_some() => "model_not_found",
            Error::Unauthenticated(_) => "invalid_api_key",
            other => other.label(),
        };
        let message = self.named_error().to_string();
        json!({"error": {"message": message, "type": kind, "param": self.param, "code": code}})
    }

    /// For an error that a model gave. Libraries know an overflow by OpenAI's code, or by these words of its message.
    pub fn from_model(error: Error, context_tokens: usize) -> Self {
        match error {
            Error::ContextOverflow(_) => error
                .about(format_args!("This model's maximum context length is {context_tokens} tokens"))
                .into(),
            other => Self::from_lookup(other),
        }
    }

    /// For an error in finding the model that a request names.
    pub fn from_lookup(error: Error) -> Self {
        Self { param: matches!(error, Error::NotFound(_)).then(|| "model".into()), error }
    }
}
