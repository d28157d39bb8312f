//! One line of JSON Lines: tensors, a prompt, a chat, or a row of a trace.

use serde_json::error::Category;

use super::trace::{BLOCK_TOKENS, PromptGenerator, TraceRow};
use super::{Entry, chat, prompt, warn};
use crate::api::encoding::without_python_numbers;
use crate::api::{DType, Error, Result, invalid, quoted, unknown_name};
use crate::llm::SamplingParams;
use crate::wire::AnyRequest;
use crate::wire::json::fields::{Fields, cause, expected, flag, integer, list, name, string, whole};
use crate::wire::json::request;
use crate::wire::names::{PARAMETERS, foreign_key, letters, same_name, typos};
use crate::wire::proto::inference::ModelInferRequest;

const KEYS: [&str; 10] = [
    "timestamp",
    "model_name",
    "model_version",
    "prompt",
    "stream",
    "inputs",
    "outputs",
    "parameters",
    "hash_ids",
    "output_length",
];

pub fn read(line: &[u8], number: u64, prompts: &mut PromptGenerator) -> Result<Entry> {
    let line = str::from_utf8(line)
        .map_err(|error| invalid!("byte {} is not UTF-8; save the file as UTF-8", error.valid_up_to() + 1))?;
    let line = line.trim_end().trim_end_matches(',');
    let mended;
    let mut fields: Fields = match serde_json::from_str(line) {
        Ok(fields) => fields,
        Err(error) => {
            mended = without_python_numbers(line, "null");
            serde_json::from_str(&mended).map_err(|_| not_json(line, &error))?
        }
    };

    let timestamp = fields.take(&["timestamp"], string)?;
    let model_name = fields.take(&["model_name", "model"], name)?;
    let model_version = fields.take(&["model_version"], name)?;
    let id = fields.take(&["id"], name)?;
    let mut entry = if let Some(entry) = prompt::read(&mut fields)? {
        entry
    } else if let Some(lengths) = lengths(&mut fields, number)? {
        prompts.make(&lengths)?
    } else if !fields.peek("inputs").is_some_and(|json| json.starts_with('{'))
        && let Some(request) = request::read(&mut fields)?
    {
        tensors(request, &mut fields)?
    } else if fields.peek("inputs").is_none()
        && let Some(entry) = chat::read(&mut fields)?
    {
        refuse_rest(&fields, chat::KEYS.into_iter().chain(SamplingParams::KEYS))?;
        entry
    } else if let Some(request) = request::read_short(&mut fields)? {
        let entry = tensors(request, &mut fields)?;
        refuse_rest(&fields, ["inputs", "outputs"].into_iter().chain(PARAMETERS))?;
        entry
    } else {
        let keys: Vec<_> = fields.0.iter().take(10).map(|(key, _)| quoted(key)).collect();
        let got = if keys.is_empty() { "none of them".into() } else { keys.join(", ") };
        return Err(invalid!("expected the key `prompt`, `messages`, `inputs` or `input_length`, got {got}"));
    };
    for (key, _) in &fields.0 {
        check_unused(key)?;
        let key = quoted(key);
        warn(&key, number, format_args!("the key {key} is not part of a request, and is ignored"));
    }
    let labels = [model_name, model_version, id].map(Option::unwrap_or_default);
    match &mut entry.request {
        AnyRequest::Infer(request) => [request.model_name, request.model_version, request.id] = labels,
        AnyRequest::Generate(request) => [request.model, request.model_version, entry.chat_id] = labels,
    }
    Ok(Entry { timestamp, ..entry })
}

fn tensors(request: ModelInferRequest, fields: &mut Fields) -> Result<Entry> {
    // A step program may use these names too, but its tensors have a row axis.
    let find = |name: &str, dtype: DType| {
        let mut inputs = request.inputs.iter().zip(&request.raw_input_contents);
        let found = inputs.find(|(input, _)| {
            input.name == name && input.datatype == dtype.wire_name() && input.shape.len() == 1
        });
        found.map(|(_, data)| &data[..])
    };
    let is_text = find("text_input", DType::Bytes).or(find("input_ids", DType::I32)).is_some();
    let asks_stream =
        is_text && find("stream", DType::Bool) == Some(&[1]) || request.parameters.contains_key("chunk");
    let streamed = fields.take(&["stream"], flag)?.unwrap_or(asks_stream);
    Ok(Entry::new(AnyRequest::Infer(request), is_text, streamed))
}

/// Under Mooncake's names or Azure's.
fn lengths(fields: &mut Fields, line: u64) -> Result<Option<TraceRow>> {
    let Some(input_tokens) = fields.take(&["input_length", "ContextTokens"], whole)? else { return Ok(None) };
    let output_tokens = fields.require(&["output_length", "GeneratedTokens"], whole)?;
    let block = |json: &str| integer::<i128>(json).map(|id| id as u64);
    let blocks = fields.take(&["hash_ids"], |json| list(json, block))?.unwrap_or_default();
    let (got, needed) = (blocks.len() as u64, input_tokens.div_ceil(BLOCK_TOKENS));
    if got > 0 && !(input_tokens / BLOCK_TOKENS..=needed).contains(&got) {
        let problem = format_args!(
            "expected {needed} `hash_ids`, one for each {BLOCK_TOKENS} tokens, got {got}; shared prefixes may \
             not be as long as they were"
        );
        warn("blocks", line, problem);
    }
    Ok(Some(TraceRow { input_tokens, output_tokens, blocks }))
}

/// For a chat or the short form of tensors, where a slip such as `step` would pass for a spare column.
fn refuse_rest(fields: &Fields, known: impl Iterator<Item = &'static str>) -> Result<()> {
    let Some((key, _)) = fields.0.first() else { return Ok(()) };
    Err(Error::Invalid(unknown_name("key", key, known.chain(["model", "id", "timestamp", "stream"]))))
}

/// A table's other columns can be ignored. A key that was meant to change the answer cannot.
fn check_unused(key: &str) -> Result<()> {
    let shown = quoted(key);
    let ours = || KEYS.into_iter().chain(SamplingParams::KEYS);
    // Tables have columns of these names for reasons of their own.
    if ours()
        .chain(PARAMETERS)
        .filter(|known| !["members", "durable", "checkpoint"].contains(known))
        .any(|known| same_name(key, known))
    {
        return Err(invalid!(
            "{shown} does not go with the line's other keys: sampling keys stand beside `prompt`, and beside \
             a list of `inputs` options go into `parameters`"
        ));
    }
    // Short names resemble too many words.
    let is_slip = |known: &&str| letters(known).count() > 7 && typos(key, known, 1).is_some();
    match foreign_key(key).or_else(|| ours().find(is_slip).map(Some)) {
        Some(Some(known)) => Err(invalid!("unknown key {shown}; write `{known}`, or remove it")),
        Some(None) => Err(invalid!("the key {shown} is not supported; remove it")),
        None => Ok(()),
    }
}

fn not_json(line: &str, error: &serde_json::Error) -> Error {
    let line = line.trim_start();
    if line.starts_with('[') {
        return invalid!(
            "expected a JSON object on each line, got a list; save it with pandas' `lines=True`, or pass it \
             through `jq -c '.[]'`"
        );
    }
    if !line.starts_with('{') {
        return expected("a JSON object", line);
    }
    if error.classify() == Category::Eof {
        return invalid!(
            "the JSON object does not end on this line: it is cut short, or spread over several lines, which \
             `jq -c .` joins"
        );
    }
    let hint = if line.starts_with("{'") || line.contains('“') {
        "; JSON takes straight double quotes"
    } else {
        ""
    };
    invalid!("it is not JSON: {} at column {}{hint}", cause(error), error.column())
}
