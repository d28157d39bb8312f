//! Lets a call through only with the credentials that the server demands, and a seat for its connection.
//! Health needs neither.

use axum::http::{Request, header};
use tonic::Status;
use tonic::body::Body;

use super::Credentials;
use super::connection::Peer;
use super::seats::Caller;

const HEALTH: &str = "/grpc.health.v1.Health/";
const PROTOCOL_HEALTH: [&str; 2] =
    ["/inference.GRPCInferenceService/ServerLive", "/inference.GRPCInferenceService/ServerReady"];
/// A gRPC frame that holds a message with no fields.
const EMPTY_MESSAGE: &[u8] = &[0; 5];

/// It decides on the headers, so a refused call's messages are never read.
pub fn admit(
    credentials: &Credentials,
    caller: &Caller,
    call: Request<Body>,
) -> Result<Request<Body>, Status> {
    match call.uri().path() {
        path if path.starts_with(HEALTH) => Ok(call),
        // Their requests are empty, but their service would read a stranger's up to `--max-message`.
        path if is_probe(path) => Ok(call.map(|_| Body::new(axum::body::Body::from(EMPTY_MESSAGE)))),
        _ => match refusal(credentials, caller.peer, &call) {
            Some(refusal) => Err(Status::unauthenticated(refusal)),
            None => Ok(caller.ticket.take_seat().map(|()| call)?),
        },
    }
}

pub fn is_probe(path: &str) -> bool {
    PROTOCOL_HEALTH.contains(&path)
}

fn refusal(credentials: &Credentials, peer: Peer, call: &Request<Body>) -> Option<&'static str> {
    let authorization = call.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok());
    let token = authorization
        .and_then(|value| value.split_once(' '))
        .and_then(|(scheme, token)| scheme.eq_ignore_ascii_case("bearer").then_some(token.trim()));
    if credentials.demands_certificate() && !peer.certified {
        Some("the server needs TLS with a client certificate")
    } else if credentials.tls().is_some() && !peer.private {
        Some("the server needs TLS, and this connection is plain text")
    } else if credentials.accepts(token) {
        None
    } else if token.is_some() {
        Some("the bearer token is wrong")
    } else {
        Some("the server needs a token, in the header `authorization: Bearer TOKEN`")
    }
}
