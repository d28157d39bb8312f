//! The small files beside `tokenizer.json`.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::api::{Result, invalid, quoted};

pub type Object = Map<String, Value>;

/// `None` when there is no such file.
pub fn read_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(text) => Ok(Some(text)),
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(invalid!("{}: {error}", path.display())),
    }
}

/// A missing file reads as an empty object.
pub fn read_object(path: &Path) -> Result<Object> {
    let Some(text) = read_text(path)? else { return Ok(Object::new()) };
    serde_json::from_str(&text).map_err(|error| invalid!("{}: {error}", path.display()))
}

/// `tokenizer_config.json`. As in transformers, `special_tokens_map.json` overrides it if it is too old to list
/// its added tokens.
pub fn tokenizer_config(folder: &Path) -> Result<Object> {
    let mut config = read_object(&folder.join("tokenizer_config.json"))?;
    if config.get("added_tokens_decoder").is_none_or(Value::is_null) {
        config.extend(read_object(&folder.join("special_tokens_map.json"))?);
    }
    Ok(config)
}

/// Some folders, GPT-2's among them, leave these names to transformers' code. `config.json` has their ids.
/// A token that is null stays so, and the generic classes name none.
pub fn name_missing_tokens(config: &mut Object, model: &Object, name_of: impl Fn(u32) -> Option<String>) {
    if let Some("PreTrainedTokenizerFast" | "TokenizersBackend") =
        config.get("tokenizer_class").and_then(Value::as_str)
    {
        return;
    }
    for key in ["bos_token", "eos_token"] {
        let id = model.get(&format!("{key}_id")).and_then(|id| u32::try_from(id.as_u64()?).ok());
        if let Some(name) = id.and_then(&name_of) {
            config.entry(key).or_insert(name.into());
        }
    }
}

/// Pairs such as `("bos_token", "<s>")`.
pub fn named_tokens(config: &Object) -> impl Iterator<Item = (&str, &str)> {
    config
        .iter()
        .filter(|(key, _)| key.ends_with("_token"))
        .filter_map(|(key, token)| Some((key.as_str(), content(token)?)))
}

/// Special tokens that have no role: a list, or in newer folders an object.
pub fn extra_tokens(config: &Object) -> impl Iterator<Item = &str> {
    let groups =
        ["additional_special_tokens", "extra_special_tokens"].into_iter().filter_map(|key| config.get(key));
    let tokens = groups.flat_map(|group| {
        group.as_array().into_iter().flatten().chain(group.as_object().into_iter().flat_map(Map::values))
    });
    tokens.filter_map(content)
}

fn content(token: &Value) -> Option<&str> {
    token.get("content").unwrap_or(token).as_str()
}

/// The end-of-sequence ids of the model in `folder`. Chat models list their end-of-turn token only in
/// `generation_config.json`, so that file goes first.
pub fn eos_ids(folder: &Path) -> Result<Vec<u32>> {
    for name in ["generation_config.json", "config.json"] {
        let path = folder.join(name);
        let config = read_object(&path)?;
        let ids = match config.get("eos_token_id") {
            None | Some(Value::Null) => continue,
            Some(Value::Array(ids)) => ids.as_slice(),
            Some(id) => std::slice::from_ref(id),
        };
        let as_id = |id: &Value| {
            id.as_u64().and_then(|id| u32::try_from(id).ok()).ok_or_else(|| {
                let got = quoted(&id.to_string());
                invalid!("{}: `eos_token_id`: expected a token id, got {got}", path.display())
            })
        };
        return ids.iter().map(as_id).collect();
    }
    Ok(Vec::new())
}

/// What `generation_config.json` says about sampling, under the names of our sampling keys.
pub fn sampling_defaults(folder: &Path) -> Result<Object> {
    const KEYS: [&str; 5] = ["temperature", "top_p", "top_k", "min_p", "repetition_penalty"];
    let mut config = read_object(&folder.join("generation_config.json"))?;
    // transformers leaves the key out when it is false, so its absence says nothing of the author's wish.
    if config.get("do_sample") == Some(&false.into()) {
        config.insert("temperature".into(), 0.into());
    }
    config.retain(|key, value| KEYS.contains(&key.as_str()) && value.is_number());
    Ok(config)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::testing::folder;

    #[test]
    fn eos_ids_come_from_the_generation_config_first() {
        let read = |generation: &str| {
            let files = [("config.json", r#"{"eos_token_id": 2}"#), ("generation_config.json", generation)];
            eos_ids(folder(&files).path())
        };
        assert_eq!(read(r#"{"eos_token_id": [7, 9]}"#), Ok(vec![7, 9]));
        assert_eq!(read(r#"{"eos_token_id": null}"#), Ok(vec![2]));
        assert!(read(r#"{"eos_token_id": "</s>"}"#).unwrap_err().to_string().contains("expected a token id"));
        assert_eq!(eos_ids(folder(&[]).path()), Ok(vec![]));
    }
}
