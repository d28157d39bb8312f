//! The Open Inference Protocol's REST form, with Triton's extensions.

mod infer;
mod route;

use axum::http::StatusCode;
use serde_json::{Value, json};

pub use route::Route;
use route::{Change, ModelAction};

use super::exchange::Exchange;
use super::failure::Failure;
use super::{Response, send};
use crate::api::{Delivery, Result};
use crate::wire::json::fields::{Fields, flag};
use crate::wire::json::{self, body};

pub fn error_body(failure: &Failure) -> Value {
    json!({"error": failure.error.to_string()})
}

pub async fn answer(route: Route, exchange: &mut Exchange) -> Result<Response, Failure> {
    let service = exchange.service.clone();
    let body = match route {
        Route::Live => return Ok(probe(json!({}), "live", service.is_live())),
        Route::Ready => return Ok(probe(json!({}), "ready", service.is_ready())),
        Route::Server => json::describe::server(&service.describe()),
        Route::Models => {
            let mut names: Vec<_> = service.index(true).into_iter().map(|row| row.name).collect();
            names.dedup();
            json!({"models": names})
        }
        Route::Index => {
            let only_ready = options(exchange, |mut fields| fields.take(&["ready"], flag)).await?;
            json::describe::index(&service.index(only_ready.unwrap_or(false)))
        }
        Route::Change(name, change) => {
            let parameters = options(exchange, parameter_names).await?.unwrap_or_default();
            match change {
                Change::Load => service
                    .load(&name, parameters.iter())
                    .await
                    .map(|()| json!({"name": name, "load": true}))?,
                Change::Unload => {
                    service.unload(&name).await.map(|()| json!({"name": name, "unload": true}))?
                }
            }
        }
        Route::Model { name, version, action } => match action {
            ModelAction::Metadata => json::describe::metadata(&service.metadata(&name, &version)?),
            ModelAction::Config => json::describe::config(&service.config(&name, &version)?),
            ModelAction::Statistics => json::describe::statistics(&service.statistics(&name, &version)?),
            ModelAction::Ready => {
                return Ok(probe(json!({"name": name}), "ready", service.is_model_ready(&name, &version)));
            }
            ModelAction::Infer(Delivery::Unary) => return infer::unary(exchange, name, version).await,
            ModelAction::Infer(Delivery::Stream) => return infer::stream(exchange, name, version).await,
        },
    };
    Ok(exchange.json_response(&body))
}

/// Triton's clients and Kubernetes read the status, and KServe's client reads the body.
fn probe(mut body: Value, key: &str, holds: bool) -> Response {
    body[key] = holds.into();
    let mut response = send::json(&body);
    if !holds {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
    }
    response
}

/// Reads something from a body that may be empty. Its memory is given back, since a load may take long.
async fn options<T: Send + 'static>(
    exchange: &mut Exchange,
    read: fn(Fields) -> Result<Option<T>>,
) -> Result<Option<T>, Failure> {
    let parse =
        move |json: &[u8]| if json.is_empty() { Ok(None) } else { read(body::fields(&body::text(json)?)?) };
    Ok(exchange.json(parse).await?.message)
}

fn parameter_names(mut fields: Fields) -> Result<Option<Vec<String>>> {
    let parameters = fields.take(&["parameters"], Fields::parse)?;
    Ok(parameters.map(|parameters| parameters.0.into_iter().map(|(name, _)| name).collect()))
}
