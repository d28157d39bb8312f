//! The topics and markers that a recording holds.

/// The name of the metadata record that stands where messages are missing.
pub const DROPPED: &str = "stepserve.dropped";

/// The name of the metadata record that ends a file when another follows it.
pub const CONTINUED: &str = "stepserve.continued";

/// What this release writes as a request's `revision`. recording.proto says what each means.
pub const REVISION: u32 = 1;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Topic {
    Requests,
    Responses,
    Ends,
}

impl Topic {
    pub(super) const ALL: [Self; 3] = [Self::Requests, Self::Responses, Self::Ends];

    pub(super) fn name(self) -> &'static str {
        ["/requests", "/responses", "/ends"][self as usize]
    }

    pub(super) fn schema(self) -> &'static str {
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
