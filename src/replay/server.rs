//! What a replay talks to: a server of the protocol, or this process's own service with no wire between.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt, TryStreamExt};

use crate::api::{Delivery, Reason};
use crate::client::Client;
use crate::service::{Call, Origin, Received, Service};
use crate::wire::proto::inference::ModelMetadataResponse;
use crate::wire::proto::v1::StatusResponse;
use crate::wire::status::{self, Status};
use crate::wire::{AnyRequest, AnyResponse};

/// One request's responses, which end at the first error. Dropping them cancels it.
type Responses<'a> = BoxStream<'a, Result<AnyResponse, Status>>;

pub enum Server {
    Remote(Box<Client>),
    Local(Arc<Service>),
}

impl Server {
    pub fn send(&self, request: AnyRequest, delivery: Delivery) -> Responses<'_> {
        stream::once(self.start(request, delivery)).try_flatten().boxed()
    }

    async fn start(&self, message: AnyRequest, delivery: Delivery) -> Result<Responses<'static>, Status> {
        Ok(match (self, message) {
            (Self::Local(service), message) => {
                // A replay answers no probes, so it checks requests of any size where they are.
                let memory = service.registry.queue_budget.host().empty();
                let received = Received { message, size: 0, memory, lease: None };
                Call::start(service, received, &Origin::new(delivery, None))
                    .await?
                    .responses()
                    .err_into()
                    .boxed()
            }
            (Self::Remote(client), AnyRequest::Infer(request)) if delivery == Delivery::Unary => {
                stream::iter([client.infer(request).await.map(AnyResponse::Infer)]).boxed()
            }
            (Self::Remote(client), AnyRequest::Infer(request)) => {
                client.infer_streamed(request).await?.map_ok(AnyResponse::Infer).boxed()
            }
            (Self::Remote(client), AnyRequest::Generate(request)) => {
                client.generate(request).await?.map_ok(AnyResponse::Generate).boxed()
            }
        })
    }

    /// Whether a failure means that the server has gone or is going, and says nothing of the request.
    pub async fn is_gone(&self, failure: &Status) -> bool {
        status::reason(failure) == Some(Reason::Stopping.name())
            || matches!(self, Self::Remote(client) if client.is_unreachable(failure).await)
    }

    pub async fn is_stepserve(&self) -> bool {
        let Self::Remote(client) = self else { return true };
        client.server_name().await.is_ok_and(|name| name == env!("CARGO_PKG_NAME"))
    }

    /// Those that are ready.
    pub async fn models(&self) -> Result<Vec<ModelMetadataResponse>, Status> {
        match self {
            Self::Local(service) => {
                service.registry.models().map(|model| Ok(service.metadata(&model.name, "")?)).collect()
            }
            Self::Remote(client) => {
                let mut models = Vec::new();
                for name in client.model_names().await? {
                    models.extend(client.metadata(&name, "").await);
                }
                Ok(models)
            }
        }
    }

    pub async fn status(&self) -> Result<StatusResponse, Status> {
        match self {
            Self::Remote(client) => client.status().await,
            Self::Local(service) => Ok(service.status()),
        }
    }
}
