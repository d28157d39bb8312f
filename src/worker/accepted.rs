//! Every request that a worker has accepted, so that all can be failed without the help of its thread.

use std::sync::Weak;

use super::reply::AcceptedRequest;

const FEWEST_SLOTS: usize = 64;

#[derive(Default)]
pub(super) struct AcceptedRequests {
    accepted: Vec<Weak<dyn AcceptedRequest>>,
    failed: bool,
}

impl AcceptedRequests {
    /// False once the worker has failed.
    pub fn add(&mut self, request: Weak<dyn AcceptedRequest>) -> bool {
        if self.failed {
            return false;
        }
        // Those that have gone are cleared out in bulk, so that ending a request costs nothing here.
        if self.accepted.len() == self.accepted.capacity() {
            self.accepted.retain(|request| request.strong_count() > 0);
            let slots = FEWEST_SLOTS.max(2 * self.accepted.len());
            self.accepted.shrink_to(slots);
            self.accepted.reserve_exact(slots - self.accepted.len());
        }
        self.accepted.push(request);
        true
    }

    pub fn fail_all(&mut self) {
        self.failed = true;
        self.accepted.drain(..).filter_map(|request| request.upgrade()).for_each(|request| request.fail());
    }
}
