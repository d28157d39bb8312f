//! A server's workers, one for each device, as one.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use super::loads::Loader;
use super::{Fatal, Worker, WorkerSettings};
use crate::torch::Device;

/// Never empty. The preferred device's worker comes first.
#[derive(Clone)]
pub struct Workers(Arc<[Arc<Worker>]>);

impl Workers {
    /// Calls `on_exit` as soon as one worker has failed, or else when all have stopped.
    pub fn spawn(
        devices: &[Device],
        settings: WorkerSettings,
        on_exit: impl FnOnce(Result<(), Fatal>) + Send + 'static,
    ) -> std::io::Result<Self> {
        let awaited = Arc::new(Mutex::new((devices.len(), Some(on_exit))));
        let spawn = |(index, &device): (usize, &Device)| {
            let awaited = awaited.clone();
            // Compute threads inherit this name, by which their time is told from another worker's.
            let name = if index == 0 { "worker".into() } else { format!("worker-{}", device.kind()) };
            Worker::spawn(name, device, settings, move |outcome| {
                let (running, on_exit) = &mut *awaited.lock();
                *running -= 1;
                if let Some(on_exit) = on_exit.take_if(|_| outcome.is_err() || *running == 0) {
                    on_exit(outcome);
                }
            })
        };
        devices.iter().enumerate().map(spawn).collect::<Result<_, _>>().map(Self)
    }

    pub fn iter(&self) -> impl DoubleEndedIterator<Item = &Arc<Worker>> {
        self.0.iter()
    }

    pub fn devices(&self) -> Vec<Device> {
        self.iter().map(|worker| worker.device()).collect()
    }

    pub fn of(&self, device: Device) -> &Arc<Worker> {
        let found = self.iter().find(|worker| worker.device().is_cpu() == device.is_cpu());
        found.expect("models load only on devices that have a worker")
    }

    /// Fails every request, giving `reason`, and ends each thread once its current step is over.
    pub fn stop(&self, reason: &str) {
        self.iter().for_each(|worker| worker.stop(reason));
    }

    pub fn is_running(&self) -> bool {
        self.iter().all(|worker| worker.is_running())
    }

    pub fn has_failed(&self) -> bool {
        self.iter().any(|worker| worker.has_failed())
    }

    /// Whether any request or sequence is live.
    pub fn holds_work(&self) -> bool {
        self.iter().any(|worker| worker.holds_work())
    }

    /// How long the oldest of the current steps has taken so far.
    pub fn step_age(&self) -> Duration {
        self.iter().map(|worker| worker.activity().age()).max().unwrap_or_default()
    }

    /// To be held while a model loads, by one thread at a time.
    pub fn loaders(&self) -> Vec<Loader> {
        self.iter().map(|worker| worker.loader()).collect()
    }
}
