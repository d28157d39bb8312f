//! Divides a run into time slots. They double in width as it goes on, so that their number is bounded.

use std::ops::Range;
use std::time::Duration;

use super::distribution::Distribution;
use super::samples::{RequestOutcome, ServerSample};

const MAX_SLOTS: usize = 128;

#[derive(Clone)]
pub struct Slot {
    /// Requests that were due in it, and the latency of those that succeeded.
    pub offered: u64,
    pub latency: Distribution,
    /// Requests that ended in it.
    pub served: u64,
    pub failed: u64,
    /// The steps and rows since the sample before it, and the most bytes that a sample in it showed.
    pub server: Option<ServerSample>,
}

impl Default for Slot {
    fn default() -> Self {
        Self { offered: 0, latency: Distribution::with_digits(2), served: 0, failed: 0, server: None }
    }
}

impl Slot {
    fn merged(slots: &[Self]) -> Self {
        let mut sum = Self::default();
        for slot in slots {
            sum.offered += slot.offered;
            sum.latency.merge(&slot.latency);
            sum.served += slot.served;
            sum.failed += slot.failed;
            if let Some(sample) = slot.server {
                sum.add_server(sample);
            }
        }
        sum
    }

    fn add_server(&mut self, sample: ServerSample) {
        let sum = self.server.get_or_insert_default();
        sum.steps += sample.steps;
        sum.rows += sample.rows;
        sum.active_bytes = sum.active_bytes.max(sample.active_bytes);
        sum.reserved_bytes = sum.reserved_bytes.max(sample.reserved_bytes);
    }
}

pub struct Timeline {
    width: Duration,
    slots: Vec<Slot>,
    last_sample: Option<ServerSample>,
}

impl Default for Timeline {
    fn default() -> Self {
        Self { width: Duration::from_micros(125), slots: Vec::new(), last_sample: None }
    }
}

impl Timeline {
    pub fn add(&mut self, outcome: &RequestOutcome) {
        let due = self.slot(outcome.scheduled);
        due.offered += 1;
        if outcome.failure.is_some() {
            self.slot(outcome.ended).failed += 1;
        } else {
            due.latency.add(outcome.ended.saturating_sub(outcome.scheduled));
            self.slot(outcome.ended).served += 1;
        }
    }

    pub fn server(&mut self, at: Duration, sample: ServerSample) {
        let before = self.last_sample.replace(sample).unwrap_or(sample);
        // Totals fall when the server restarts or unloads a model.
        let (steps, rows) =
            (sample.steps.saturating_sub(before.steps), sample.rows.saturating_sub(before.rows));
        self.slot(at).add_server(ServerSample { steps, rows, ..sample });
    }

    /// At least this many requests ended after `time`.
    pub fn ended_after(&self, time: Duration) -> u64 {
        self.slots.iter().skip(self.index(time) + 1).map(|slot| slot.served + slot.failed).sum()
    }

    /// The steps and rows of the whole run and its peaks of memory, if the server gave samples.
    pub fn server_total(&self) -> Option<ServerSample> {
        Slot::merged(&self.slots).server
    }

    /// Up to `most` spans of seconds that cover a run which ended at `end`.
    pub fn spans(&self, most: usize, end: Duration) -> Vec<(Range<f64>, Slot)> {
        let slots = self.slots.len();
        // Spans are equal, or a steady rate would seem to vary. Leftover slots join the last span, since a rate
        // over a very short time is noise.
        let size = slots.div_ceil(most).max(2);
        let count = (slots / size).max(slots.min(1));
        let seconds = |index: usize| (self.width * index as u32).as_secs_f64();
        let span = |index: usize| {
            let (first, last) = (index * size, if index + 1 == count { slots } else { (index + 1) * size });
            let until = if last == slots { end.as_secs_f64().max(seconds(last - 1)) } else { seconds(last) };
            (seconds(first)..until, Slot::merged(&self.slots[first..last]))
        };
        (0..count).map(span).collect()
    }

    fn index(&self, time: Duration) -> usize {
        (time.as_nanos() / self.width.as_nanos()).min(MAX_SLOTS as u128) as usize
    }

    fn slot(&mut self, time: Duration) -> &mut Slot {
        while self.index(time) == MAX_SLOTS {
            self.slots = self.slots.chunks(2).map(Slot::merged).collect();
            self.width *= 2;
        }
        let index = self.index(time);
        if index >= self.slots.len() {
            self.slots.resize_with(index + 1, Slot::default);
        }
        &mut self.slots[index]
    }
}
