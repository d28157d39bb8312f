//! `/tokenize` and `/detokenize`.

use super::refusal::Refused;
use crate::api::Error;
use crate::http::Response;
use crate::http::exchange::Exchange;
use crate::service::Received;
use crate::wire::openai::tokenize::{Detokenize, Tokenize};
use crate::wire::openai::{Refusal, check_size};

pub async fn tokenize(exchange: &mut Exchange) -> Result<Response, Refused> {
    let Received { message, size, memory, .. } = exchange.json(|body| Ok(Tokenize::parse(body))).await?;
    let body = exchange.service.tokenize(Received { message: message?, size, memory, lease: None }).await;
    respond(exchange, body)
}

pub async fn detokenize(exchange: &mut Exchange) -> Result<Response, Refused> {
    let Received { message, size, memory, .. } = exchange.json(|body| Ok(Detokenize::parse(body))).await?;
    let body = exchange.service.detokenize(Received { message: message?, size, memory, lease: None }).await;
    respond(exchange, body)
}

fn respond(exchange: &Exchange, body: Result<String, Error>) -> Result<Response, Refused> {
    let body = body.map_err(Refusal::from_lookup)?;
    check_size(body.len(), exchange.frontend.messages.max_message_bytes, "send less at once")?;
    Ok(exchange.written_response(body))
}
