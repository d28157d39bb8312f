//! The REST routes of Triton's system shared-memory extension.

use axum::http::Method;
use serde_json::json;

use super::Response;
use super::exchange::Exchange;
use super::failure::Failure;
use crate::wire::json::regions::{registration, status};

/// An empty name means every region.
pub enum Route {
    Status(String),
    Register(String),
    Unregister(String),
    /// It does nothing, as over gRPC.
    UnregisterCuda,
}

impl Route {
    /// From the segments after `v2`. A name may hold slashes, which Triton's client does not escape.
    pub fn of(path: &[&str]) -> Option<Self> {
        let (kind, name, verb) = match *path {
            [kind, verb] => (kind, String::new(), verb),
            [kind, "region", ref name @ .., verb] if !name.is_empty() => (kind, name.join("/"), verb),
            _ => return None,
        };
        Some(match (kind, verb) {
            ("systemsharedmemory", "status") => Self::Status(name),
            ("systemsharedmemory", "register") if !name.is_empty() => Self::Register(name),
            ("systemsharedmemory", "unregister") => Self::Unregister(name),
            ("cudasharedmemory", "unregister") => Self::UnregisterCuda,
            _ => return None,
        })
    }

    pub fn method(&self) -> Method {
        if matches!(self, Self::Status(_)) { Method::GET } else { Method::POST }
    }

    pub async fn answer(self, exchange: &mut Exchange) -> Result<Response, Failure> {
        let service = exchange.service.clone();
        let regions = service.regions()?;
        match self {
            Self::Status(name) => return Ok(exchange.json_response(&status(&regions.status(&name)?))),
            Self::Register(name) => {
                regions.register(exchange.json(|json| registration(name, json)).await?.message)?
            }
            Self::Unregister(name) => regions.unregister(&name).await?,
            Self::UnregisterCuda => {}
        }
        Ok(exchange.json_response(&json!({})))
    }
}
