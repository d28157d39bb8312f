//! The one version of one model that is audited.

use std::fs;
use std::path::{Path, PathBuf};

use crate::api::{Result, invalid, quoted};
use crate::program::{MANIFEST_FILE, Site, Version};
use crate::registry::Roots;

pub struct Subject {
    pub(super) name: String,
    pub(super) number: u64,
    pub(super) other_versions: Vec<u64>,
    manifest: PathBuf,
    folder: PathBuf,
}

impl Subject {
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
        let models = Roots::new(vec![path.to_owned()], None).models()?;
        let (Some((name, source)), 1) = (models.first_key_value(), models.len()) else {
            let names: Vec<_> = models.keys().map(|name| quoted(name)).collect();
            let (path, names) = (path.display(), names.join(", "));
            return Err(invalid!("{path}: expected one model, got {names}; give one of their folders"));
        };
        if path.to_string_lossy().starts_with("hf:") {
            return Err(language_model(name));
        }
        let root = source.folder()?;
        let mut versions = numbered_folders(&root);
        if versions.is_empty() {
            versions.push((1, root.clone()));
        }
        let numbers: Vec<_> = versions.iter().map(|&(number, _)| number).collect();
        let number = wanted.unwrap_or(numbers[numbers.len() - 1]);
        let Some((_, folder)) = versions.into_iter().find(|&(other, _)| other == number) else {
            return Err(invalid!("model {} has no version {number}: it has {numbers:?}", quoted(name)));
        };
        let own = folder.join(MANIFEST_FILE);
        let manifest = if own.is_file() { own } else { root.join(MANIFEST_FILE) };
        if !manifest.is_file() && folder.join("config.json").is_file() {
            return Err(language_model(name));
        }
        let other_versions = numbers.into_iter().filter(|&other| other != number).collect();
        Ok(Self { name: name.clone(), number, other_versions, manifest, folder })
    }

    pub(super) fn open(&self, site: Site) -> Result<Version> {
        Version::open(self.number, &self.manifest, &self.folder, site)
    }
}

/// Ascending.
fn numbered_folders(root: &Path) -> Vec<(u64, PathBuf)> {
    let entries = fs::read_dir(root).into_iter().flatten().flatten().filter(|entry| entry.path().is_dir());
    let mut folders: Vec<_> =
        entries.filter_map(|entry| Some((entry.file_name().to_str()?.parse().ok()?, entry.path()))).collect();
    folders.sort();
    folders
}
