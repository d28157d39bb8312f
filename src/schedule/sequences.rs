//! Client-driven sequences: one request at a time each, in the order sent, until they idle out.

use std::collections::{BTreeSet, VecDeque};
use std::time::Instant;

use slotmap::SlotMap;

use super::RequestKey;
use super::budget::Grant;
use crate::api::SequenceId;

slotmap::new_key_type! {
    pub(super) struct SequenceKey;
}

/// Exists while it has state or a request.
pub(super) struct SequenceEntry<S> {
    id: SequenceId,
    /// Absent before a start has committed, and while the request at the front has it.
    pub state: Option<S>,
    pub grant: Grant,
    pub requests: VecDeque<RequestKey>,
    /// When the idle state expires, if no request is queued by then.
    pub expires: Option<Instant>,
}

pub(super) struct Sequences<S> {
    pub all: SlotMap<SequenceKey, SequenceEntry<S>>,
    /// Clients choose the ids, so this keeps the standard hasher.
    by_id: std::collections::HashMap<SequenceId, SequenceKey>,
    /// Those with no request, soonest to expire first.
    idle: BTreeSet<(Instant, SequenceKey)>,
}

impl<S> Sequences<S> {
    pub fn new() -> Self {
        Self { all: SlotMap::with_key(), by_id: Default::default(), idle: BTreeSet::new() }
    }

    /// Puts a request at the back of its sequence's queue.
    pub fn join(&mut self, id: &SequenceId, request: RequestKey) -> SequenceKey {
        let key = self.by_id.get(id).copied().unwrap_or_else(|| {
            let (state, grant, requests) = (None, Grant::default(), VecDeque::new());
            let key =
                self.all.insert(SequenceEntry { id: id.clone(), state, grant, requests, expires: None });
            self.by_id.insert(id.clone(), key);
            key
        });
        let sequence = &mut self.all[key];
        if let Some(expires) = sequence.expires {
            self.idle.remove(&(expires, key));
        }
        sequence.requests.push_back(request);
        key
    }

    /// Takes a request out of its sequence, and returns the one that this moves to the front.
    pub fn leave(&mut self, key: SequenceKey, request: RequestKey) -> Option<RequestKey> {
        let sequence = &mut self.all[key];
        let index = sequence.requests.iter().position(|&queued| queued == request);
        sequence.requests.remove(index.expect("a request leaves the sequence that it joined"));
        match (sequence.requests.front(), sequence.expires) {
            (Some(&next), _) => return (index == Some(0)).then_some(next),
            (None, Some(expires)) => _ = self.idle.insert((expires, key)),
            (None, None) => _ = self.remove(key),
        }
        None
    }

    pub fn next_expiry(&self) -> Option<Instant> {
        self.idle.first().map(|&(expires, _)| expires)
    }

    /// Removes the idle sequence that is next to expire.
    pub fn pop_idle(&mut self) -> Option<(SequenceId, Grant)> {
        let (_, key) = self.idle.pop_first()?;
        let sequence = self.remove(key);
        Some((sequence.id, sequence.grant))
    }

    fn remove(&mut self, key: SequenceKey) -> SequenceEntry<S> {
        let sequence = self.all.remove(key).expect("a sequence is removed once");
        self.by_id.remove(&sequence.id);
        sequence
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert_eq!(self.all.len(), self.by_id.len());
        let idle = self.all.iter().filter(|(_, sequence)| sequence.requests.is_empty());
        let idle = idle.map(|(key, sequence)| (sequence.expires.expect("idle state expires"), key));
        assert_eq!(idle.collect::<BTreeSet<_>>(), self.idle);
    }
}
