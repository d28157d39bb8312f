//! The recording format: MCAP files of protobuf messages. This module never decodes the messages.

mod file_reader;
mod format;
mod label;
mod names;
mod reader;
mod record;
mod recorder;
mod rotation;
#[cfg(test)]
mod tests;
mod writer;

pub use file_reader::{Item, StoredMessage, is_recording};
pub use format::{Dropped, REVISION, Topic, now_ns};
pub use label::FileLabel;
pub use reader::Reader;
pub use recorder::{Recorder, RecorderSettings};
pub use writer::Writer;
