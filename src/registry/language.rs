//! Finds the language model that a request is for.

use super::model::LanguageVersion;
use super::state::{Registry, ServerState};
use crate::api::{Error, Result, invalid, quoted};

impl Registry {
    /// `None` for a step program, and for a model or version that is not being served.
    pub fn find_language(&self, name: &str, version: &str) -> Option<LanguageVersion> {
        self.model(name).ok()?.version(version).ok()?.language().cloned()
    }

    /// An empty name means the only language model.
    pub fn language(&self, name: &str, version: &str) -> Result<LanguageVersion> {
        let model = if name.is_empty() { self.model(&self.only_language()?) } else { self.model(name) }?;
        let step_program =
            || invalid!("model {} is a step program, not a language model", quoted(&model.name));
        model.version(version)?.language().cloned().ok_or_else(step_program)
    }

    fn only_language(&self) -> Result<String> {
        if self.phase() == ServerState::Loading {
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
