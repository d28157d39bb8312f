//! `stepserve.v1.AdminService`.

use tonic::{Request, Response, Status};

use crate::service::Service;
use crate::wire::proto::v1::admin_service_server::AdminService;
use crate::wire::proto::v1::{StatusRequest, StatusResponse, TrimRequest, TrimResponse};

#[tonic::async_trait]
impl AdminService for Service {
    async fn status(&self, _: Request<StatusRequest>) -> Result<Response<StatusResponse>, Status> {
        Ok(Response::new(Service::status(self)))
    }

    async fn trim(&self, _: Request<TrimRequest>) -> Result<Response<TrimResponse>, Status> {
        Ok(Response::new(Service::trim(self).await?))
    }
}
