//! The recording format: MCAP files of protobuf messages. What the messages say is `grpc`'s business.

mod files;
mod label;
mod names;
mod part;
mod reader;
mod record;
mod recorder;
#[cfg(test)]
mod tests;
mod writer;

pub use label::Label;
pub use part::{Item, Stored, is_recording};
pub use reader::Reader;
pub use recorder::{Recorder, Settings};
pub use writer::Writer;

/// The name of the metadata record that stands where messages are missing.
const DROPPED: &str = "stepserve.dropped";

/// The name of the metadata record that ends a file when another follows it.
const CONTINUED: &str = "stepserve.continued";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Requests,
    Responses,
    Ends,
}

impl Topic {
    const ALL: [Self; 3] = [Self::Requests, Self::Responses, Self::Ends];

    fn name(self) -> &'static str {
        ["/requests", "/responses", "/ends"][self as usize]
    }

    fn schema(self) -> &'static str {
        ["stepserve.v1.RecordedRequest", "stepserve.v1.RecordedResponse", "stepserve.v1.RecordedEnd"]
            [self as usize]
    }
}

/// Messages that the recorder had no room for.
#[derive(Debug, Clone, Copy, Default)]
pub struct Dropped {
    pub requests: u64,
    pub responses: u64,
}

/// Nanoseconds since 1970, which is how MCAP tells the time.
pub fn now_ns() -> u64 {
    std::time::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}
