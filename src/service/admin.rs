//! The server's status, and trimming its memory.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::oneshot;

use super::Service;
use crate::api::{Error, Result};
use crate::registry::{LoadFailure, Registry, ServerState};
use crate::sys;
use crate::torch::Device;
use crate::wire::proto::v1::{
    DeviceStatus, ModelStatus, Problem, StatusResponse, TrimResponse, VersionStatus,
};
use crate::worker::Trimmed;

fn device_status(device: Device) -> DeviceStatus {
    let memory = device.memory();
    DeviceStatus {
        name: device.to_string(),
        threads: device.threads() as u32,
        active_bytes: memory.active_bytes as u64,
        peak_bytes: memory.peak_bytes as u64,
        reserved_bytes: memory.reserved_bytes as u64,
        limit_bytes: memory.limit_bytes as u64,
    }
}

fn versions(registry: &Registry) -> Vec<VersionStatus> {
    let mut memory = BTreeMap::<_, BTreeMap<String, u64>>::new();
    for device in registry.workers.devices() {
        for (model, version, purpose, bytes) in device.ledger().version_balances() {
            *memory.entry((model, version)).or_default().entry(purpose.name().into()).or_default() +=
                bytes as u64;
        }
    }
    let versions = registry.metrics.versions.loaded().into_iter().map(|metrics| {
        let (model, version) = (metrics.model.clone(), metrics.version);
        let totals = metrics.totals();
        let mean = |time: Duration| time.as_secs_f64() / totals.successes.max(1) as f64;
        VersionStatus {
            served: registry.model(&model).is_ok_and(|model| model.versions.contains_key(&version)),
            memory_bytes: memory.remove(&(model.clone(), version)).unwrap_or_default(),
            requests: totals.outcomes().map(|(outcome, count)| (outcome.into(), count)).collect(),
            mean_queue_seconds: mean(totals.queue_time),
            mean_request_seconds: mean(totals.request_time),
            model,
            version,
        }
    });
    versions.collect()
}

fn problems(registry: &Registry) -> Vec<Problem> {
    let stuck = registry.activities().into_iter().filter_map(|activity| activity.stuck(registry.stuck_after));
    let stuck = stuck.map(|(work, age)| {
        let batch =
            if work.batch.rows > 0 { format!(", with the inputs {}", work.batch) } else { String::new() };
        let message = format!("its {} has made no progress for {age:.0?}{batch}", work.stage());
        Problem { model: work.model, version: Some(work.version), kind: "stuck".into(), message }
    });
    let failed = registry.failures().into_iter().flat_map(|(model, failures)| {
        failures.into_iter().map(move |LoadFailure { version, error }| Problem {
            model: model.clone(),
            version,
            kind: "load_failed".into(),
            message: error.to_string(),
        })
    });
    stuck.chain(failed).collect()
}

impl Service {
    pub fn status(&self) -> StatusResponse {
        let registry = &self.registry;
        let models = registry.models().map(|model| ModelStatus {
            name: model.name.clone(),
            versions: model.versions.keys().copied().collect(),
            fingerprints: model.versions.values().map(|version| version.fingerprint().into()).collect(),
            sequences_active: model.metrics.sequences_active.get() as u64,
            requests_waiting: model.metrics.requests_waiting.get() as u64,
            steps: model.metrics.steps.get(),
            rows: model.metrics.rows.get(),
            device: model.device.to_string(),
        });
        let state = match registry.state() {
            _ if registry.workers.step_age() >= registry.stuck_after => "stuck",
            ServerState::Loading => "loading",
            ServerState::Ready => "ready",
            ServerState::Draining => "draining",
        };
        StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            state: state.into(),
            uptime_seconds: registry.started.elapsed().as_secs_f64(),
            devices: registry.workers.devices().into_iter().map(device_status).collect(),
            models: models.collect(),
            queue_bytes: registry.queue_budget.held_bytes() as u64,
            versions: versions(registry),
            problems: problems(registry),
            resident_bytes: sys::resident_bytes() as u64,
            queue_limit_bytes: registry.queue_budget.limit_bytes() as u64,
        }
    }

    pub async fn trim(&self) -> Result<TrimResponse> {
        if !self.settings.admin {
            return Err(Error::Forbidden("trimming is off; start the server with --admin".into()));
        }
        let turn = Arc::new(self.trimming.clone().lock_owned().await);
        let mut total: Option<Trimmed> = None;
        // The CPU goes first, since a GPU's trim empties the host's cache too.
        for worker in self.registry.workers.iter().rev() {
            let (turn, (done, trimmed)) = (turn.clone(), oneshot::channel());
            worker.trim(move |trimmed| {
                _ = done.send(trimmed);
                drop(turn);
            });
            let trimmed = trimmed.await.map_err(|_| Error::shutting_down())?;
            total = Some(total.map_or(trimmed, |earlier| earlier.then(trimmed)));
        }
        let Trimmed { reserved_bytes, resident_bytes, took } = total.expect("a server has a worker");
        tracing::info!(?reserved_bytes, ?resident_bytes, ?took, "trimmed");
        Ok(TrimResponse {
            reserved_bytes_before: reserved_bytes[0] as u64,
            reserved_bytes_after: reserved_bytes[1] as u64,
            resident_bytes_before: resident_bytes[0] as u64,
            resident_bytes_after: resident_bytes[1] as u64,
            pause_seconds: took.as_secs_f64(),
        })
    }
}
