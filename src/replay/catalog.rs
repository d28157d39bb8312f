//! What the server says of its models, asked before the replay.

use std::collections::BTreeMap;

use super::job::Job;
use super::server::Server;
use crate::api::{Error, Result, invalid, quoted, unknown_name};
use crate::wire::AnyRequest;
use crate::wire::json::{inputs, request};
use crate::wire::proto::inference::model_metadata_response::TensorMetadata;
use crate::wire::proto::inference::{ModelInferRequest, ModelMetadataResponse};

/// Stands before a version's number, in place of the fingerprint that only stepserve gives.
pub const VERSION_ONLY: &str = "version ";

pub struct Catalog {
    /// `--name`.
    pub name: Option<String>,
    pub is_stepserve: bool,
    /// A server need not list its models. That matters only to a line that names none.
    models: Result<Vec<ModelMetadataResponse>, String>,
    /// By model and version.
    pub fingerprints: BTreeMap<String, BTreeMap<u64, String>>,
}

impl Catalog {
    pub async fn fetch(server: &Server, name: Option<String>) -> Self {
        let models = server.models().await.map_err(|status| status.message().to_owned());
        let mut fingerprints = BTreeMap::new();
        for model in models.iter().flatten() {
            let numbers = model.versions.iter().filter_map(|version| version.parse().ok());
            let versions = numbers.map(|number| (number, format!("{VERSION_ONLY}{number}")));
            fingerprints.insert(model.name.clone(), versions.collect::<BTreeMap<_, _>>());
        }
        for model in server.status().await.into_iter().flat_map(|status| status.models) {
            let versions = model.versions.into_iter().zip(model.fingerprints);
            fingerprints.entry(model.name).or_default().extend(versions);
        }
        Self { name, is_stepserve: server.is_stepserve().await, models, fingerprints }
    }

    /// The model that a job will reach.
    pub fn model_of<'a>(&'a self, job: &'a Job) -> Result<&'a str> {
        match &job.request {
            AnyRequest::Infer(request) if request.model_name.is_empty() && job.recorded.is_none() => {
                self.choose(request, job.is_text)
            }
            AnyRequest::Generate(request) if request.model.is_empty() => {
                match self.choose(&ModelInferRequest::default(), true) {
                    // The server makes this choice, or refuses the request.
                    Err(_) if job.recorded.is_some() => Ok(""),
                    chosen => chosen,
                }
            }
            request => Ok(request.model()),
        }
    }

    /// Gives a line's bare values the types of its model's inputs.
    pub fn apply_types(&self, job: &mut Job) -> Result<()> {
        let AnyRequest::Infer(message) = &mut job.request else { return Ok(()) };
        if job.recorded.is_some() || !request::lacks_types(message) {
            return Ok(());
        }
        let models = self.models.as_ref().map_err(|cause| {
            invalid!(
                "the server does not list its models ({cause}); write `inputs` as a list of typed tensors"
            )
        })?;
        let names = || models.iter().map(|model| model.name.as_str());
        match models.iter().find(|model| model.name == job.model) {
            _ if self.is_language(&job.model) => {
                Err(invalid!("it is a language model; write `prompt` or `messages`"))
            }
            Some(model) => request::apply_types(message, &inputs::listed(model)),
            None => Err(Error::Invalid(unknown_name("model", &job.model, names()))),
        }
    }

    /// Of the version of `model` that the request asks for. Empty if the server does not list it.
    pub fn fingerprint(&self, model: &str, request: &AnyRequest) -> &str {
        let found = self.fingerprints.get(model).and_then(|versions| match request.version() {
            "" => versions.values().next_back(),
            number => versions.get(&number.parse().ok()?),
        });
        found.map_or("", String::as_str)
    }

    pub fn input(&self, model: &str, name: &str) -> Option<&TensorMetadata> {
        let model = self.models.iter().flatten().find(|known| known.name == model)?;
        model.inputs.iter().find(|input| input.name == name)
    }

    pub fn is_language(&self, model: &str) -> bool {
        self.input(model, "text_input").is_some()
    }

    /// The model for a request that names none.
    fn choose(&self, request: &ModelInferRequest, is_text: bool) -> Result<&str> {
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
