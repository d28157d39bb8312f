//! Takes a step model's requests to the right executor. The model has one on each device that it has used.
//!
//! It also knows each live sequence, and the connections that have carried it, without asking a worker.

use std::collections::HashMap;
use std::future::poll_fn;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::task::Poll;

use futures_util::task::AtomicWaker;
use parking_lot::Mutex;
use smallvec::SmallVec;

use crate::api::{Result, SequenceId};
use crate::program::{Job, ProgramExecutor, ServedVersions, Submission, Version};
use crate::telemetry::WaitingGuard;
use crate::torch::Device;
use crate::worker::reply::ReplyReceiver;
use crate::worker::{ExecutorHandle, Permit, Workers};

type Routes = Mutex<HashMap<SequenceId, Weak<Route>>>;

/// Shared by a model's versions and reloads, so that live sequences carry on where they began.
pub struct Router {
    workers: Workers,
    cpu: OnceLock<ExecutorHandle<ProgramExecutor>>,
    gpu: OnceLock<ExecutorHandle<ProgramExecutor>>,
    routes: Arc<Routes>,
    /// For the sequences that its executors load from a store.
    pub(super) versions: ServedVersions,
}

/// The device that a sequence is on. Its requests and its state hold this, so it lasts as long as they do.
pub struct Route {
    id: SequenceId,
    on_cpu: AtomicBool,
    /// The one on which it was last started, for the log.
    version: AtomicU64,
    routes: Arc<Routes>,
    counted_in: Mutex<SmallVec<[Weak<SequenceCount>; 1]>>,
}

/// How many of the sequences that one connection has carried are still live.
#[derive(Default)]
pub struct SequenceCount {
    live: AtomicUsize,
    waiter: AtomicWaker,
}

impl SequenceCount {
    /// Waits until there are none. One task may wait at a time.
    pub async fn none(&self) {
        poll_fn(|context| {
            self.waiter.register(context.waker());
            if self.live.load(Ordering::SeqCst) == 0 { Poll::Ready(()) } else { Poll::Pending }
        })
        .await
    }
}

impl Router {
    pub(super) fn new(workers: Workers) -> Self {
        Self {
            workers,
            cpu: OnceLock::new(),
            gpu: OnceLock::new(),
            routes: Arc::default(),
            versions: Arc::default(),
        }
    }

    /// A new sequence would go to `version`. The sequence is part of `count` from now until it ends.
    pub fn route(
        &self,
        id: &SequenceId,
        version: &Version,
        count: Option<&Arc<SequenceCount>>,
    ) -> Arc<Route> {
        let route = Route::find(&self.routes, id, version.run_settings.device.is_cpu(), version.number);
        count.inspect(|count| route.count_in(count));
        route
    }

    pub(super) fn live_sequences(&self) -> Vec<SequenceId> {
        self.routes.lock().keys().cloned().collect()
    }

    /// Installs an executor on `device`, unless it has one.
    pub(super) fn open(&self, device: Device, new: impl FnOnce() -> ProgramExecutor) {
        self.executor(device.is_cpu()).get_or_init(|| self.workers.of(device).install(new()));
    }

    /// `version` is the requested one. A live sequence and its branches stay on the device where it began.
    pub fn submit(
        &self,
        mut submission: Submission,
        route: Option<Arc<Route>>,
        version: &Version,
        permit: Permit,
        waiting: WaitingGuard,
    ) -> Result<ReplyReceiver> {
        let source = submission.source().and_then(|id| self.routes.lock().get(id).cloned()?.upgrade());
        let (mut on_cpu, number) = source
            .map_or((version.run_settings.device.is_cpu(), version.number), |source| {
                (source.on_cpu.load(Ordering::Relaxed), source.version())
            });
        if let Some(route) = route {
            if submission.begins_sequence() {
                // If an older sequence with this id has state on the other device, that is left to expire.
                route.on_cpu.store(on_cpu, Ordering::Relaxed);
                route.version.store(number, Ordering::Relaxed);
            }
            on_cpu = route.on_cpu.load(Ordering::Relaxed);
            submission.route = Some(route);
        }
        let executor =
            self.executor(on_cpu).get().expect("loading a version installs an executor on its device");
        executor.submit(permit, waiting, |replier| Job { submission, replier })
    }

    fn executor(&self, on_cpu: bool) -> &OnceLock<ExecutorHandle<ProgramExecutor>> {
        if on_cpu { &self.cpu } else { &self.gpu }
    }
}

impl Route {
    fn find(routes: &Arc<Routes>, id: &SequenceId, on_cpu: bool, version: u64) -> Arc<Self> {
        let mut known = routes.lock();
        known.get(id).and_then(Weak::upgrade).unwrap_or_else(|| {
            let route = Arc::new(Self {
                id: id.clone(),
                on_cpu: on_cpu.into(),
                version: version.into(),
                routes: routes.clone(),
                counted_in: Mutex::default(),
            });
            known.insert(id.clone(), Arc::downgrade(&route));
            route
        })
    }

    pub fn version(&self) -> u64 {
        self.version.load(Ordering::Relaxed)
    }

    fn count_in(&self, count: &Arc<SequenceCount>) {
        let mut counts = self.counted_in.lock();
        if !counts.iter().any(|known| known.as_ptr() == Arc::as_ptr(count)) {
            counts.retain(|known| known.strong_count() > 0);
            counts.push(Arc::downgrade(count));
            count.live.fetch_add(1, Ordering::SeqCst);
        }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        for count in self.counted_in.get_mut().iter().filter_map(Weak::upgrade) {
            if count.live.fetch_sub(1, Ordering::SeqCst) == 1 {
                count.waiter.wake();
            }
        }
        let mut known = self.routes.lock();
        // A new sequence may have taken the name since the last holder let go.
        if known.get(&self.id).is_some_and(|route| route.strong_count() == 0) {
            known.remove(&self.id);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_stays_while_it_is_held_and_leaves_nothing_behind() {
        let (routes, id) = (Arc::default(), SequenceId::Number(7));
        let held = Route::find(&routes, &id, true, 1);
        assert!(Route::find(&routes, &id, false, 1).on_cpu.load(Ordering::Relaxed));
        drop(held);
        assert!(routes.lock().is_empty());
        assert!(!Route::find(&routes, &id, false, 1).on_cpu.load(Ordering::Relaxed));
    }
}
