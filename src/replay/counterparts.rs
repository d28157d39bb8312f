//! Which recorded response to compare with each new one. A request's choices may interleave differently each time.

use std::collections::{BTreeMap, VecDeque};

use super::job::read_response;
use crate::api::Result;
use crate::recording::StoredMessage;
use crate::wire::AnyResponse;

pub struct Counterparts<'a> {
    unread: &'a [StoredMessage],
    /// By choice, those that were passed over on the way to another choice's.
    passed: BTreeMap<u32, VecDeque<&'a StoredMessage>>,
}

impl<'a> Counterparts<'a> {
    pub fn new(recorded: &'a [StoredMessage]) -> Self {
        Self { unread: recorded, passed: BTreeMap::new() }
    }

    /// The next recorded response of the choice that `got` belongs to, if there is one.
    pub fn next(&mut self, got: &AnyResponse) -> Option<Result<AnyResponse>> {
        if let Some(stored) = self.passed.get_mut(&choice(got)).and_then(VecDeque::pop_front) {
            return Some(read_response(stored));
        }
        loop {
            let stored = self.unread.split_off_first()?;
            match read_response(stored) {
                Ok(other) if choice(&other) != choice(got) => {
                    self.passed.entry(choice(&other)).or_default().push_back(stored);
                }
                found => return Some(found),
            }
        }
    }
}

pub fn choice(response: &AnyResponse) -> u32 {
    if let AnyResponse::Generate(piece) = response { piece.index } else { 0 }
}
