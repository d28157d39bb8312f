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
    /// When the idle state expires, if no request is queued by then. `None` for state that is leaving for a store.
    pub expires: Option<Instant>,
    pub is_durable: bool,
}

pub(super) struct Sequences<S> {
    pub all: SlotMap<SequenceKey, SequenceEntry<S>>,
    /// Clients choose the ids, so this keeps the standard hasher.
    by_id: std::collections::HashMap<SequenceId, SequenceKey>,
    /// Those with no request, soonest to expire first: the plain ones, and the durable ones.
    idle: [BTreeSet<(Instant, SequenceKey)>; 2],
}

impl<S> Sequences<S> {
    pub fn new() -> Self {
        Self { all: SlotMap::with_key(), by_id: Default::default(), idle: Default::default() }
    }

    pub fn find(&self, id: &SequenceId) -> Option<SequenceKey> {
        self.by_id.get(id).copied()
    }

    /// Puts a request at the back of its sequence's queue.
    pub fn join(&mut self, id: &SequenceId, request: RequestKey) -> SequenceKey {
        let key = self.by_id.get(id).copied().unwrap_or_else(|| {
            let (state, grant, requests) = (None, Grant::default(), VecDeque::new());
            let key = self.all.insert(SequenceEntry {
                id: id.clone(),
                state,
                grant,
                requests,
                expires: None,
                is_durable: false,
            });
            self.by_id.insert(id.clone(), key);
            key
        });
        let sequence = &mut self.all[key];
        if let Some(expires) = sequence.expires {
            self.idle[usize::from(sequence.is_durable)].remove(&(expires, key));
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
            (None, Some(expires)) => _ = self.idle[usize::from(sequence.is_durable)].insert((expires, key)),
            (None, None) if sequence.state.is_some() => {}
            (None, None) => self.remove(key),
        }
        None
    }

    pub fn next_expiry(&self, is_durable: bool) -> Option<Instant> {
        self.idle[usize::from(is_durable)].first().map(|&(expires, _)| expires)
    }

    /// The idle sequence that is next to expire, which now never will. It keeps its state and its grant.
    pub fn pop_idle(&mut self, is_durable: bool) -> Option<(SequenceId, Grant)> {
        let (_, key) = self.idle[usize::from(is_durable)].pop_first()?;
        let sequence = &mut self.all[key];
        sequence.expires = None;
        Some((sequence.id.clone(), sequence.grant))
    }

    /// Drops the state that no request is using, and returns its grant.
    pub fn clear(&mut self, key: SequenceKey) -> Grant {
        let sequence = &mut self.all[key];
        if let Some(expires) = sequence.expires.take() {
            self.idle[usize::from(sequence.is_durable)].remove(&(expires, key));
        }
        sequence.state = None;
        let grant = std::mem::take(&mut sequence.grant);
        if sequence.requests.is_empty() {
            self.remove(key);
        }
        grant
    }

    fn remove(&mut self, key: SequenceKey) {
        let sequence = self.all.remove(key).expect("a sequence is removed once");
        self.by_id.remove(&sequence.id);
    }

    #[cfg(test)]
    pub fn audit(&self) {
        assert_eq!(self.all.len(), self.by_id.len());
        let mut idle = <[BTreeSet<_>; 2]>::default();
        for (key, sequence) in self.all.iter().filter(|(_, sequence)| sequence.requests.is_empty()) {
            assert!(sequence.state.is_some() && (sequence.expires.is_some() || sequence.is_durable));
            idle[usize::from(sequence.is_durable)].extend(sequence.expires.map(|expires| (expires, key)));
        }
        assert_eq!(idle, self.idle);
    }
}
