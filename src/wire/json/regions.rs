//! Shared-memory regions, as REST calls register and list them.

use serde_json::{Value, json};

use super::fields::{integer, string};
use super::{body, request};
use crate::api::Result;
use crate::wire::proto::inference::system_shared_memory_status_response::RegionStatus;

/// The body of a REST call that registers the region `name`.
pub fn registration(name: String, json: &[u8]) -> Result<RegionStatus> {
    let json = body::text(json)?;
    let mut fields = body::fields(&json)?;
    let (key, byte_size) = (fields.require(&["key"], string)?, fields.require(&["byte_size"], integer)?);
    let offset = fields.take(&["offset"], integer)?.unwrap_or(0);
    request::refuse_rest(&fields, &["key", "offset", "byte_size"])?;
    Ok(RegionStatus { name, key, offset, byte_size })
}

pub fn status(regions: &[RegionStatus]) -> Value {
    let region = |RegionStatus { name, key, offset, byte_size }: &RegionStatus| json!({"name": name, "key": key, "offset": offset, "byte_size": byte_size});
    regions.iter().map(region).collect()
}
