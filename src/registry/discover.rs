//! Finds models and their versions, on disk or on the hub.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Once;
use std::{fmt, fs};

use super::hub::{self, HubModel};
use crate::api::{Result, invalid, quoted};
use crate::llm::{is_gguf, is_language_model};
use crate::program::MANIFEST_FILE;

/// What `serve` was told to serve.
pub struct ModelPaths {
    paths: Vec<PathBuf>,
    /// `--name`.
    name: Option<String>,
    /// Accept a folder without models, since they may be added later.
    may_be_empty: bool,
    /// A watched folder is read again and again.
    warned_of_gguf: Once,
}

#[derive(Clone)]
pub enum ModelSource {
    /// A folder or a GGUF file.
    Local(PathBuf),
    Hub(HubModel),
}

impl ModelSource {
    /// Blocks while it downloads, and while it checks the download against its hashes.
    pub fn path(&self) -> Result<PathBuf> {
        match self {
            Self::Local(path) => Ok(path.clone()),
            Self::Hub(model) => hub::fetch(model),
        }
    }

    /// Checks a version whose files are in the hub's cache, but were named by their path.
    pub(super) fn verify(&self, version: &VersionFolder) -> Result<()> {
        match (self, &version.gguf) {
            (Self::Local(_), Some(file)) => hub::verify_file(file),
            (Self::Local(_), None) if version.is_language_model() => hub::verify_folder(&version.folder),
            _ => Ok(()),
        }
    }

    fn name(&self) -> String {
        match self {
            Self::Local(path) => name_of(path),
            Self::Hub(model) => model.name().to_owned(),
        }
    }
}

impl fmt::Display for ModelSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Local(path) => path.display().fmt(f),
            Self::Hub(model) => model.fmt(f),
        }
    }
}

pub struct VersionFolder {
    pub number: u64,
    pub manifest: PathBuf,
    pub folder: PathBuf,
    /// The file that is the whole of this version, if there is one.
    pub gguf: Option<PathBuf>,
}

impl VersionFolder {
    fn new(number: u64, manifest: PathBuf, folder: PathBuf) -> Result<Self> {
        let mut files = if manifest.is_file() { Vec::new() } else { gguf_files(&folder) };
        if let [first, second, ..] = &files[..] {
            return Err(invalid!(
                "{} and {} would both be version {number} of one model; keep one, or serve each by its path",
                first.display(),
                second.display()
            ));
        }
        Ok(Self { number, manifest, folder, gguf: files.pop() })
    }

    /// A manifest takes precedence, since a step program may keep the `config.json` of the model it came from.
    pub fn is_language_model(&self) -> bool {
        self.gguf.is_some() || (!self.manifest.is_file() && self.folder.join("config.json").is_file())
    }
}

impl ModelPaths {
    pub fn new(paths: Vec<PathBuf>, name: Option<String>) -> Self {
        Self { paths, name, may_be_empty: false, warned_of_gguf: Once::new() }
    }

    pub fn may_be_empty(self, may_be_empty: bool) -> Self {
        Self { may_be_empty, ..self }
    }

    /// Every model, by name. A request's name is only ever looked up here, never joined to a path.
    pub fn models(&self) -> Result<BTreeMap<String, ModelSource>> {
        let mut found = Vec::new();
        for path in &self.paths {
            if let Some(model) = path.to_str().and_then(HubModel::parse) {
                found.push(ModelSource::Hub(model?));
                continue;
            }
            if is_gguf(path) {
                found.push(ModelSource::Local(path.clone()));
                continue;
            }
            let path = path.parent().filter(|_| path.ends_with(MANIFEST_FILE)).unwrap_or(path);
            let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
            let inner = self.models_in(path)?;
            if inner.is_empty() && !self.may_be_empty {
                return Err(invalid!(
                    "{}: found no {MANIFEST_FILE}, nor the config.json of a language model, nor a .gguf file, in it \
                     or in its folders; make a model folder with stepserve.export",
                    path.display()
                ));
            }
            found.extend(inner.into_iter().map(ModelSource::Local));
        }
        if self.name.is_some() && found.len() > 1 {
            return Err(invalid!("--name names a single model, but there are {}; remove it", found.len()));
        }
        let mut models = BTreeMap::new();
        for source in found {
            let (name, second) = (self.name.clone().unwrap_or_else(|| source.name()), source.to_string());
            if let Some(first) = models.insert(name.clone(), source) {
                return Err(invalid!(
                    "{first} and {second} would both be named {}; rename one",
                    quoted(&name)
                ));
            }
        }
        Ok(models)
    }

    /// GGUF files count only where there is no other model. Beside one, they are often copies or parts of downloads.
    fn models_in(&self, path: &Path) -> Result<Vec<PathBuf>> {
        let inner = subfolders(path)?;
        let is_folder_model =
            |folder: &Path| holds_folder_model(folder) || has_version(folder, holds_folder_model);
        if is_folder_model(path) {
            return Ok(vec![path.to_owned()]);
        }
        let (models, mut with_gguf): (Vec<_>, Vec<_>) =
            inner.into_iter().partition(|folder| is_folder_model(folder));
        if models.is_empty() && has_version(path, holds_gguf) {
            return Ok(vec![path.to_owned()]);
        }
        with_gguf.retain(|folder| holds_gguf(folder) || has_version(folder, holds_gguf));
        with_gguf.extend(gguf_files(path));
        if models.is_empty() {
            return Ok(with_gguf);
        }
        if let Some(first) = with_gguf.first() {
            self.warned_of_gguf.call_once(|| {
                tracing::warn!(
                    "{} has model folders, so GGUF files such as {} are passed over; to serve one, add its path",
                    path.display(),
                    first.display()
                );
            });
        }
        Ok(models)
    }
}

/// A model without numbered folders is version 1. A numbered folder may have a manifest of its own.
pub fn versions(model: &Path) -> Result<Vec<VersionFolder>> {
    if is_gguf(model) {
        let folder = model.with_file_name("");
        let manifest = model.join(MANIFEST_FILE);
        return Ok(vec![VersionFolder { number: 1, manifest, folder, gguf: Some(model.to_owned()) }]);
    }
    let mut versions: Vec<VersionFolder> = Vec::new();
    for folder in subfolders(model)? {
        let Some(number) = version_number(&folder) else { continue };
        if let Some(other) = versions.iter().find(|version| version.number == number) {
            return Err(invalid!(
                "{} and {} are both version {number}; rename one",
                other.folder.display(),
                folder.display()
            ));
        }
        let manifest = Some(folder.join(MANIFEST_FILE))
            .filter(|own| own.is_file())
            .unwrap_or_else(|| model.join(MANIFEST_FILE));
        versions.push(VersionFolder::new(number, manifest, folder)?);
    }
    if versions.is_empty() {
        versions.push(VersionFolder::new(1, model.join(MANIFEST_FILE), model.to_owned())?);
    }
    Ok(versions)
}

fn has_version(model: &Path, holds_one: fn(&Path) -> bool) -> bool {
    subfolders(model).iter().flatten().any(|inner| version_number(inner).is_some() && holds_one(inner))
}

fn holds_folder_model(folder: &Path) -> bool {
    (folder.join(MANIFEST_FILE).is_file() || is_language_model(folder)) && !holds_gguf(folder)
}

fn holds_gguf(folder: &Path) -> bool {
    !gguf_files(folder).is_empty()
}

/// None where they are only copies of the folder's own model. A `config.json` alone often comes with them.
fn gguf_files(folder: &Path) -> Vec<PathBuf> {
    let entries = visible_entries(folder).unwrap_or_default();
    let has_safetensors = entries.iter().any(|path| path.extension().is_some_and(|end| end == "safetensors"));
    if folder.join(MANIFEST_FILE).is_file() || (has_safetensors && is_language_model(folder)) {
        return Vec::new();
    }
    entries.into_iter().filter(|path| is_gguf(path)).collect()
}

fn version_number(folder: &Path) -> Option<u64> {
    folder.file_name()?.to_str().filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

/// The name as typed, so that a link is not named after its target. Only `.` and `..` need resolving.
fn name_of(path: &Path) -> String {
    let resolved = path.canonicalize().unwrap_or_default();
    let typed = if is_gguf(path) { path.file_stem() } else { path.file_name() };
    typed.or(resolved.file_name()).unwrap_or_default().to_string_lossy().into_owned()
}

fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = visible_entries(folder).map_err(|error| {
        invalid!(
            "{}: {error}; expected a model folder, a .gguf file, a folder of them, or hf:ORG/NAME",
            folder.display()
        )
    })?;
    Ok(entries.into_iter().filter(|path| path.is_dir()).collect())
}

/// Sorted, and without hidden ones such as `.git` and a ConfigMap's `..data`.
pub fn visible_entries(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder)?.flatten();
    let visible = entries.filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut paths: Vec<_> = visible.map(|entry| entry.path()).collect();
    paths.sort();
    Ok(paths)
}
