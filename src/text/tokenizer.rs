//! A model's tokenizer, and how a Hugging Face folder's is loaded.

use std::collections::BTreeMap;
use std::path::Path;

use serde::Deserialize;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::{AddedToken, ModelWrapper, NormalizerWrapper};

use super::chat::ChatTemplates;
use super::config::{self, Object};
use super::conversation::Chat;
use super::token_bytes::TokenBytes;
use super::tools::CallFormat;
use crate::api::{Result, invalid};

pub struct Tokenizer {
    inner: tokenizers::Tokenizer,
    pub(super) token_bytes: TokenBytes,
    chat: ChatTemplates,
    /// What a chat begins with, even if its template leaves that out.
    pub(super) chat_prefix: String,
    longest_token_bytes: usize,
    eos_ids: Vec<u32>,
    sampling_defaults: Object,
}

impl Tokenizer {
    pub fn load(folder: &Path) -> Result<Self> {
        let path = folder.join("tokenizer.json");
        let json = config::read_text(&path)?.ok_or_else(|| {
            invalid!(
                "{} has no tokenizer.json: write one with transformers' \
                 `AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)`",
                folder.display()
            )
        })?;
        let mut config = config::tokenizer_config(folder)?;
        let model = config::read_object(&folder.join("config.json"))?;
        let inner = build(&json, &config, &model).map_err(|error| invalid!("{}: {error}", path.display()))?;
        let mut eos_ids = config::eos_ids(folder)?;
        // A fine-tuned model often ends its turn with the tokenizer's token, while its config still has the base model's.
        let named = config::named_tokens(&config).filter(|&(key, _)| key == "eos_token");
        eos_ids.extend(named.filter_map(|(_, name)| inner.token_to_id(name)));
        config::name_missing_tokens(&mut config, &model, |id| inner.id_to_token(id));
        let longest_name_bytes = inner.get_vocab(true).keys().map(String::len).max().unwrap_or(0);
        let chat = ChatTemplates::load(folder, &config);
        Self::new(inner, longest_name_bytes, chat, eos_ids, config::sampling_defaults(folder)?)
            .map_err(|error| error.about(path.display()))
    }

    pub(super) fn new(
        inner: tokenizers::Tokenizer,
        longest_name_bytes: usize,
        chat: ChatTemplates,
        eos_ids: Vec<u32>,
        sampling_defaults: Object,
    ) -> Result<Self> {
        let token_bytes = TokenBytes::of(inner.get_decoder())?;
        // A byte outside ASCII takes two bytes in a token's name, and up to three as text (U+FFFD). A token can also
        // add a space, and a U+FFFD for a character that the token before it left unfinished.
        let longest_token_bytes = longest_name_bytes * 3 / 2 + 4;
        Ok(Self {
            inner,
            token_bytes,
            chat,
            chat_prefix: String::new(),
            longest_token_bytes,
            eos_ids,
            sampling_defaults,
        })
    }

    /// A long text takes longer than a step, so keep it off the worker thread.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        match self.inner.encode_fast(text, add_special_tokens) {
            Ok(encoding) => Ok(encoding.get_ids().to_vec()),
            Err(error) => Err(invalid!("the text cannot be tokenized: {error}")),
        }
    }

    /// The conversation as the chat template writes it, ending with the opening of the assistant's turn.
    pub fn render_chat(&self, chat: &Chat) -> Result<String> {
        let text = self.chat.render(chat)?;
        Ok(if text.starts_with(&self.chat_prefix) { text } else { format!("{}{text}", self.chat_prefix) })
    }

    pub fn call_format(&self) -> CallFormat {
        self.chat.tool_support().format()
    }

    /// The token that was added to the vocabulary for `text`, whether or not it is special.
    pub fn added_token(&self, text: &str) -> Option<u32> {
        self.inner.get_added_vocabulary().get_vocab().get(text).copied()
    }

    /// One token as it reads in the middle of a text: a logprob's `decoded_token`.
    pub fn token_text(&self, token: u32) -> String {
        String::from_utf8_lossy(&self.bytes_of(token)).into_owned()
    }

    /// The bytes that a token stands for in the middle of a text. They may be part of a character.
    pub fn bytes_of(&self, token: u32) -> Vec<u8> {
        let mut bytes = Vec::new();
        if let Some(name) = self.token_name(token, false) {
            self.token_bytes.append_bytes(name, false, &mut bytes);
        }
        bytes
    }

    /// The sampling keys that the model's authors recommend.
    pub fn sampling_defaults(&self) -> &Object {
        &self.sampling_defaults
    }

    /// The end-of-sequence tokens: those of the model's config, and the tokenizer's own.
    pub fn eos_ids(&self) -> &[u32] {
        &self.eos_ids
    }

    /// A bound on the text that one token adds.
    pub fn longest_token_bytes(&self) -> usize {
        self.longest_token_bytes
    }

    /// The vocabulary's entry for `token`. `None` if it is unknown, or is a special token that is skipped.
    pub fn token_name(&self, token: u32, skip_special_tokens: bool) -> Option<String> {
        let name = self.inner.id_to_token(token)?;
        let skipped = skip_special_tokens && self.inner.get_added_vocabulary().is_special_token(&name);
        (!skipped).then_some(name)
    }
}

fn build(json: &str, config: &Object, model: &Object) -> tokenizers::Result<tokenizers::Tokenizer> {
    let mut tokenizer: tokenizers::Tokenizer = json.parse()?;
    // Both are left over from training, and would silently cut or pad a prompt. Padding is also the only
    // part of encoding one text that starts the library's thread pool.
    tokenizer.with_truncation(None)?.with_padding(None);

    if let Some(scheme) = llama_prepend_scheme(&tokenizer, config, model) {
        tokenizer.with_normalizer(None::<NormalizerWrapper>)?;
        tokenizer.with_pre_tokenizer(Some(Metaspace::new('▁', scheme, false)));
    }

    // As in transformers, the config may add to the tokens of `tokenizer.json`, and change their options.
    let listed = config.get("added_tokens_decoder").map(BTreeMap::<u32, AddedToken>::deserialize);
    tokenizer.add_tokens(listed.and_then(Result::ok).unwrap_or_default().into_values())?;
    let named = config::named_tokens(config).map(|(_, content)| content).chain(config::extra_tokens(config));
    for content in named {
        if !tokenizer.get_added_vocabulary().get_vocab().contains_key(content) {
            tokenizer.add_tokens([AddedToken::from(content, true)])?;
        }
    }
    tokenizer
        .set_encode_special_tokens(config.get("split_special_tokens").is_some_and(|split| split == true));
    Ok(tokenizer)
}

/// Where a SentencePiece Llama gets a leading space. Older files put one after every special token, but
/// transformers goes by the config and not by the file.
fn llama_prepend_scheme(
    tokenizer: &tokenizers::Tokenizer,
    config: &Object,
    model: &Object,
) -> Option<PrependScheme> {
    let class = config.get("tokenizer_class")?.as_str()?;
    let applies = class.starts_with("LlamaTokenizer")
        && model.get("model_type")? == "llama"
        && matches!(tokenizer.get_model(), ModelWrapper::BPE(bpe) if bpe.byte_fallback);
    let flag = |key| config.get(key).and_then(serde_json::Value::as_bool);
    applies.then(|| match (flag("add_prefix_space"), flag("legacy")) {
        (Some(false), _) => PrependScheme::Never,
        (_, Some(true)) => PrependScheme::Always,
        _ => PrependScheme::First,
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::testing::{BOS, folder, load, sentencepiece, sentencepiece_json, word};

    fn with_config(config: serde_json::Value) -> Tokenizer {
        let (json, config) = (sentencepiece_json().to_string(), config.to_string());
        Tokenizer::load(folder(&[("tokenizer.json", &json), ("tokenizer_config.json", &config)]).path())
            .unwrap()
    }

    #[test]
    fn special_tokens_are_added_only_when_asked_for() {
        let tokenizer = sentencepiece();
        let plain = tokenizer.encode("a b", false).unwrap();
        assert_eq!(tokenizer.encode("a b", true).unwrap(), [&[BOS], &plain[..]].concat());
    }

    #[test]
    fn saved_truncation_and_padding_are_ignored() {
        let mut json = sentencepiece_json();
        json["truncation"] = json!({"max_length": 4, "strategy": "LongestFirst", "stride": 0});
        json["padding"] = json!({
            "strategy": {"Fixed": 64}, "direction": "Right", "pad_id": 0, "pad_type_id": 0, "pad_token": "<s>",
        });
        assert_eq!(load(&json).encode(&["a"; 20].join(" "), false).unwrap().len(), 20);
    }

    #[test]
    fn tokens_that_only_the_config_names_are_special() {
        let tokenizer = with_config(json!({"eos_token": {"content": "<end>"}, "add_bos_token": true}));
        let tokens = tokenizer.encode("a<end>", false).unwrap();
        assert_eq!(tokenizer.decode(&tokens, true), "a");
        assert_eq!(tokenizer.decode(&tokens, false), "a<end>");
    }

    #[test]
    fn extra_special_tokens_are_whole_unless_the_config_splits_them() {
        let tokens = |config| with_config(config).encode("<x>", false).unwrap().len();
        assert_eq!(tokens(json!({"additional_special_tokens": ["<x>"]})), 1);
        assert_eq!(tokens(json!({"extra_special_tokens": {"image": "<x>"}})), 1);
        assert!(tokens(json!({"extra_special_tokens": ["<x>"], "split_special_tokens": true})) > 1);
    }

    #[test]
    fn template_knows_tokens_that_only_the_model_config_numbers() {
        let files = [
            ("tokenizer.json", &*sentencepiece_json().to_string()),
            ("config.json", r#"{"eos_token_id": 0}"#),
            ("chat_template.jinja", "{{ messages[0].content + eos_token }}"),
        ];
        let tokenizer = Tokenizer::load(folder(&files).path()).unwrap();
        let messages = vec![crate::text::ChatMessage { content: "a".into(), ..Default::default() }];
        let text = tokenizer.render_chat(&Chat { messages, ..Default::default() }).unwrap();
        assert_eq!(tokenizer.encode(&text, false), Ok(vec![word("▁a"), BOS]));
    }

    #[test]
    fn missing_or_broken_file_is_named() {
        for files in [&[][..], &[("tokenizer.json", "{")]] {
            let error = Tokenizer::load(folder(files).path()).err().unwrap();
            assert!(error.to_string().contains("tokenizer.json"), "{error}");
        }
    }

    #[test]
    fn decoding_agrees_with_the_library() {
        let mut variants = vec![sentencepiece_json(); 3];
        variants[1]["decoder"] = json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"});
        variants[2]["decoder"] = json!(null);
        variants.push(crate::text::testing::byte_level_json());
        for tokenizer in variants.iter().map(load) {
            for text in ["", "a b", "  a  b ", "<s>a<s> 𠮷🦀é\n\u{ad}\u{7f}"] {
                let tokens = tokenizer.encode(text, true).unwrap();
                for skip in [false, true] {
                    assert_eq!(
                        tokenizer.decode(&tokens, skip),
                        tokenizer.inner.decode(&tokens, skip).unwrap()
                    );
                }
            }
        }
    }
}
