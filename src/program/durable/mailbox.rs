//! Gives work to the store's threads, and brings the results back to the worker.

use std::collections::VecDeque;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::store::Store;
use crate::worker::Wakeup;

pub struct Mailbox<T> {
    results: Arc<Mutex<VecDeque<T>>>,
    /// Work whose result has not been taken.
    pending: usize,
    pub wakeup: Wakeup,
}

impl<T: Send + 'static> Mailbox<T> {
    pub fn new() -> Self {
        Self { results: Arc::default(), pending: 0, wakeup: Wakeup::default() }
    }

    pub fn start(&mut self, store: &Store, work: impl Future<Output = T> + Send + 'static) {
        let (results, wakeup) = (self.results.clone(), self.wakeup.clone());
        self.pending += 1;
        store.spawn(async move {
            let result = work.await;
            results.lock().push_back(result);
            wakeup.wake();
        });
    }

    pub fn take(&mut self) -> Option<T> {
        let result = (self.pending > 0).then(|| self.results.lock().pop_front())??;
        self.pending -= 1;
        Some(result)
    }

    pub fn pending(&self) -> usize {
        self.pending
    }
}
