//! What the server says of its models, asked once before the replay.

use super::server::Server;
use crate::api::{Result, invalid, quoted};
use crate::wire::proto::inference::model_metadata_response::TensorMetadata;
use crate::wire::proto::inference::{ModelInferRequest, ModelMetadataResponse};

pub struct Catalog {
    /// `--name`.
    pub name: Option<String>,
    pub is_stepserve: bool,
    /// A server need not list its models. That matters only to a line that names none.
    models: Result<Vec<ModelMetadataResponse>, String>,
}

impl Catalog {
    pub async fn fetch(server: &Server, name: Option<String>) -> Self {
        let models = server.models().await.map_err(|status| status.message().to_owned());
        Self { name, is_stepserve: server.is_stepserve().await, models }
    }

    pub fn input(&self, model: &str, name: &str) -> Option<&TensorMetadata> {
        let model = self.models.iter().flatten().find(|known| known.name == model)?;
        model.inputs.iter().find(|input| input.name == name)
    }

    pub fn is_language(&self, model: &str) -> bool {
        self.input(model, "text_input").is_some()
    }

    /// The model for a request that names none.
    pub fn choose(&self, request: &ModelInferRequest, is_text: bool) -> Result<&str> {
        if let Some(name) = &self.name {
            return Ok(name);
        }
        let models = self.models.as_ref().map_err(|cause| {
            invalid!("it names no model, and the server does not list its own ({cause}); give --name")
        })?;
        let mut fitting: Vec<_> =
            models.iter().filter(|model| self.is_language(&model.name) == is_text).collect();
        let gets_all =
            |model: &&ModelMetadataResponse| model.inputs.iter().all(|input| request.has_input(&input.name));
        if !is_text && fitting.iter().any(gets_all) {
            // A model that needs fewer of the inputs given, or none, fits less well.
            fitting.retain(gets_all);
            let most = fitting.iter().map(|model| model.inputs.len()).max();
            fitting.retain(|model| Some(model.inputs.len()) == most);
        }
        let kind = if is_text { "language model" } else { "step model" };
        match fitting[..] {
            [only] => Ok(&only.name),
            [] => Err(invalid!("it names no model, and the server has no {kind}")),
            _ => {
                let names: Vec<_> = fitting.iter().map(|model| quoted(&model.name)).collect();
                Err(invalid!(
                    "it names no model, and it could be for {}; choose with --name",
                    names.join(" or ")
                ))
            }
        }
    }
}
