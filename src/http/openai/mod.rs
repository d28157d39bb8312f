//! OpenAI's routes, and vLLM's for tokens. `wire::openai` reads and writes their bodies.

mod completion;
mod refusal;
mod tokens;

use std::time::{SystemTime, UNIX_EPOCH};

use axum::http::Method;
use refusal::Refused;
pub use refusal::error_response;

use super::Response;
use super::exchange::Exchange;
use crate::wire::openai::{self as wire, Refusal, models};

pub enum Route {
    Models,
    Model(String),
    Complete(wire::Route),
    Tokenize,
    Detokenize,
}

impl Route {
    /// A model's name may hold slashes, escaped or not.
    pub fn of(path: &[&str]) -> Option<Self> {
        Some(match path {
            ["v1", "models"] => Self::Models,
            ["v1", "models", name @ ..] => Self::Model(name.join("/")),
            ["v1", "completions"] => Self::Complete(wire::Route::Completions),
            ["v1", "chat", "completions"] => Self::Complete(wire::Route::Chat),
            ["tokenize"] => Self::Tokenize,
            ["detokenize"] => Self::Detokenize,
            _ => return None,
        })
    }

    pub fn method(&self) -> Method {
        if matches!(self, Self::Models | Self::Model(_)) { Method::GET } else { Method::POST }
    }

    pub fn runs_model(&self) -> bool {
        matches!(self, Self::Complete(_))
    }
}

/// Whether a path is one of this API's, even if it names no route.
pub fn owns(path: &[&str]) -> bool {
    matches!(path, ["v1" | "tokenize" | "detokenize", ..])
}

/// It writes its own refusals, since they name the key that is at fault.
pub async fn answer(route: Route, exchange: &mut Exchange) -> Response {
    let runs_model = route.runs_model();
    try_answer(route, exchange).await.unwrap_or_else(|refused| {
        if runs_model {
            exchange.log_refusal(&refused.refusal.named_error());
        }
        refused.response()
    })
}

async fn try_answer(route: Route, exchange: &mut Exchange) -> Result<Response, Refused> {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    let registry = &exchange.service.registry;
    let started = now.saturating_sub(registry.started.elapsed()).as_secs();
    match route {
        Route::Models => {
            let languages: Vec<_> =
                registry.models().filter_map(|model| registry.find_language(&model.name, "")).collect();
            Ok(exchange
                .json_response(&models::list(languages.iter().map(|language| &*language.model), started)))
        }
        Route::Model(name) => {
            let language = registry.language(&name, "").map_err(Refusal::from_lookup)?;
            Ok(exchange.json_response(&models::describe(&language.model, started)))
        }
        Route::Complete(route) => completion::answer(route, exchange, now.as_secs()).await,
        Route::Tokenize => tokens::tokenize(exchange).await,
        Route::Detokenize => tokens::detokenize(exchange).await,
    }
}
