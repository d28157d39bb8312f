//! `infer` and `infer_stream`.

use axum::http::header;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use serde_json::json;

use crate::api::{Delivery, Error, Result, invalid, quoted};
use crate::http::exchange::{Exchange, JSON_COST, parse_body};
use crate::http::failure::Failure;
use crate::http::{Response, send};
use crate::net::SMALL_BYTES;
use crate::service::{self, Call, Origin, Received, wait};
use crate::wire::json::body::{self, BinaryOutputs};
use crate::wire::json::measure::Parsed;
use crate::wire::json::pieces::JsonPieces;
use crate::wire::proto::inference::ModelInferResponse;
use crate::wire::{AnyRequest, AnyResponse, encode};

/// In both directions, the length of the JSON that binary tensors follow.
const JSON_LENGTH: &str = "inference-header-content-length";
const ENDS: &str = "a call ends with a response or an error";

pub async fn unary(exchange: &mut Exchange, name: String, version: String) -> Result<Response, Failure> {
    let (call, binary) = start(exchange, name, version, Delivery::Unary).await?;
    let response = call.responses().next().await.expect(ENDS)?;
    let (json, tensors) = JsonPieces::new(counted(response, &exchange.counter(Delivery::Unary)), &binary);
    let (work_bytes, tensor_bytes) =
        (json.tensor_bytes() * JSON_COST, tensors.iter().map(Bytes::len).sum::<usize>());
    if tensors.is_empty() && json.tensor_bytes() > SMALL_BYTES {
        // Its length is known only once it has been written.
        return Ok(send::streamed(send::JSON, exchange.pieces(stream::iter(json), Delivery::Unary)));
    }

    let (json_bytes, json) = if json.tensor_bytes() <= SMALL_BYTES {
        let whole = Bytes::from(json.collect::<Vec<_>>().concat());
        (whole.len(), stream::iter([whole]).left_stream())
    } else {
        let measure =
            move || (json.clone().map(|piece| piece.len()).sum(), stream::iter(json).right_stream());
        wait::offload(work_bytes, measure).await?
    };
    let (content_type, json_length) = match tensors.is_empty() {
        true => (send::JSON, None),
        false => ("application/octet-stream", Some(json_bytes)),
    };
    let body = exchange.pieces(json, Delivery::Unary).chain(stream::iter(tensors));
    let mut response = send::streamed(content_type, body);
    response.headers_mut().insert(header::CONTENT_LENGTH, (json_bytes + tensor_bytes).into());
    if let Some(length) = json_length {
        response.headers_mut().insert(JSON_LENGTH, length.into());
    }
    Ok(response)
}

/// The status waits for the first response, so that a request which changed nothing can say so with a 503.
pub async fn stream(exchange: &mut Exchange, name: String, version: String) -> Result<Response, Failure> {
    let mut rest = start(exchange, name, version, Delivery::Stream).await?.0.flagged_responses();
    let first = rest.next().await.expect(ENDS)?;
    let count = exchange.counter(Delivery::Stream);
    let events = stream::iter([Ok(first)]).chain(rest).flat_map(move |response| match response {
        Ok(service::Response { message, last }) => {
            let response = encode::flagged(counted(message, &count), last);
            let (json, _) = JsonPieces::new(response, &BinaryOutputs::default());
            stream::iter(json.between("data: ", "\n\n")).left_stream()
        }
        Err(error) => stream::iter([error_event(&error)]).right_stream(),
    });
    Ok(exchange.events(events))
}

async fn start(
    exchange: &mut Exchange,
    name: String,
    version: String,
    delivery: Delivery,
) -> Result<(Box<Call>, BinaryOutputs), Failure> {
    let body = exchange.body().await?;
    let json_bytes = json_length(exchange, body.size)?;
    let parsed =
        parse_body(json_bytes, body, Parsed::Tensors, move |body| body::read(body, json_bytes)).await?;
    let Received { message: (mut request, binary), size, memory, lease } = parsed;
    (request.model_name, request.model_version) = (name, version);
    // Its tensors may be larger than their text.
    let size = size.max(request.raw_input_contents.iter().map(Bytes::len).sum());
    let budget = &exchange.frontend.messages;
    if size > budget.max_message_bytes {
        return Err(budget.too_large(&format!("its tensors have {size} bytes")).into());
    }
    let received = Received { message: AnyRequest::Infer(request), size, memory, lease };
    // A recording tells a streamed call from a unary one by this number alone.
    let stream = if delivery == Delivery::Stream { exchange.service.number_stream() } else { 0 };
    let origin = Origin { stream, ..exchange.origin(delivery) };
    Ok((Call::start(&exchange.service, received, &origin).await?, binary))
}

fn json_length(exchange: &Exchange, body_bytes: usize) -> Result<usize> {
    let Some(header) = exchange.head.headers.get(JSON_LENGTH) else { return Ok(body_bytes) };
    let header = String::from_utf8_lossy(header.as_bytes());
    header.parse().ok().filter(|length| (1..=body_bytes).contains(length)).ok_or_else(|| {
        invalid!(
            "`Inference-Header-Content-Length`: expected the length of the JSON, from 1 to the body's {body_bytes} \
             bytes, got {}",
            quoted(&header)
        )
    })
}

fn counted(response: AnyResponse, count: &impl Fn(Bytes) -> Bytes) -> ModelInferResponse {
    let AnyResponse::Infer(mut response) = response else {
        unreachable!("a response has its request's form")
    };
    response.raw_output_contents = response.raw_output_contents.into_iter().map(count).collect();
    response
}

fn error_event(error: &Error) -> Bytes {
    let mut body = json!({"error": error.to_string(), "code": error.label()});
    if let Some(reason) = error.reason() {
        body["reason"] = reason.name().into();
    }
    send::event(&body)
}
