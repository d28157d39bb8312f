//! The calls that describe, load and unload models. None of them waits for the worker.

use super::Service;
use crate::api::{Error, Result, quoted};
use crate::registry::{Registry, ServerState};
use crate::wire::describe;
use crate::wire::proto::inference::repository_index_response::ModelIndex;
use crate::wire::proto::inference::{ModelConfig, ModelMetadataResponse, ModelStatistics};

impl Service {
    pub fn is_model_ready(&self, name: &str, version: &str) -> bool {
        let loaded = self.registry.model(name).is_ok_and(|model| model.version(version).is_ok());
        loaded && self.registry.state() != ServerState::Draining
    }

    pub fn metadata(&self, name: &str, version: &str) -> Result<ModelMetadataResponse> {
        let model = self.registry.model(name)?;
        Ok(describe::metadata(&model, model.version(version)?))
    }

    pub fn config(&self, name: &str, version: &str) -> Result<ModelConfig> {
        let model = self.registry.model(name)?;
        Ok(describe::config(&model, model.version(version)?))
    }

    /// An empty name means every model, and an empty version every version.
    pub fn statistics(&self, name: &str, version: &str) -> Result<Vec<ModelStatistics>> {
        let models =
            if name.is_empty() { self.registry.models().collect() } else { vec![self.registry.model(name)?] };
        let mut statistics = Vec::new();
        for model in models {
            let chosen = match model.version(version) {
                _ if version.is_empty() => model.versions.values().collect(),
                Err(Error::NotFound(_)) if name.is_empty() => Vec::new(),
                named => vec![named?],
            };
            statistics.extend(chosen.into_iter().map(|version| describe::statistics(&model, version)));
        }
        Ok(statistics)
    }

    pub fn index(&self, only_ready: bool) -> Vec<ModelIndex> {
        let rows = self.registry.entries().into_iter().flat_map(|(name, entry)| describe::index(name, entry));
        rows.filter(|row| !only_ready || row.state == describe::READY).collect()
    }

    pub async fn load(&self, name: &str, mut parameters: impl Iterator<Item = &String>) -> Result<()> {
        if let Some(key) = parameters.find(|key| *key == "config" || key.starts_with("file:")) {
            return Err(Error::Unsupported(format!(
                "parameter {}: models cannot be uploaded, only read from disk",
                quoted(key)
            )));
        }
        self.change(name, Registry::load).await
    }

    pub async fn unload(&self, name: &str) -> Result<()> {
        self.change(name, Registry::unload).await
    }

    async fn change(&self, name: &str, change: fn(&Registry, &str) -> Result<()>) -> Result<()> {
        if !self.settings.admin {
            return Err(Error::Forbidden(
                "loading and unloading are off; start the server with --admin".into(),
            ));
        }
        let (registry, name) = (self.registry.clone(), name.to_owned());
        let changed = tokio::task::spawn_blocking(move || change(&registry, &name)).await;
        let changed = changed.map_err(|error| Error::Internal(error.to_string()))?;
        changed.inspect_err(|error| tracing::warn!(%error, "a repository call failed"))
    }
}
