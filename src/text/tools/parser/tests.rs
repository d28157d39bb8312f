use super::*;
use CallFormat::{Hermes, Llama, MistralList};

const NAMED: CallFormat = CallFormat::MistralNamed { with_id: false };

/// The text, each call as `name{arguments}`, and whether the calls are whole.
type Answer = (String, Vec<String>, bool);

fn parser(format: CallFormat, single_call: bool) -> CallParser {
    CallParser::new(Arc::new(CallSyntax { format, names: ["f", "go"].map(String::from).into(), single_call }))
}

fn read(mut parser: CallParser, pieces: &[&str]) -> Answer {
    let (mut text, mut calls) = (String::new(), Vec::new());
    for (index, piece) in pieces.iter().enumerate() {
        let parsed = parser.push(piece, index + 1 == pieces.len());
        text += &parsed.text;
        for part in parsed.parts {
            calls.extend(part.name);
            assert_eq!(part.index as usize + 1, calls.len());
            calls[part.index as usize] += &part.arguments;
        }
    }
    (text, calls, parser.has_whole_calls())
}

const CALLS: &[(CallFormat, &str, &str, &[&str])] = &[
    (
        Hermes,
        "é\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": [{}]}}\n</tool_call>\n",
        "é\n",
        &[r#"f{"a": [{}]}"#],
    ),
    (
        Hermes,
        r#" <tool_call>{"name":"f"}</tool_call> <tool_call>{"name":"go","arguments":{}}</tool_call>ok"#,
        "ok",
        &["f{}", "go{}"],
    ),
    (
        Hermes,
        r#"<tool_call>{"arguments": {"name": "go"}, "name": "f"}</tool_call>"#,
        "",
        &[r#"f{"name": "go"}"#],
    ),
    (
        Hermes,
        r#"<tool_call>{"name":"f","arguments":{"a":"}\"</tool_call>\\"}}"#,
        "",
        &[r#"f{"a":"}\"</tool_call>\\"}"#],
    ),
    (
        Hermes,
        "<<tool_call><tool_call>{\"name\":\"f\",\"arguments\":{}\n</tool_call>",
        "<<tool_call>",
        &["f{}"],
    ),
    (
        Llama,
        r#"{"name": "f", "parameters": {"a": 1}}; {"name": "go", "parameters": {}}"#,
        "",
        &[r#"f{"a": 1}"#, "go{}"],
    ),
    (Llama, r#"So<|python_tag|>{"type": "function", "name": "f", "parameters": {}}"#, "So", &["f{}"]),
    (Llama, "So:\n{\"name\": \"f\", \"parameters\": {}}", "So:\n", &["f{}"]),
    (
        MistralList,
        r#"[TOOL_CALLS] [{"name": "f", "arguments": {}, "id": "a}"}, {"name": "go", "arguments": {}}]"#,
        "",
        &["f{}", "go{}"],
    ),
    (
        NAMED,
        r#"[a][TOOL_CALLS]f[ARGS]{"a": 1}[TOOL_CALLS]go[CALL_ID]abcdefghi[ARGS]{}"#,
        "[a]",
        &[r#"f{"a": 1}"#, "go{}"],
    ),
];

const TEXTS: &[(CallFormat, &str)] = &[
    (Hermes, " a <tool_call> is a tag, like </tool_call> and <tool_"),
    (Hermes, r#"<tool_call>{"name": "other", "arguments": {}}</tool_call>"#),
    (Hermes, r#"<tool_call>{"name": "f", "arguments": "{}"}</tool_call>"#),
    (Hermes, r#"<tool_call>{"name": "f", "argu"#),
    (Hermes, r#"{"name": "f", "arguments": {}}"#),
    (Llama, r#"{"name": "f"}"#),
    (Llama, r#"{"name": "f", "age": 3, "parameters": {}}"#),
    (Llama, r#"{"example": {"name": "f", "parameters": {}}}"#),
    (Llama, "<|python_tag|>print({})"),
    (MistralList, "[TOOL_CALLS][1, 2]"),
    (NAMED, "[TOOL_CALLS]other[ARGS]{}"),
    (NAMED, " \n"),
];

#[test]
fn calls_are_found_and_the_rest_is_text() {
    for &(format, answer, text, calls) in CALLS {
        let expected = (text.into(), calls.iter().map(|&call| call.into()).collect(), true);
        assert_eq!(read(parser(format, false), &[answer]), expected, "{answer}");
        assert_eq!(read(parser(format, true), &[answer]).1, calls[..1], "{answer}");
    }
}

#[test]
fn what_only_looks_like_a_call_is_all_text() {
    for &(format, answer) in TEXTS {
        assert_eq!(read(parser(format, false), &[answer]), (answer.into(), vec![], false));
    }
}

#[test]
fn open_arguments_are_not_a_whole_call() {
    for ending in ["", "</tool_call>"] {
        let answer = read(parser(Hermes, false), &[r#"<tool_call>{"name":"f","arguments":{"a":[1"#, ending]);
        assert_eq!(answer, (String::new(), vec![r#"f{"a":[1"#.into()], false));
    }
}

#[test]
fn arguments_and_plain_json_are_not_held_back() {
    let mut calling = parser(Llama, false);
    assert_eq!(calling.push(r#"{"name": "f", "parameters": {"a"#, false).parts[0].arguments, r#"{"a"#);
    assert_eq!(calling.push("b", false).parts, [CallPart { index: 0, name: None, arguments: "b".into() }]);
    assert_eq!(parser(Llama, false).push(r#"{"story": "On"#, false).text, r#"{"story": "On"#);
}

#[test]
fn held_text_is_bounded() {
    for (start, filler) in [("", " "), ("<tool_call>", "\n"), (r#"<tool_call>{"arguments":"#, "{")] {
        let answer = start.to_owned() + &filler.repeat(2 * MAX_HELD_BYTES);
        assert!(parser(Hermes, false).push(&answer, false).text == answer, "{start}");
    }
}

#[test]
fn splits_never_matter_and_text_without_calls_is_never_changed() {
    let samples = CALLS.iter().map(|&(format, answer, ..)| (format, answer)).chain(TEXTS.iter().copied());
    let samples = Vec::from_iter(samples);
    for seed in 0..5000 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (format, first) = samples[rng.usize(..samples.len())];
        // Two answers, of which a random stretch is cut out.
        let mut letters = Vec::from_iter(first.chars().chain(samples[rng.usize(..samples.len())].1.chars()));
        let start = rng.usize(..letters.len());
        letters.drain(start..rng.usize(start..=letters.len()).min(start + 20));
        let answer = String::from_iter(&letters);
        let mut pieces = Vec::from_iter(letters.chunk_by(|_, _| rng.bool()).map(String::from_iter));
        pieces.push(String::new());

        let whole = read(parser(format, false), &[&answer]);
        let split = read(parser(format, false), &Vec::from_iter(pieces.iter().map(String::as_str)));
        assert_eq!(split, whole, "seed {seed}");
        assert!(!whole.1.is_empty() || whole.0 == answer, "seed {seed}");
    }
}
