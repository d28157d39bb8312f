//! `grpc.health.v1`.

use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use tonic::{Request, Response, Status};
use tonic_health::pb::health_check_response::ServingStatus;
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_server};

use crate::api::{Error, unknown_name};
use crate::service::Service;
use crate::wire::describe::LIVENESS;

const WATCH_INTERVAL: Duration = Duration::from_millis(50);
/// The whole server, and the services that run models. Some balancers ask about the one that they send calls to.
const READINESS: [&str; 3] = ["", "inference.GRPCInferenceService", "stepserve.v1.GenerationService"];

#[derive(Clone)]
pub struct Health(pub Arc<Service>);

impl Health {
    fn of(&self, service: &str) -> ServingStatus {
        let well = match service {
            _ if READINESS.contains(&service) => self.0.is_ready(),
            LIVENESS => self.0.is_live(),
            _ => return ServingStatus::ServiceUnknown,
        };
        if well { ServingStatus::Serving } else { ServingStatus::NotServing }
    }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<HealthCheckResponse>, Status> {
        let service = &request.get_ref().service;
        match self.of(service) {
            ServingStatus::ServiceUnknown => Err(Error::NotFound(unknown_name(
                "service",
                service,
                READINESS.into_iter().chain([LIVENESS]),
            ))
            .into()),
            status => Ok(Response::new(HealthCheckResponse { status: status.into() })),
        }
    }

    async fn watch(
        &self,
        request: Request<HealthCheckRequest>,
    ) -> Result<Response<Self::WatchStream>, Status> {
        let changes = stream::unfold(
            (self.clone(), request.into_inner().service, None),
            async |(health, service, told)| {
                loop {
                    let status = health.of(&service);
                    if told != Some(status) {
                        return Some((
                            Ok(HealthCheckResponse { status: status.into() }),
                            (health, service, Some(status)),
                        ));
                    }
                    tokio::time::sleep(WATCH_INTERVAL).await;
                }
            },
        );
        Ok(Response::new(changes.boxed()))
    }
}
