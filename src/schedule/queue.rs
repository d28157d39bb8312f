//! Forms batches from the requests that are ready to step.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::{Duration, Instant};

use super::limits::BatchLimits;
use super::{Rank, RequestKey};

/// A request passed over for this many batches leads the next one, whatever its priority. Such a
/// rescue happens at most once in as many batches, so urgent work keeps nearly all of the device.
pub(super) const RESCUE_AFTER_BATCHES: u64 = 32;

/// Rows may share a batch when their classes are equal.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Class {
    /// Stands for the program and the shapes.
    pub id: u64,
    pub max_batch: usize,
    pub max_wait: Duration,
}

/// The next step of one request. Its rows move in lockstep, over several batches if need be.
#[derive(Debug, Clone, Copy)]
pub struct Work {
    pub class: Class,
    pub rows: usize,
}

/// Some of the rows of one request's [`Work`].
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Part {
    pub key: RequestKey,
    pub rows: Range<usize>,
}

#[derive(Debug, Clone)]
pub struct Batch {
    pub class: Class,
    pub parts: Vec<Part>,
}

impl Batch {
    pub fn rows(&self) -> usize {
        self.parts.iter().map(|part| part.rows.len()).sum()
    }

    /// Keeps the first `rows` rows and returns the rest.
    pub(super) fn split_off(&mut self, mut rows: usize) -> Self {
        let mut rest = Vec::new();
        self.parts.retain_mut(|part| {
            let cut = part.rows.start + rows.min(part.rows.len());
            if cut < part.rows.end {
                rest.push(Part { key: part.key, rows: cut..part.rows.end });
            }
            part.rows.end = cut;
            rows -= part.rows.len();
            !part.rows.is_empty()
        });
        Self { class: self.class, parts: rest }
    }
}

/// Where a request stands in the queue.
#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    class: Class,
    rank: Rank,
    order: u64,
}

struct Entry {
    part: Part,
    order: u64,
    /// How many batches had been formed when it lined up.
    batches_before: u64,
    /// When it stops waiting for its batch to fill.
    due: Instant,
}

/// The ready requests of one class: first come, first served within each rank. No line is empty.
#[derive(Default)]
struct Lines {
    by_rank: BTreeMap<Rank, VecDeque<Entry>>,
    rows: usize,
}

impl Lines {
    /// When a batch should be formed; `None` is at once.
    fn due(&self, class: &Class, limit: usize) -> Option<Instant> {
        let may_wait = !class.max_wait.is_zero() && self.rows < limit;
        may_wait.then(|| self.by_rank.values().flatten().map(|entry| entry.due).min()).flatten()
    }

    /// Moves the front request of a line into a batch, as far as it fits.
    fn take(&mut self, rank: Rank, space: usize) -> Part {
        let line = self.by_rank.get_mut(&rank).expect("the rank has a line");
        let Entry { mut part, .. } = line.pop_front().expect("no line is empty");
        if line.is_empty() {
            self.by_rank.remove(&rank);
        }
        self.rows -= part.rows.len();
        part.rows.end = part.rows.end.min(part.rows.start + space);
        part
    }
}

#[derive(Default)]
pub(super) struct Queue {
    classes: BTreeMap<Class, Lines>,
    pub limits: BatchLimits,
    next_order: u64,
    batches: u64,
    last_rescue: u64,
}

impl Queue {
    pub fn push(&mut self, class: Class, rank: Rank, part: Part, due: Instant) -> Place {
        self.next_order += 1;
        let order = self.next_order;
        let lines = self.classes.entry(class).or_default();
        lines.rows += part.rows.len();
        lines.by_rank.entry(rank).or_default().push_back(Entry {
            part,
            order,
            batches_before: self.batches,
            due,
        });
        Place { class, rank, order }
    }

    pub fn remove(&mut self, Place { class, rank, order }: Place) {
        let lines = self.classes.get_mut(&class).expect("a place names its class");
        let line = lines.by_rank.get_mut(&rank).expect("a place names its line");
        let index = line.binary_search_by_key(&order, |entry| entry.order).expect("lines are in order");
        lines.rows -= line.remove(index).map_or(0, |entry| entry.part.rows.len());
        if line.is_empty() {
            lines.by_rank.remove(&rank);
        }
        if lines.by_rank.is_empty() {
            self.classes.remove(&class);
        }
    }

    /// When a batch can next be formed, if any request is ready.
    pub fn next_due(&self, now: Instant) -> Option<Instant> {
        let mut soonest = None;
        for (class, lines) in &self.classes {
            match lines.due(class, self.limits.of(class)) {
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
        let lines = self.classes.get_mut(&class).expect("the leader stands in a line");
        let mut space = self.limits.of(&class);
        let mut parts = Vec::with_capacity(space.min(lines.rows));
        while space > 0 {
            let part = lines.take(rank, space);
            space -= part.rows.len();
            parts.push(part);
            let Some((&best, _)) = lines.by_rank.first_key_value() else {
                self.classes.remove(&class);
                break;
            };
            rank = best;
        }
        self.batches += 1;
        Some(Batch { class, parts })
    }

    fn leader(&mut self, now: Instant) -> Option<(Class, Rank)> {
        let fronts = self
            .classes
            .iter()
            .filter(|(class, lines)| lines.due(class, self.limits.of(class)).is_none_or(|due| due <= now))
            .flat_map(|(&class, lines)| {
                lines.by_rank.iter().map(move |(&rank, line)| (class, rank, &line[0]))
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
    pub fn audit(&self) -> Vec<RequestKey> {
        let mut keys = Vec::new();
        for lines in self.classes.values() {
            assert!(!lines.by_rank.is_empty() && lines.by_rank.values().all(|line| !line.is_empty()));
            let entries = lines.by_rank.values().flatten();
            assert_eq!(lines.rows, entries.clone().map(|entry| entry.part.rows.len()).sum::<usize>());
            keys.extend(entries.map(|entry| entry.part.key));
        }
        keys
    }
}
