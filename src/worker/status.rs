//! What a worker's thread and others tell each other without having to queue.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::Fatal;
use super::accepted::AcceptedRequests;
use super::loads::Loads;
use crate::telemetry::Activity;

type OnExit = Box<dyn FnOnce(Result<(), Fatal>) + Send>;

#[derive(Default)]
pub(super) struct WorkerStatus {
    pub activity: Arc<Activity>,
    pub holds_work: AtomicBool,
    pub steps: AtomicU64,
    pub stopped: AtomicBool,
    pub loads: Arc<Loads>,
    pub failure: OnceLock<Fatal>,
    pub accepted: Mutex<AcceptedRequests>,
    pub on_exit: Mutex<Option<OnExit>>,
}

impl WorkerStatus {
    pub fn fail(&self, fatal: Fatal) {
        let first = self.failure.get_or_init(|| fatal);
        self.stopped.store(true, Ordering::Relaxed);
        self.accepted.lock().fail_all();
        self.exit(Err(first.clone()));
    }

    pub fn exit(&self, outcome: Result<(), Fatal>) {
        if let Some(on_exit) = self.on_exit.lock().take() {
            on_exit(outcome);
        }
    }
}
