//! When the recorded server let each idle sequence go. A faster replay would otherwise keep them all.

use std::collections::{BTreeMap, HashMap};

use super::exchanges::{Exchange, Exchanges};
use crate::api::Result;
use crate::replay::job::SequenceKey;

/// A time, the number of the request that set it, and whether that only branched from the sequence.
type Due = (u64, u64, bool);

#[derive(Default)]
pub struct Expiries {
    queue: BTreeMap<Due, SequenceKey>,
    /// With its lifetime, which a request that fails does not record.
    live: HashMap<SequenceKey, (Due, u64)>,
}

impl Expiries {
    /// Any request starts its sequence's time afresh, and its source's.
    pub fn note(&mut self, exchange: &Exchange) {
        if let Some(source) = &exchange.source {
            self.renew(source, (exchange.end_ns(), exchange.number, true), None);
        }
        if let Some(key) = &exchange.sequence {
            let recorded = exchange.end.as_ref().and_then(|end| end.lifetime_microseconds);
            self.renew(key, (exchange.end_ns(), exchange.number, false), recorded);
        }
    }

    fn renew(&mut self, key: &SequenceKey, (from_ns, number, is_source): Due, microseconds: Option<u64>) {
        let earlier = self.live.remove(key).inspect(|(due, _)| _ = self.queue.remove(due));
        let lifetime_ns =
            microseconds.map(|micros| micros.saturating_mul(1000)).or(earlier.map(|(_, ns)| ns));
        if let Some(lifetime_ns @ 1..) = lifetime_ns {
            let due = (from_ns.saturating_add(lifetime_ns), number, is_source);
            self.queue.insert(due, key.clone());
            self.live.insert(key.clone(), (due, lifetime_ns));
        }
    }

    /// A sequence that had expired when the next request arrived, and the time of its expiry.
    pub fn next(&mut self, exchanges: &mut Exchanges) -> Result<Option<(SequenceKey, u64)>> {
        let Some(next) = exchanges.peek(0)? else { return Ok(None) };
        let (now_ns, settled_ns) = (next.time_ns, next.end_ns());
        while let Some(first) = self.queue.first_entry().filter(|first| first.key().0 < now_ns) {
            let ((due_ns, ..), key) = first.remove_entry();
            // A worker that was inside a long step takes a late request before it looks at the time.
            if !exchanges.has_request_by(&key, settled_ns)? {
                self.live.remove(&key);
                return Ok(Some((key, due_ns)));
            }
        }
        Ok(None)
    }
}

impl Exchange {
    fn end_ns(&self) -> u64 {
        self.time_ns.saturating_add(self.lasted.unwrap_or_default().as_nanos() as u64)
    }
}

impl Exchanges {
    fn has_request_by(&mut self, key: &SequenceKey, time_ns: u64) -> Result<bool> {
        let mut index = 0;
        while let Some(next) = self.peek(index)?.filter(|next| next.time_ns <= time_ns) {
            if [&next.sequence, &next.source].iter().any(|named| named.as_ref() == Some(key)) {
                return Ok(true);
            }
            index += 1;
        }
        Ok(false)
    }
}
