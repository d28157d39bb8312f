//! Forms batches from the requests that are ready to step.

use std::collections::{BTreeMap, VecDeque};
use std::time::Instant;

use super::limits::BatchLimits;
use super::{Batch, BatchClass, BatchPart, Rank};

/// A request passed over for this many batches leads the next one, whatever its priority. Such a
/// rescue happens at most once in as many batches, so urgent work keeps nearly all of the device.
pub(super) const RESCUE_AFTER_BATCHES: u64 = 32;

/// Where a request stands in the queue.
#[derive(Debug, Clone, Copy)]
pub(super) struct QueueKey {
    class: BatchClass,
    rank: Rank,
    order: u64,
}

struct QueueEntry {
    part: BatchPart,
    order: u64,
    /// How many batches had been formed when it lined up.
    batches_before: u64,
    /// When it stops waiting for its batch to fill.
    due: Instant,
}

/// The ready requests of one class: first come, first served within each rank. No rank is empty.
#[derive(Default)]
struct ClassQueue {
    by_rank: BTreeMap<Rank, VecDeque<QueueEntry>>,
    rows: usize,
}

impl ClassQueue {
    /// When a batch should be formed; `None` is at once.
    fn due(&self, class: &BatchClass, limit: usize) -> Option<Instant> {
        let may_wait = !class.max_wait.is_zero() && self.rows < limit;
        may_wait.then(|| self.by_rank.values().flatten().map(|entry| entry.due).min()).flatten()
    }

    /// Moves the front request of a rank into a batch, as far as it fits.
    fn take(&mut self, rank: Rank, space: usize) -> BatchPart {
        let entries = self.by_rank.get_mut(&rank).expect("the rank has a request");
        let QueueEntry { mut part, .. } = entries.pop_front().expect("no rank is empty");
        if entries.is_empty() {
            self.by_rank.remove(&rank);
        }
        self.rows -= part.rows.len();
        part.rows.end = part.rows.end.min(part.rows.start + space);
        part
    }
}

#[derive(Default)]
pub(super) struct BatchQueue {
    classes: BTreeMap<BatchClass, ClassQueue>,
    pub limits: BatchLimits,
    next_order: u64,
    batches: u64,
    last_rescue: u64,
}

impl BatchQueue {
    pub fn push(&mut self, class: BatchClass, rank: Rank, part: BatchPart, due: Instant) -> QueueKey {
        self.next_order += 1;
        let order = self.next_order;
        let ready = self.classes.entry(class).or_default();
        ready.rows += part.rows.len();
        ready.by_rank.entry(rank).or_default().push_back(QueueEntry {
            part,
            order,
            batches_before: self.batches,
            due,
        });
        QueueKey { class, rank, order }
    }

    pub fn remove(&mut self, QueueKey { class, rank, order }: QueueKey) {
        let ready = self.classes.get_mut(&class).expect("a key names its class");
        let entries = ready.by_rank.get_mut(&rank).expect("a key names its rank");
        let index = entries.binary_search_by_key(&order, |entry| entry.order).expect("entries are in order");
        ready.rows -= entries.remove(index).map_or(0, |entry| entry.part.rows.len());
        if entries.is_empty() {
            ready.by_rank.remove(&rank);
        }
        if ready.by_rank.is_empty() {
            self.classes.remove(&class);
        }
    }

    /// When a batch can next be formed, if any request is ready.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let mut soonest = None;
        for (class, ready) in &self.classes {
            match ready.due(class, self.limits.of(class)) {
                Some(due) if due > now => soonest = Some(due.min(soonest.unwrap_or(due))),
                _ => return Some(now),
            }
        }
        soonest
    }

    /// Forms a batch around the most deserving request. All its members leave the queue, even one
    /// whose rows did not all fit: that lines up again, so a wide request takes turns like any other.
    pub fn pop(&mut self, now: Instant) -> Option<Batch> {
        let (class, mut rank) = self.leader(now)?;
        let ready = self.classes.get_mut(&class).expect("the leader is queued");
        let mut space = self.limits.of(&class);
        let mut parts = Vec::with_capacity(space.min(ready.rows));
        while space > 0 {
            let part = ready.take(rank, space);
            space -= part.rows.len();
            parts.push(part);
            let Some((&best, _)) = ready.by_rank.first_key_value() else {
                self.classes.remove(&class);
                break;
            };
            rank = best;
        }
        self.batches += 1;
        Some(Batch { class, parts })
    }

    fn leader(&mut self, now: Instant) -> Option<(BatchClass, Rank)> {
        let fronts = self
            .classes
            .iter()
            .filter(|(class, ready)| ready.due(class, self.limits.of(class)).is_none_or(|due| due <= now))
            .flat_map(|(&class, ready)| {
                ready.by_rank.iter().map(move |(&rank, entries)| (class, rank, &entries[0]))
            });
        if self.batches - self.last_rescue >= RESCUE_AFTER_BATCHES
            && let Some((class, rank, oldest)) = fronts.clone().min_by_key(|(_, _, entry)| entry.order)
            && self.batches - oldest.batches_before >= RESCUE_AFTER_BATCHES
        {
            self.last_rescue = self.batches;
            return Some((class, rank));
        }
        fronts.min_by_key(|&(_, rank, entry)| (rank, entry.order)).map(|(class, rank, _)| (class, rank))
    }

    /// The queued requests, after checking each class's count of rows.
    #[cfg(test)]
    pub fn audit(&self) -> Vec<super::RequestKey> {
        let mut keys = Vec::new();
        for ready in self.classes.values() {
            assert!(!ready.by_rank.is_empty() && ready.by_rank.values().all(|entries| !entries.is_empty()));
            let entries = ready.by_rank.values().flatten();
            assert_eq!(ready.rows, entries.clone().map(|entry| entry.part.rows.len()).sum::<usize>());
            keys.extend(entries.map(|entry| entry.part.key));
        }
        keys
    }
}
