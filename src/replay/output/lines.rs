//! Results as JSON Lines: one line for each request.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufRead, BufReader, BufWriter, Write};

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};

use super::{EarlierResult, Format, unwritable};
use crate::api::{DType, Delivery, Result, invalid};
use crate::replay::counterparts::choice;
use crate::replay::play::Played;
use crate::wire::AnyResponse;
use crate::wire::json;
use crate::wire::status::Code;

/// How every line begins, which tells a line that a crash cut off from someone else's text.
const OPENING: &[u8] = b"{\"request\":";

#[derive(Deserialize)]
struct ResultLine {
    request: u64,
    #[serde(default)]
    id: String,
    #[serde(default)]
    failed: bool,
    mismatch: Option<IgnoredAny>,
    #[serde(default)]
    fingerprint: String,
}

/// Returns the bytes of the whole results.
pub fn read(file: &File, mut pass: impl FnMut(EarlierResult) -> Result<()>) -> Result<u64> {
    let (mut reader, mut line, mut whole_bytes) = (BufReader::new(file), Vec::new(), 0);
    for number in 1u64.. {
        line.clear();
        reader.read_until(b'\n', &mut line).map_err(|error| invalid!("cannot read it: {error}"))?;
        if !line.ends_with(b"\n") && line.iter().zip(OPENING).all(|(got, expected)| got == expected) {
            break;
        }
        let written = serde_json::from_slice(&line).ok().filter(|_| line.ends_with(b"\n"));
        let Some(ResultLine { request, id, failed, mismatch, fingerprint }) = written else {
            return Err(invalid!("line {number} is not a result of `replay`; name another --output"));
        };
        pass(EarlierResult { number: request, id, fingerprint, is_fault: failed || mismatch.is_some() })?;
        whole_bytes += line.len() as u64;
    }
    Ok(whole_bytes)
}

pub struct JsonLines(BufWriter<File>);

impl JsonLines {
    pub fn open(file: File, whole_bytes: u64) -> Result<Self> {
        if file.metadata().map_err(unwritable)?.len() > whole_bytes {
            file.set_len(whole_bytes).map_err(unwritable)?;
        }
        Ok(Self(BufWriter::with_capacity(64 << 10, file)))
    }
}

impl Format for JsonLines {
    fn render(&self, played: Played) -> io::Result<Vec<u8>> {
        let line = line(&played).map_err(|error| io::Error::other(error.about(played.job.title())))?;
        Ok(serde_json::to_vec(&line)?)
    }

    fn write(&mut self, rendered: &[u8]) -> io::Result<()> {
        self.0.write_all(rendered)?;
        self.0.write_all(b"\n")
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }

    fn finish(mut self: Box<Self>, _: bool) -> io::Result<()> {
        self.flush()
    }
}

fn line(Played { job, outcome, responses, status, difference, .. }: &Played) -> Result<Value> {
    let mut line = json!({"request": job.number, "model_name": job.request.model()});
    if !job.id().is_empty() {
        line["id"] = job.id().into();
    }
    if job.is_text && !responses.is_empty() {
        let mut texts = BTreeMap::from([(0, String::new())]);
        for (_, response) in responses {
            texts.entry(choice(response)).or_default().extend(text(response));
        }
        line["text"] = texts[&0].as_str().into();
        if texts.len() > 1 {
            line["texts"] = texts.into_values().collect();
        }
        line["input_tokens"] = outcome.input_tokens.into();
        line["output_tokens"] = outcome.output_tokens.into();
    }
    let bodies = responses.iter().map(|(_, response)| match response {
        AnyResponse::Infer(response) => json::response::write(response),
        AnyResponse::Generate(response) => Ok(json::response::write_piece(response)),
    });
    let mut bodies = bodies.collect::<Result<Vec<_>>>()?;
    if job.delivery == Delivery::Stream || job.infer().is_none() {
        line["responses"] = bodies.into();
    } else if let Some(Value::Object(body)) = bodies.pop() {
        body.into_iter().filter(|(key, _)| key != "id").for_each(|(key, value)| line[key] = value);
    }
    if status.code() != Code::Ok {
        line["error"] = status.message().into();
        line["code"] = format!("{:?}", status.code()).into();
        line["failed"] = outcome.failure.is_some().into();
    }
    if let Some(difference) = difference {
        line["mismatch"] = difference.as_str().into();
    }
    line["fingerprint"] = job.fingerprint.as_str().into();
    Ok(line)
}

fn text(response: &AnyResponse) -> Option<String> {
    match response {
        AnyResponse::Generate(piece) => Some(piece.text.clone()),
        AnyResponse::Infer(response) => {
            let tensor =
                response.tensor("text_output")?.ok().filter(|tensor| tensor.dtype() == DType::Bytes)?;
            Some(tensor.strings().map(String::from_utf8_lossy).collect())
        }
    }
}
