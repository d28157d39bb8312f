//! `inference.GRPCInferenceService`. None of these calls waits for the worker.

use std::sync::Arc;

use futures_util::stream::Empty;
use tonic::{Request, Response, Status, Streaming};

use super::health::Health;
use super::proto::inference::grpc_inference_service_server::GrpcInferenceService;
use super::proto::inference::*;
use super::{Options, describe};
use crate::api::{Error, Result, quoted};
use crate::registry::{Phase, Registry};

const EXTENSIONS: [&str; 7] = [
    "classification",
    "sequence",
    "schedule_policy",
    "parameters",
    "model_configuration",
    "model_repository",
    "statistics",
];

type Reply<T> = Result<Response<T>, Status>;

pub struct Inference {
    pub registry: Arc<Registry>,
    pub options: Options,
    pub health: Health,
}

impl Inference {
    /// Loads or unloads. Triton's clients put the model's name in the second field, and KServe's in the first.
    async fn change(&self, names: [String; 2], change: fn(&Registry, &str) -> Result<()>) -> Result<String> {
        if !self.options.admin {
            return Err(Error::Forbidden(
                "loading and unloading are off; start the server with --admin".into(),
            ));
        }
        let name = names.into_iter().rfind(|name| !name.is_empty()).unwrap_or_default();
        let registry = self.registry.clone();
        let changed = tokio::task::spawn_blocking(move || change(&registry, &name).map(|()| name)).await;
        let changed = changed.map_err(|error| Error::Internal(error.to_string()))?;
        changed.inspect_err(|error| tracing::warn!(%error, "a repository call failed"))
    }
}

#[tonic::async_trait]
impl GrpcInferenceService for Inference {
    type ModelStreamInferStream = Empty<Result<ModelStreamInferResponse, Status>>;

    async fn model_infer(&self, _: Request<ModelInferRequest>) -> Reply<ModelInferResponse> {
        unreachable!("`server::Front` answers it, to keep its tensors out of tonic's buffers")
    }

    async fn model_stream_infer(
        &self,
        _: Request<Streaming<ModelInferRequest>>,
    ) -> Reply<Self::ModelStreamInferStream> {
        unreachable!("`server::Front` answers it, to keep its tensors out of tonic's buffers")
    }

    async fn server_live(&self, _: Request<ServerLiveRequest>) -> Reply<ServerLiveResponse> {
        Ok(Response::new(ServerLiveResponse { live: self.health.is_live() }))
    }

    async fn server_ready(&self, _: Request<ServerReadyRequest>) -> Reply<ServerReadyResponse> {
        Ok(Response::new(ServerReadyResponse { ready: self.health.is_ready() }))
    }

    async fn model_ready(&self, request: Request<ModelReadyRequest>) -> Reply<ModelReadyResponse> {
        let ModelReadyRequest { name, version } = request.into_inner();
        let loaded = self.registry.model(&name).is_ok_and(|model| model.version(&version).is_ok());
        Ok(Response::new(ModelReadyResponse { ready: loaded && self.registry.phase() != Phase::Draining }))
    }

    async fn server_metadata(&self, _: Request<ServerMetadataRequest>) -> Reply<ServerMetadataResponse> {
        let (name, version) = (env!("CARGO_PKG_NAME").into(), env!("CARGO_PKG_VERSION").into());
        Ok(Response::new(ServerMetadataResponse {
            name,
            version,
            extensions: EXTENSIONS.map(String::from).into(),
        }))
    }

    async fn model_metadata(&self, request: Request<ModelMetadataRequest>) -> Reply<ModelMetadataResponse> {
        let ModelMetadataRequest { name, version } = request.into_inner();
        let model = self.registry.model(&name)?;
        Ok(Response::new(describe::metadata(&model, model.version(&version)?)))
    }

    async fn model_config(&self, request: Request<ModelConfigRequest>) -> Reply<ModelConfigResponse> {
        let ModelConfigRequest { name, version } = request.into_inner();
        let model = self.registry.model(&name)?;
        Ok(Response::new(ModelConfigResponse {
            config: Some(describe::config(&model, model.version(&version)?)),
        }))
    }

    async fn model_statistics(
        &self,
        request: Request<ModelStatisticsRequest>,
    ) -> Reply<ModelStatisticsResponse> {
        let ModelStatisticsRequest { name, version } = request.into_inner();
        let models = if name.is_empty() {
            self.registry.models().collect()
        } else {
            vec![self.registry.model(&name)?]
        };
        let mut model_stats = Vec::new();
        for model in models {
            let chosen = match model.version(&version) {
                _ if version.is_empty() => model.versions.values().collect(),
                Err(Error::NotFound(_)) if name.is_empty() => Vec::new(),
                named => vec![named?],
            };
            model_stats.extend(
                chosen.iter().map(|version| {
                    describe::statistics(&model, version.number(), version.statistics().read())
                }),
            );
        }
        Ok(Response::new(ModelStatisticsResponse { model_stats }))
    }

    async fn repository_index(
        &self,
        request: Request<RepositoryIndexRequest>,
    ) -> Reply<RepositoryIndexResponse> {
        let rows = self.registry.entries().into_iter().flat_map(|(name, entry)| describe::index(name, entry));
        let models = rows.filter(|row| !request.get_ref().ready || row.state == describe::READY).collect();
        Ok(Response::new(RepositoryIndexResponse { models }))
    }

    async fn repository_model_load(
        &self,
        request: Request<RepositoryModelLoadRequest>,
    ) -> Reply<RepositoryModelLoadResponse> {
        let RepositoryModelLoadRequest { repository_name, model_name, parameters } = request.into_inner();
        if let Some(key) = parameters.keys().find(|key| *key == "config" || key.starts_with("file:")) {
            return Err(Error::Unsupported(format!(
                "parameter {}: models cannot be uploaded, only read from disk",
                quoted(key)
            ))
            .into());
        }
        let model_name = self.change([repository_name, model_name], Registry::load).await?;
        Ok(Response::new(RepositoryModelLoadResponse { model_name, is_loaded: true }))
    }

    async fn repository_model_unload(
        &self,
        request: Request<RepositoryModelUnloadRequest>,
    ) -> Reply<RepositoryModelUnloadResponse> {
        let RepositoryModelUnloadRequest { repository_name, model_name, .. } = request.into_inner();
        let model_name = self.change([repository_name, model_name], Registry::unload).await?;
        Ok(Response::new(RepositoryModelUnloadResponse { model_name, is_unloaded: true }))
    }
}
