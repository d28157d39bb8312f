//! Liveness and readiness. Neither queues behind requests.

use std::sync::Arc;
use std::time::Duration;

use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use crate::registry::{Phase, Registry};

/// The empty service name stands for readiness, as in Triton, so liveness needs a name of its own.
pub const LIVENESS: &str = "liveness";

pub fn is_live(registry: &Registry, stuck_after: Duration) -> bool {
    registry.worker.is_running() && registry.worker.step_age() < stuck_after
}

pub fn is_ready(registry: &Registry, stuck_after: Duration) -> bool {
    registry.phase() == Phase::Ready && is_live(registry, stuck_after)
}

/// Keeps `grpc.health.v1` in step with the server.
pub struct Health {
    pub(super) reporter: HealthReporter,
    registry: Arc<Registry>,
    stuck_after: Duration,
    published: [Option<bool>; 2],
}

impl Health {
    pub async fn new(registry: Arc<Registry>, stuck_after: Duration) -> Self {
        let mut health =
            Self { reporter: HealthReporter::new(), registry, stuck_after, published: [None; 2] };
        health.refresh().await;
        health
    }

    /// Publishes only changes, since each one is a message to every watcher.
    pub async fn refresh(&mut self) {
        let now = [
            ("", is_ready(&self.registry, self.stuck_after)),
            (LIVENESS, is_live(&self.registry, self.stuck_after)),
        ];
        for ((service, well), published) in now.into_iter().zip(&mut self.published) {
            if published.replace(well) != Some(well) {
                let status = if well { ServingStatus::Serving } else { ServingStatus::NotServing };
                self.reporter.set_service_status(service, status).await;
            }
        }
    }
}
