//! Guards each request, and sends it to the API that answers it.

use std::borrow::Cow;
use std::mem;
use std::sync::Arc;

use axum::body::{Body, HttpBody};
use axum::http::{HeaderValue, Method, Request, StatusCode, header};
use hyper::body::Incoming;
use percent_encoding::percent_decode_str;

use super::exchange::Exchange;
use super::failure::Failure;
use super::guard::{self, Guard};
use super::{Response, openai, rest, shared_memory};
use crate::api::{Error, invalid, quoted};
use crate::net::{Caller, Frontend, Handler, Reach};
use crate::service::Service;

enum Route {
    Rest(rest::Route),
    OpenAi(openai::Route),
    SharedMemory(shared_memory::Route),
}

impl Route {
    fn of(path: &[&str], method: &Method) -> Option<Self> {
        match path {
            ["v2", "systemsharedmemory" | "cudasharedmemory", ..] => {
                shared_memory::Route::of(&path[1..]).map(Self::SharedMemory)
            }
            ["v2", path @ ..] => rest::Route::of(path)
                .filter(|route| method != Method::POST || !route.is_guess())
                .map(Self::Rest),
            _ => openai::Route::of(path).map(Self::OpenAi),
        }
    }

    fn method(&self) -> Method {
        match self {
            Self::Rest(route) => route.method(),
            Self::OpenAi(route) => route.method(),
            Self::SharedMemory(route) => route.method(),
        }
    }

    fn runs_model(&self) -> bool {
        match self {
            Self::Rest(route) => route.runs_model(),
            Self::OpenAi(route) => route.runs_model(),
            Self::SharedMemory(_) => false,
        }
    }

    async fn answer(self, exchange: &mut Exchange) -> Result<Response, Failure> {
        match self {
            Self::Rest(route) => rest::answer(route, exchange).await,
            Self::OpenAi(route) => Ok(openai::answer(route, exchange).await),
            Self::SharedMemory(route) => route.answer(exchange).await,
        }
    }
}

/// In the form of the API that the path belongs to, even if it names none of its routes.
fn error_response(path: &[&str], failure: &Failure) -> Response {
    if openai::owns(path) {
        openai::error_response(failure)
    } else {
        failure.response(&rest::error_body(failure))
    }
}

pub struct Router {
    pub service: Arc<Service>,
    pub frontend: Arc<Frontend>,
    pub guard: Guard,
    /// That of its listener.
    pub reach: Reach,
}

impl Handler for Router {
    type Body = Body;

    async fn answer(&self, call: Request<Incoming>, caller: Caller) -> Response {
        let mut exchange = Exchange::new(call, caller, self.service.clone(), self.frontend.clone());
        let uri = exchange.head.uri.clone();
        let segments = uri.path().split('/').filter(|segment| !segment.is_empty());
        let segments: Vec<Cow<str>> =
            segments.map(|segment| percent_decode_str(segment).decode_utf8_lossy()).collect();
        let path: Vec<&str> = segments.iter().map(AsRef::as_ref).collect();
        let route = Route::of(&path, &exchange.head.method);
        let (method, runs_model) =
            (route.as_ref().map(Route::method), route.as_ref().is_some_and(Route::runs_model));

        let mut response = self.route(route, &mut exchange).await.unwrap_or_else(|failure| {
            if runs_model {
                exchange.log_refusal(&failure.error);
            }
            error_response(&path, &failure)
        });
        if response.status() == StatusCode::METHOD_NOT_ALLOWED {
            let allowed = if method == Some(Method::GET) { "GET, HEAD" } else { "POST" };
            response.headers_mut().insert(header::ALLOW, HeaderValue::from_static(allowed));
        }
        // hyper leaves the body out only for HTTP/1.
        if exchange.head.method == Method::HEAD
            && let Some(length) = mem::take(response.body_mut()).size_hint().exact()
        {
            response.headers_mut().insert(header::CONTENT_LENGTH, length.into());
        }
        if let Some(origin) = self.guard.allowed_origin(&exchange.head) {
            guard::share(&mut response, origin.clone());
        }
        response
    }
}

impl Router {
    async fn route(&self, route: Option<Route>, exchange: &mut Exchange) -> Result<Response, Failure> {
        let (head, caller) = (&exchange.head, &exchange.caller);
        let is_probe = matches!(&route, Some(Route::Rest(route)) if route.is_probe());
        if !is_probe && self.reach != Reach::UnixSocket {
            self.guard.check_origin(head)?;
            if self.reach == Reach::Loopback && !self.frontend.credentials.are_demanded() {
                self.guard.check_host(head)?;
            }
        }
        if let Some(response) = self.guard.allowed_origin(head).and_then(|_| guard::preflight(head)) {
            return Ok(response);
        }
        if !is_probe {
            self.frontend.authorize(caller, &head.headers)?;
            caller.slot.reserve_buffers(self.frontend.messages.host())?;
        }

        let path = || quoted(head.uri.path());
        let route = route.ok_or_else(|| Error::NotFound(format!("stepserve has no route {}", path())))?;
        let method = if head.method == Method::HEAD { &Method::GET } else { &head.method };
        if method != route.method() {
            let error =
                invalid!("expected {} for {}, got {}", route.method(), path(), quoted(head.method.as_str()));
            return Err(Failure { status: StatusCode::METHOD_NOT_ALLOWED, error });
        }
        route.answer(exchange).await
    }
}
