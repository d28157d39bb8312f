//! The server's status, and trimming its memory.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::Service;
use crate::api::{Error, Result};
use crate::registry::ServerState;
use crate::torch::Device;
use crate::wire::proto::v1::{DeviceStatus, ModelStatus, StatusResponse, TrimResponse};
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
