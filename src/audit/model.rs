//! The one version of one model that is audited.

use std::path::Path;

use crate::api::{Error, Result, invalid, quoted};
use crate::llm::BackendChoice;
use crate::program::{RunSettings, Version};
use crate::registry::{ModelPaths, VersionFolder, place, versions};
use crate::torch::Device;

pub struct AuditedModel {
    pub(super) name: String,
    pub(super) number: u64,
    pub(super) other_versions: Vec<u64>,
    found: VersionFolder,
}

impl AuditedModel {
    /// The newest version, unless one is `wanted`.
    pub fn find(path: &Path, wanted: Option<u64>) -> Result<Self> {
        let language_model = |name: &str| {
            invalid!(
                "{} is a language model, and check audits step programs. The server runs language models \
                 with its own code, which builds no graph and sets all its memory aside at load, so there \
                 is nothing to audit; try it with `stepserve serve` and `stepserve generate`",
                quoted(name)
            )
        };
        let models = ModelPaths::new(vec![path.to_owned()], None).models()?;
        let (Some((name, source)), 1) = (models.first_key_value(), models.len()) else {
            let names: Vec<_> = models.keys().map(|name| quoted(name)).collect();
            let (path, names) = (path.display(), names.join(", "));
            return Err(invalid!("{path}: expected one model, got {names}; give one of their folders"));
        };
        if path.to_string_lossy().starts_with("hf:") {
            return Err(language_model(name));
        }
        let versions = versions(&source.path()?)?;
        let mut numbers: Vec<_> = versions.iter().map(|version| version.number).collect();
        numbers.sort_unstable();
        let number = wanted.unwrap_or(numbers[numbers.len() - 1]);
        let Some(found) = versions.into_iter().find(|version| version.number == number) else {
            return Err(invalid!("model {} has no version {number}: it has {numbers:?}", quoted(name)));
        };
        if found.is_language_model() {
            return Err(language_model(name));
        }
        numbers.retain(|&other| other != number);
        Ok(Self { name: name.clone(), number, other_versions: numbers, found })
    }

    pub(super) fn open(&self, run_settings: RunSettings) -> Result<Version> {
        Version::open(&self.name, self.number, &self.found.manifest, &self.found.folder, run_settings)
    }

    /// Tries the devices in the order that a server would.
    pub(super) fn place(&self, devices: &[Device], load: impl FnMut(Device) -> Result<()>) -> Result<()> {
        place(&self.name, &self.found, devices, BackendChoice::Auto, load)
    }

    pub(super) fn warm_up(&self, run_settings: RunSettings) -> Result<()> {
        match Version::load(&self.name, self.number, &self.found.manifest, &self.found.folder, run_settings) {
            // Nothing else holds memory here, so no room will come.
            Err(Error::Unavailable(message)) => Err(Error::TooLarge(message)),
            loaded => loaded.map(drop),
        }
    }
}
