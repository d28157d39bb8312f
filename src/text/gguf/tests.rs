//! The rules that are a file's own. tests/text/test_gguf_vocabulary.py compares tokens with other tokenizers'.

use serde_json::json;

use super::*;
use crate::text::{Chat, ChatMessage};

const NORMAL: i64 = 1;
const CONTROL: i64 = 3;
const USER_DEFINED: i64 = 4;
const UNUSED: i64 = 5;
const TOKENS: [(&str, i64); 10] = [
    ("<unk>", 2),
    ("<s>", CONTROL),
    ("</s>", CONTROL),
    ("▁", NORMAL),
    ("a", NORMAL),
    ("b", NORMAL),
    ("ab", NORMAL),
    ("▁a", NORMAL),
    ("<x>", USER_DEFINED),
    ("<|end|>", NORMAL),
];

fn text(text: &str) -> Value {
    Value::String(text.into())
}

fn strings(strings: &[&str]) -> Value {
    Value::Strings(strings.iter().collect())
}

/// A key that begins with a dot is under `tokenizer.ggml`.
fn load_with(tokens: &[(&str, i64)], keys: &[(&str, Value)]) -> Result<Tokenizer> {
    let usual = [
        (".model", text("llama")),
        (".tokens", Value::Strings(tokens.iter().map(|token| token.0).collect())),
        (".token_type", Value::Integers(tokens.iter().map(|token| token.1).collect())),
    ];
    let full = |key: &str| if key.starts_with('.') { format!("tokenizer.ggml{key}") } else { key.into() };
    let metadata = usual.iter().chain(keys).map(|(key, value)| (full(key), value.clone())).collect();
    Tokenizer::from_gguf(&Header { metadata, ..Header::default() }, Path::new("model.gguf"))
}

fn load(keys: &[(&str, Value)]) -> Tokenizer {
    load_with(&TOKENS, keys).unwrap()
}

fn pieces(tokenizer: &Tokenizer, text: &str) -> String {
    let tokens = tokenizer.encode(text, true).unwrap();
    Vec::from_iter(tokens.into_iter().filter_map(|token| tokenizer.token_name(token, false))).join(" ")
}

#[test]
fn file_says_what_goes_around_a_prompt_and_its_parts() {
    for (key, value, expected) in [
        (".add_space_prefix", Value::Bool(true), "<s> ▁a <x> ▁ ▁a"),
        (".add_space_prefix", Value::Bool(false), "<s> a <x> ▁a"),
        (".metaspace.prepend_scheme", text("first"), "<s> ▁a <x> ▁a"),
        (".add_bos_token", Value::Bool(false), "▁a <x> ▁ ▁a"),
        (".add_eos_token", Value::Bool(true), "<s> ▁a <x> ▁ ▁a </s>"),
        ("general.architecture", text("phi3"), "<s> ▁a <x> ▁a"),
    ] {
        assert_eq!(pieces(&load(&[(key, value)]), "a<x> a"), expected, "{key}");
    }
}

#[test]
fn ids_rank_the_merges_only_where_scores_do_not() {
    let with_score_of_ab = |score| {
        let mut scores = vec![-1000.0; TOKENS.len()];
        scores[6] = score;
        pieces(&load(&[(".scores", Value::Floats(scores))]), "ab")
    };
    assert_eq!(with_score_of_ab(-2000.0), "<s> ▁a b");
    assert_eq!(with_score_of_ab(-1000.0), "<s> ▁ ab");
}

#[test]
fn run_of_spaces_with_equal_scores_grows_from_the_left() {
    let tokens = [("<s>", CONTROL), ("▁", NORMAL), ("▁▁", NORMAL), ("▁▁▁", NORMAL), ("▁▁▁▁", NORMAL)];
    let scores = Value::Floats(vec![0.0, -1.0, -1e9, -1e9, -1e9]);
    let tokenizer = load_with(&tokens, &[(".scores", scores)]).unwrap();
    assert_eq!(pieces(&tokenizer, &" ".repeat(4)), "<s> ▁▁▁▁ ▁");
}

#[test]
fn stated_and_well_known_tokens_end_an_answer() {
    assert_eq!(load(&[]).eos_ids(), [2, 9]);
    let keys = [(".eos_token_id", 9), (".eot_token_id", 8), (".eom_token_id", 0)];
    assert_eq!(load(&keys.map(|(key, id)| (key, Value::Integer(id)))).eos_ids(), [9, 8, 0, 2]);
    let html = [("<s>", CONTROL), ("</s>", USER_DEFINED), ("<eos>", CONTROL)];
    assert_eq!(load_with(&html, &[]).unwrap().eos_ids(), [2]);
}

#[test]
fn control_tokens_can_be_skipped_and_padding_has_no_text() {
    let tokens = [&TOKENS[..], &[("spare", UNUSED), ("[PAD11]", USER_DEFINED), ("", NORMAL)]].concat();
    let tokenizer = load_with(&tokens, &[]).unwrap();
    assert_eq!(tokenizer.decode(&[1, 4, 8, 9, 10, 11, 12], false), "<s>a<x><|end|>");
    assert_eq!(tokenizer.decode(&[1, 4, 8, 9, 10, 11, 12], true), "a<x>");
    assert_eq!(tokenizer.added_token("<x>"), Some(8));
}

fn render(tokenizer: &Tokenizer, keys: serde_json::Value) -> Result<String> {
    let messages = vec![ChatMessage { content: "a".into(), ..Default::default() }];
    tokenizer.render_chat(&Chat { messages, template_kwargs_json: keys.to_string(), ..Default::default() })
}

#[test]
fn chat_begins_with_one_bos_if_a_prompt_does() {
    for (template, adds_bos, expected) in
        [("a", true, "<s>a"), ("{{ bos_token }}a", true, "<s>a"), ("a", false, "a")]
    {
        let keys = [("tokenizer.chat_template", text(template)), (".add_bos_token", Value::Bool(adds_bos))];
        assert_eq!(render(&load(&keys), json!({})).unwrap(), expected);
    }
}

#[test]
fn templates_know_the_special_tokens_and_tools_have_their_own() {
    let tokenizer = load(&[
        ("tokenizer.chat_template", text("{{ bos_token + messages[0].content + eos_token + unk_token }}")),
        ("tokenizer.chat_template.tool_use", text("{{ tools[0].name }}")),
        (".unknown_token_id", Value::Integer(0)),
        (".padding_token_id", Value::Integer(-1)),
    ]);
    assert_eq!(render(&tokenizer, json!({})).unwrap(), "<s>a</s><unk>");
    assert_eq!(render(&tokenizer, json!({"tools": [{"name": "saw"}]})).unwrap(), "<s>saw");
    assert!(render(&load(&[]), json!({})).unwrap_err().to_string().contains("`tokenizer.chat_template`"));
}

#[test]
fn sampling_defaults_take_our_names() {
    let tokenizer = load(&[
        ("general.sampling.temp", Value::Float(0.5)),
        ("general.sampling.top_k", Value::Integer(20)),
        ("general.sampling.top_p", Value::Float(f64::NAN)),
        ("general.sampling.penalty_repeat", Value::Float(1.25)),
        ("general.sampling.mirostat", Value::Integer(1)),
    ]);
    let expected = json!({"temperature": 0.5, "top_k": 20, "repetition_penalty": 1.25});
    assert_eq!(Some(tokenizer.sampling_defaults()), expected.as_object());
}

#[test]
fn merge_without_its_tokens_is_passed_over() {
    let merges = strings(&["<|end|> <|end|>", "a c", "a b"]);
    assert_eq!(
        pieces(&load(&[(".model", text("gpt2")), (".pre", text("gpt-2")), (".merges", merges)]), "ab"),
        "ab"
    );
}

#[test]
fn each_fault_is_named() {
    let gpt2 = |keys: &[(&'static str, Value)]| [&[(".model", text("gpt2"))], keys].concat();
    for (keys, cause) in [
        (vec![(".model", text("t5"))], "the tokenizer `t5` is not supported"),
        (gpt2(&[]), "`tokenizer.ggml.pre` is missing"),
        (gpt2(&[(".pre", text("viking"))]), "the pre-tokenizer `viking` is not supported"),
        (gpt2(&[(".pre", text("gpt-2"))]), "`tokenizer.ggml.merges` is missing"),
        (gpt2(&[(".pre", text("gpt-2")), (".merges", strings(&["ab"]))]), "a space between, got `ab`"),
        (vec![(".tokens", text("a"))], "`tokenizer.ggml.tokens`: expected an array of strings"),
        (vec![(".tokens", strings(&["a"; 10]))], "`a` is both token 0 and token 1"),
        (vec![(".tokens", strings(&[&"a".repeat(5000)]))], "at most 4096 bytes in a token"),
        (vec![(".token_type", Value::Integers(vec![1]))], "token_type`: expected one for each of 10"),
        (vec![(".scores", Value::Floats(vec![1.0]))], "scores`: expected one for each of 10"),
        (vec![(".eos_token_id", Value::Integer(10))], "eos_token_id`: no token has the id 10"),
        (vec![(".token_type", Value::Integers(vec![1; 10]))], "bos_token_id` is missing"),
    ] {
        let error = load_with(&TOKENS, &keys).err().unwrap().to_string();
        assert!(error.starts_with("model.gguf: ") && error.contains(cause), "expected {cause}, got {error}");
    }
}

#[test]
fn small_vocabulary_cannot_ask_for_huge_merges() {
    let runs = Vec::from_iter((1..500).map(|length| "a".repeat(length)));
    let error = load_with(&Vec::from_iter(runs.iter().map(|run| (run.as_str(), NORMAL))), &[]).err().unwrap();
    assert!(error.to_string().contains("bytes of merges"), "{error}");
}

#[test]
fn added_tokens_cannot_ask_for_a_huge_automaton() {
    let names = Vec::from_iter((0..300).map(|index| format!("{index:4000}")));
    let error =
        load_with(&Vec::from_iter(names.iter().map(|name| (name.as_str(), CONTROL))), &[]).err().unwrap();
    assert!(error.to_string().contains("bytes of control and user-defined tokens"), "{error}");
}
