//! `stepserve.v1.AdminService`.

use std::sync::Arc;

use tonic::{Request, Response, Status};

use super::proto::v1::admin_service_server::AdminService;
use super::proto::v1::{DeviceStatus, ModelStatus, StatusRequest, StatusResponse};
use crate::registry::{Phase, Registry};

pub struct Admin(Arc<Registry>);

impl Admin {
    pub fn new(registry: Arc<Registry>, _options: &super::Options) -> Self {
        Self(registry)
    }
}

#[tonic::async_trait]
impl AdminService for Admin {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        let registry = &self.0;
        let device = registry.worker.device();
        let memory = device.memory();
        let models = registry.models().map(|model| ModelStatus {
            name: model.name.clone(),
            versions: model.versions.keys().copied().collect(),
            sequences_active: model.metrics.sequences_active.get() as u64,
            requests_waiting: model.metrics.requests_waiting.get() as u64,
            steps: model.metrics.steps.get(),
            rows: model.metrics.rows.get(),
        });
        let state = match registry.phase() {
            Phase::Loading => "loading",
            Phase::Ready => "ready",
            Phase::Draining => "draining",
        };
        Ok(Response::new(StatusResponse {
            version: env!("CARGO_PKG_VERSION").into(),
            state: state.into(),
            uptime_seconds: registry.started.elapsed().as_secs_f64(),
            devices: vec![DeviceStatus {
                name: device.to_string(),
                threads: device.threads() as u32,
                active_bytes: memory.active_bytes as u64,
                peak_bytes: memory.peak_bytes as u64,
                reserved_bytes: memory.reserved_bytes as u64,
                limit_bytes: memory.limit_bytes as u64,
            }],
            models: models.collect(),
            queue_bytes: registry.intake.held_bytes() as u64,
            queue_limit_bytes: registry.intake.limit_bytes() as u64,
        }))
    }
}
