//! Requests from text files: JSON Lines, and the Azure and Mooncake traces. docs/replay-files.md has the formats.

mod chat;
mod prompt;
mod record;
mod source;
mod table;
mod timestamps;
mod trace;

use std::collections::BTreeSet;
use std::fmt::Display;
use std::fs::File;
use std::io::Read;
use std::path::Path;

use parking_lot::Mutex;

use self::source::LineReader;
use self::table::Columns;
use self::timestamps::TimestampParser;
pub use self::trace::LengthScale;
use self::trace::PromptGenerator;
use super::job::Job;
use crate::api::{Delivery, Result, invalid, quoted};
use crate::wire::AnyRequest;

/// How far down a file its header or first request may stand.
const MAX_TITLE_LINES: usize = 50;

/// What a line says, before it is given its place in the file.
struct Entry {
    timestamp: Option<String>,
    /// It may name no model. Its tensors are raw, or JSON if they have no type yet.
    request: AnyRequest,
    chat_id: String,
    /// It is for a language model.
    is_text: bool,
    streamed: bool,
}

impl Entry {
    fn new(request: AnyRequest, is_text: bool, streamed: bool) -> Self {
        Self { timestamp: None, request, chat_id: String::new(), is_text, streamed }
    }
}

/// The requests of a file, numbered by their lines. An error names its line, and reading can go on after it.
pub struct Lines {
    source: LineReader,
    /// `None` for JSON Lines.
    columns: Option<Columns>,
    timestamps: TimestampParser,
    prompts: PromptGenerator,
}

/// Tells the format from the content. Errors leave it to the caller to name the file.
pub fn open(path: &Path, scale: LengthScale) -> Result<Lines> {
    Lines::new(File::open(path).map_err(|error| invalid!("cannot read the file: {error}"))?, scale)
}

impl Lines {
    fn new(file: impl Read + Send + 'static, scale: LengthScale) -> Result<Self> {
        let mut source = LineReader::new(file)?;
        let columns = find_start(&mut source)?;
        let (number, line) = source.next().ok_or_else(|| invalid!("it holds a header and no requests"))??;
        source.put_back(number, line);
        let timestamps = TimestampParser::new(columns.is_some());
        Ok(Self { source, columns, timestamps, prompts: PromptGenerator::new(scale) })
    }

    fn read(&mut self, number: u64, line: &[u8]) -> Result<Option<Job>> {
        let entry = match &self.columns {
            // Only numbers matter in a table, so a note in another encoding does no harm.
            Some(columns) => columns.read(&String::from_utf8_lossy(line), &mut self.prompts)?,
            None => Some(record::read(line, number, &mut self.prompts)?),
        };
        let Some(Entry { timestamp, request, chat_id, is_text, streamed }) = entry else { return Ok(None) };
        let at = timestamp.map(|timestamp| self.timestamps.read(&timestamp, number)).transpose()?;
        let delivery = if streamed { Delivery::Stream } else { Delivery::Unary };
        Ok(Some(Job { is_text, chat_id, ..Job::new(number, at, request, delivery) }))
    }
}

impl Iterator for Lines {
    type Item = Result<Job>;

    fn next(&mut self) -> Option<Result<Job>> {
        loop {
            let job = self.source.next()?.and_then(|(number, line)| {
                self.read(number, &line).map_err(|error| error.about(format_args!("line {number}")))
            });
            if let Some(job) = job.transpose() {
                return Some(job);
            }
        }
    }
}

/// Passes over any title, up to the first object of JSON Lines or past the header of a table.
fn find_start(source: &mut LineReader) -> Result<Option<Columns>> {
    let mut titles: Vec<(u64, String)> = Vec::new();
    let columns = loop {
        let Some((number, line)) = source.next().filter(|_| titles.len() < MAX_TITLE_LINES).transpose()?
        else {
            return Err(match titles.first() {
                None => invalid!("it holds no requests"),
                Some((number, title)) => invalid!(
                    "line {number}: expected a JSON object, or a trace's header `{}`, got {title}",
                    table::TITLES.join(",")
                ),
            });
        };
        // A brace anywhere makes it a request, perhaps a broken one, rather than a title.
        if line.starts_with(b"[") || line.contains(&b'{') || line.ends_with(b"}") {
            source.put_back(number, line);
            break None;
        }
        let line = String::from_utf8_lossy(&line);
        match Columns::find(&line).map_err(|error| error.about(format_args!("line {number}")))? {
            Some(columns) => break Some(columns),
            None => titles.push((number, quoted(&line))),
        }
    };
    for (number, title) in titles {
        warn(&title, number, format_args!("{title} is taken as a title, not a request"));
    }
    Ok(columns)
}

/// Says each thing once, however many lines it applies to and however often the file is read.
fn warn(topic: &str, line: u64, message: impl Display) {
    const MOST: usize = 100;
    static SAID: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let mut said = SAID.lock();
    if said.len() < MOST && !said.contains(topic) {
        said.insert(topic.to_owned());
        eprintln!("warning: line {line}: {message}");
    }
}

#[cfg(test)]
mod tests;
