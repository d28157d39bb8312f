//! Which files a language model needs.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use serde::Deserialize;

use super::name::is_plain_path;
use crate::api::{Error, Result, invalid, quoted};
use crate::llm::{LanguageModel, is_language_model};
use crate::text::TOOL_TEMPLATE_FILE;

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const NAME_THE_GGUF: &str = "if it has GGUF files, name one, as `hf:ORG/NAME:FILE.gguf`";
const OPTIONAL: [&str; 5] = [
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    TOOL_TEMPLATE_FILE,
];

/// Calls `obtain` for each file of the model. It returns whether the file is in `folder` afterwards.
/// A model that is a `gguf` file needs no other.
///
/// The weights go last, so a snapshot that has them is complete, and an unsupported model is refused early.
pub fn obtain_all(
    folder: &Path,
    gguf: Option<&str>,
    mut obtain: impl FnMut(&str) -> Result<bool>,
) -> Result<()> {
    if !obtain(first_file(gguf))? {
        return Err(not_found(gguf));
    }
    if gguf.is_some() {
        return Ok(());
    }
    if is_language_model(folder) {
        LanguageModel::check_config(folder)?;
    }
    if !obtain(TOKENIZER)? {
        return Err(invalid!(
            "it has no {TOKENIZER}, and other tokenizer formats are not supported; {NAME_THE_GGUF}"
        ));
    }
    for file in OPTIONAL {
        obtain(file)?;
    }
    if obtain(WEIGHTS)? {
        return Ok(());
    }
    if !obtain(SHARD_INDEX)? {
        return Err(invalid!(
            "it has neither {WEIGHTS} nor {SHARD_INDEX}: convert other weights with transformers' `save_pretrained`"
        ));
    }
    for shard in shards(&folder.join(SHARD_INDEX)).map_err(|error| error.about(SHARD_INDEX))? {
        if !obtain(&shard)? {
            return Err(invalid!("it has no {shard}, which {SHARD_INDEX} lists"));
        }
    }
    Ok(())
}

/// The file that shows whether there is such a model.
pub fn first_file(gguf: Option<&str>) -> &str {
    gguf.unwrap_or(CONFIG)
}

pub fn not_found(gguf: Option<&str>) -> Error {
    Error::NotFound(match gguf {
        Some(file) => format!("found no {file}: the name, revision or file is wrong"),
        None => format!(
            "found no {CONFIG}: the name or revision is wrong, or it is no transformers model; {NAME_THE_GGUF}"
        ),
    })
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let json = std::fs::read(index).map_err(|error| invalid!("{error}"))?;
    let index: Index = serde_json::from_slice(&json).map_err(|error| invalid!("{error}"))?;
    let shards = BTreeSet::from_iter(index.weight_map.into_values());
    match shards.iter().find(|shard| !is_plain_path(shard) || !shard.ends_with(".safetensors")) {
        Some(shard) => Err(invalid!("expected a safetensors file of the repository, got {}", quoted(shard))),
        None => Ok(shards),
    }
}
