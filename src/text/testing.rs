//! Tiny tokenizers of the two common kinds.

use std::sync::Arc;

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;

use super::Tokenizer;

pub const BOS: u32 = 0;
pub const WORDS: [&str; 10] = ["a", "b", "ab", "é", "c", "de", "x", "▁", "▁a", "▁b"];

pub fn byte_token(byte: u8) -> u32 {
    1 + u32::from(byte)
}

pub fn word(name: &str) -> u32 {
    257 + WORDS.iter().position(|&word| word == name).unwrap() as u32
}

pub fn folder(files: &[(&str, &str)]) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    for (name, text) in files {
        std::fs::write(folder.path().join(name), text).unwrap();
    }
    folder
}

pub fn load(json: &Value) -> Arc<Tokenizer> {
    Arc::new(Tokenizer::load(folder(&[("tokenizer.json", &json.to_string())]).path()).unwrap())
}

/// A BPE model whose vocabulary is `<s>` and then `names`.
fn bpe(names: impl Iterator<Item = String>) -> Value {
    let vocab: Map<_, _> = ["<s>".to_owned()].into_iter().chain(names).zip((0..).map(Value::from)).collect();
    json!({
        "added_tokens": [{
            "id": BOS, "content": "<s>", "special": true,
            "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
        }],
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
}

pub fn byte_level_json() -> Value {
    let mut alphabet = Vec::from_iter(ByteLevel::alphabet());
    alphabet.sort_unstable();
    let mut json = bpe(alphabet.into_iter().map(String::from));
    json["decoder"] = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false});
    json["pre_tokenizer"] = json["decoder"].clone();
    json
}

pub fn sentencepiece_json() -> Value {
    let mut json = bpe((0..=255).map(|byte| format!("<0x{byte:02X}>")).chain(WORDS.map(String::from)));
    json["model"]["merges"] = json!([["▁", "a"], ["▁", "b"]]);
    json["model"]["byte_fallback"] = json!(true);
    json["pre_tokenizer"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first"});
    json["post_processor"] = json!({
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "pair": [],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [BOS], "tokens": ["<s>"]}},
    });
    json["decoder"] = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    json
}

pub fn sentencepiece() -> Arc<Tokenizer> {
    load(&sentencepiece_json())
}
