//! Keeps a web page from driving a server on its visitor's machine, unless its origin is allowed.
//!
//! A browser names the page's origin on every request that may change something, and on every one whose answer the page
//! may read. The exception is a page whose own name has been pointed at this machine, and that name is then in `Host`.

use std::net::IpAddr;
use std::str::FromStr;

use axum::http::request::Parts;
use axum::http::uri::{Authority, Uri};
use axum::http::{HeaderValue, Method, StatusCode, header};

use super::{Response, failure};
use crate::api::{Error, Result, quoted};

/// `*`, or an origin as a browser spells it.
#[derive(Clone)]
pub struct AllowedOrigin(String);

impl FromStr for AllowedOrigin {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let origin = text.trim().trim_end_matches('/').to_ascii_lowercase();
        if origin == "*" {
            return Ok(Self(origin));
        }
        let expected =
            "expected SCHEME://HOST[:PORT] with no path, such as http://localhost:3000, or a lone *";
        let uri: Uri = origin.parse().map_err(|_| expected)?;
        let (scheme, authority) = uri.scheme_str().zip(uri.authority()).ok_or(expected)?;
        if origin != format!("{scheme}://{authority}") || origin.contains(['*', '@']) {
            return Err(expected);
        }
        Ok(Self(match (scheme, authority.port_u16()) {
            ("http", Some(80)) | ("https", Some(443)) => format!("{scheme}://{}", authority.host()),
            _ => origin,
        }))
    }
}

/// A name without its port.
#[derive(Clone, PartialEq)]
pub struct AllowedHost(String);

impl FromStr for AllowedHost {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let authority = Authority::from_str(text.trim()).ok().filter(|_| !text.contains(['*', '@']));
        let authority = authority.ok_or("expected a name, such as models.internal, with no scheme or *")?;
        Ok(Self(authority.host().trim_end_matches('.').to_ascii_lowercase()))
    }
}

#[derive(Clone, Default)]
pub struct Guard {
    pub origins: Vec<AllowedOrigin>,
    pub hosts: Vec<AllowedHost>,
}

impl Guard {
    /// The request's origin, if it has one and that is allowed.
    pub(super) fn allowed_origin<'a>(&self, head: &'a Parts) -> Option<&'a HeaderValue> {
        head.headers.get(header::ORIGIN).filter(|origin| self.allows(origin))
    }

    pub(super) fn check_origin(&self, head: &Parts) -> Result<()> {
        match head.headers.get_all(header::ORIGIN).iter().find(|origin| !self.allows(origin)) {
            Some(origin) => Err(Error::Forbidden(format!(
                "web pages from {} may not call this server; list the origin in --allow-origin",
                quoted(&String::from_utf8_lossy(origin.as_bytes()))
            ))),
            None => Ok(()),
        }
    }

    pub(super) fn check_host(&self, head: &Parts) -> Result<()> {
        let header = head.headers.get(header::HOST).map(|host| String::from_utf8_lossy(host.as_bytes()));
        // HTTP/2 has it in the address.
        let named = head.uri.authority().map(Authority::as_str).or(header.as_deref()).unwrap_or_default();
        let is_allowed = |host: AllowedHost| {
            let is_address = host.0.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
            is_address || host.0 == "localhost" || self.hosts.contains(&host)
        };
        if named.parse().is_ok_and(is_allowed) {
            return Ok(());
        }
        Err(Error::Forbidden(format!(
            "expected `Host` to be localhost, an IP address or a name in --allow-host, got {}",
            quoted(named)
        )))
    }

    fn allows(&self, origin: &HeaderValue) -> bool {
        let matches =
            |listed: &str| listed == "*" || listed.as_bytes().eq_ignore_ascii_case(origin.as_bytes());
        self.origins.iter().any(|listed| matches(&listed.0))
    }
}

/// The answer to a browser that asks whether it may send a request, if this is that question.
pub(super) fn preflight(head: &Parts) -> Option<Response> {
    if head.method != Method::OPTIONS || !head.headers.contains_key(header::ACCESS_CONTROL_REQUEST_METHOD) {
        return None;
    }
    let mut response = Response::default();
    *response.status_mut() = StatusCode::NO_CONTENT;
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_METHODS, HeaderValue::from_static("GET, HEAD, POST"));
    headers.insert(header::ACCESS_CONTROL_MAX_AGE, HeaderValue::from_static("600"));
    // A `*` would not cover `Authorization`.
    if let Some(wanted) = head.headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS) {
        headers.insert(header::ACCESS_CONTROL_ALLOW_HEADERS, wanted.clone());
    }
    Some(response)
}

/// Lets a page from an allowed origin read a response.
pub(super) fn share(response: &mut Response, origin: HeaderValue) {
    let exposed =
        format!("inference-header-content-length, retry-after, {}, {}", failure::CODE, failure::REASON);
    let headers = response.headers_mut();
    headers.insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    headers.insert(header::ACCESS_CONTROL_EXPOSE_HEADERS, exposed.try_into().expect("they are names"));
    headers.insert(header::VARY, HeaderValue::from_static("origin"));
}
