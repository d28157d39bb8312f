//! Loads take turns, so that only one at a time competes with the workers for memory. A stuck one lets others by.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use parking_lot::MutexGuard;

use crate::telemetry::Activity;
use crate::worker::{Loader, Loading, Worker};

/// Whoever holds its lock has the turn.
#[derive(Default)]
pub(super) struct Changes {
    /// The models whose last load failed for lack of memory that may come free.
    pub retryable: BTreeSet<String>,
    /// The number of each model's latest unload.
    pub unloads: BTreeMap<String, u64>,
    /// How many loads and unloads of each model have begun.
    counts: BTreeMap<String, u64>,
}

impl Changes {
    /// Returns the number of this change to the model.
    pub fn begin(&mut self, model: &str) -> u64 {
        let count = self.counts.entry(model.to_owned()).or_default();
        *count += 1;
        *count
    }
}

/// One load's turn.
pub(super) struct Turn<'a, 'lock> {
    pub model: &'a str,
    pub changes: &'a mut MutexGuard<'lock, Changes>,
    pub loaders: &'a [Loader],
    number: u64,
    /// These tell the workers that an attempt is in progress.
    loading: Vec<Loading<'a>>,
}

impl<'a, 'lock> Turn<'a, 'lock> {
    pub fn new(model: &'a str, changes: &'a mut MutexGuard<'lock, Changes>, loaders: &'a [Loader]) -> Self {
        Self { number: changes.begin(model), model, changes, loaders, loading: Vec::new() }
    }

    /// The attempt lasts until [`Self::end_attempt`], or until the turn ends.
    pub fn begin_attempt(&mut self) {
        self.loading = self.loaders.iter().map(Loader::begin).collect();
    }

    pub fn end_attempt(&mut self) {
        self.loading.clear();
    }

    /// Whether its model was loaded or unloaded again while it was stuck.
    pub fn is_overtaken(&self) -> bool {
        self.changes.counts[self.model] != self.number
    }

    /// Runs `load` on a temporary thread, so that the compute threads and buffers of its warm-up are freed when it
    /// ends. `None` if that thread failed.
    ///
    /// A thread cannot be stopped. So if it makes no progress for `stuck_after`, this calls `on_stuck`, and gives up
    /// the turn for as long as it goes on waiting.
    pub fn run<T: Send>(
        &mut self,
        activity: &Arc<Activity>,
        stuck_after: Duration,
        load: impl FnOnce() -> T + Send,
        on_stuck: impl FnOnce(),
    ) -> Option<T> {
        let (running, ended) = channel::<()>();
        thread::scope(|scope| {
            let builder = thread::Builder::new().name("loader".into()).stack_size(Worker::STACK_BYTES);
            let loader = builder.spawn_scoped(scope, move || (activity.run(load), running).0).ok()?;
            while let Some(left) = stuck_after.checked_sub(activity.age()) {
                if ended.recv_timeout(left) != Err(RecvTimeoutError::Timeout) {
                    return loader.join().ok();
                }
            }
            activity.report_if_stuck(stuck_after);
            on_stuck();
            self.end_attempt();
            let loaded = MutexGuard::unlocked(self.changes, || loader.join().ok());
            self.begin_attempt();
            loaded
        })
    }
}
