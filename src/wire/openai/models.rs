//! The bodies of `/v1/models`.

use serde_json::{Value, json};

use crate::llm::LanguageModel;

/// `created` is in seconds since 1970. `max_model_len` is vLLM's, and clients read the context's size from it.
pub fn describe(model: &LanguageModel, created: u64) -> Value {
    json!({
        "id": model.name,
        "object": "model",
        "created": created,
        "owned_by": "stepserve",
        "max_model_len": model.context_tokens,
    })
}

pub fn list<'a>(models: impl Iterator<Item = &'a LanguageModel>, created: u64) -> Value {
    json!({"object": "list", "data": models.map(|model| describe(model, created)).collect::<Vec<_>>()})
}
