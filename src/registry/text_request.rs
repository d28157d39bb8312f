//! Finds the language model that a request is for, and admits the request.

use super::model::Language;
use super::state::{Phase, Registry};
use crate::api::units::show_size;
use crate::api::{Error, Result, invalid, quoted};
use crate::llm::TextRequest;
use crate::worker::Permit;

/// Tokenizing a prompt may take this much, however small `--max-queue` is.
const MIN_TOKENIZING_BYTES: usize = 128 << 20;

impl Registry {
    /// `None` for a step program, and for a model or version that is not being served.
    pub fn find_language(&self, name: &str, version: &str) -> Option<Language> {
        self.model(name).ok()?.version(version).ok()?.language().cloned()
    }

    /// An empty name means the only language model.
    pub fn language(&self, name: &str, version: &str) -> Result<Language> {
        let model = if name.is_empty() { self.model(&self.only_language()?) } else { self.model(name) }?;
        let step_program =
            || invalid!("model {} is a step program, not a language model", quoted(&model.name));
        model.version(version)?.language().cloned().ok_or_else(step_program)
    }

    pub fn admit_text(&self, language: &Language, request: &TextRequest) -> Result<Permit> {
        let held_bytes = language.model.review(request)?;
        let (needed, allowed) =
            (request.tokenizing_bytes(), self.intake.limit_bytes().max(MIN_TOKENIZING_BYTES));
        if needed > allowed {
            return Err(Error::TooLarge(format!(
                "tokenizing the prompt would take about {}, and --max-queue allows {}",
                show_size(needed),
                show_size(allowed)
            )));
        }
        if self.phase() == Phase::Draining {
            return Err(Error::draining());
        }
        self.intake.admit(held_bytes)
    }

    fn only_language(&self) -> Result<String> {
        if self.phase() == Phase::Loading {
            return Err(Error::Unavailable("the server is still loading its models".into()));
        }
        let languages = self.models().filter(|model| model.is_language());
        match &languages.map(|model| model.name.clone()).collect::<Vec<_>>()[..] {
            [] => Err(Error::NotFound("the server has no language model".into())),
            [only] => Ok(only.clone()),
            names => {
                let names: Vec<_> = names.iter().map(|name| quoted(name)).collect();
                Err(invalid!("no model is named, and the server has several: {}", names.join(", ")))
            }
        }
    }
}
