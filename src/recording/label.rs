//! The metadata record that opens each file, and says what it is.

use mcap::records::Metadata;

use crate::api::{Result, invalid, quoted};

const NAME: &str = "stepserve";
const FORMAT_VERSION: &str = "1";

#[derive(Debug, Clone)]
pub struct FileLabel {
    /// Shared by the files that one server wrote.
    pub(super) recording: String,
    /// The file's index among them, from 0.
    pub(super) part: u64,
    /// The number in the file's original name, or 0.
    pub(super) name_number: u64,
    /// `replay --output` wrote it, and not a server.
    pub results: bool,
}

impl FileLabel {
    pub fn new(results: bool) -> Self {
        Self { recording: format!("{:016x}", fastrand::u64(..)), part: 0, name_number: 0, results }
    }

    pub(super) fn to_record(&self) -> Metadata {
        let fields = [
            ("format_version", FORMAT_VERSION.to_owned()),
            ("server_version", env!("CARGO_PKG_VERSION").to_owned()),
            ("written_by", if self.results { "replay" } else { "serve" }.to_owned()),
            ("recording", self.recording.clone()),
            ("part", self.part.to_string()),
            ("name_number", self.name_number.to_string()),
        ];
        Metadata { name: NAME.into(), metadata: fields.map(|(key, value)| (key.to_owned(), value)).into() }
    }

    /// `None` for a record of another kind.
    pub(super) fn from_record(record: &Metadata) -> Result<Option<Self>> {
        if record.name != NAME {
            return Ok(None);
        }
        let field = |key| record.metadata.get(key).map_or("", String::as_str);
        if field("format_version") != FORMAT_VERSION {
            return Err(invalid!(
                "expected format version {FORMAT_VERSION}, got {}; replay it with a newer stepserve",
                quoted(field("format_version"))
            ));
        }
        Ok(Some(Self {
            recording: field("recording").to_owned(),
            part: field("part").parse().unwrap_or(0),
            name_number: field("name_number").parse().unwrap_or(0),
            results: field("written_by") == "replay",
        }))
    }
}
