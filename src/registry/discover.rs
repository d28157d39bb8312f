//! Finds models and their versions on disk.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use crate::api::{Result, invalid, quoted};
use crate::program::MANIFEST_FILE;

/// What `serve` was told to serve.
pub struct Roots {
    paths: Vec<PathBuf>,
    /// `--name`.
    name: Option<String>,
}

pub struct VersionFolder {
    pub number: u64,
    pub manifest: PathBuf,
    pub folder: PathBuf,
}

impl Roots {
    pub fn new(paths: Vec<PathBuf>, name: Option<String>) -> Self {
        Self { paths, name }
    }

    /// Every model's folder, by name. A request's name is only ever looked up here, never joined to a path.
    pub fn models(&self) -> Result<BTreeMap<String, PathBuf>> {
        let mut found = Vec::new();
        for path in &self.paths {
            let path = path.parent().filter(|_| path.ends_with(MANIFEST_FILE)).unwrap_or(path);
            let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
            let inner = subfolders(path)?;
            if is_model(path) {
                found.push(path.to_owned());
            } else if inner.iter().any(|folder| is_model(folder)) {
                found.extend(inner.into_iter().filter(|folder| is_model(folder)));
            } else {
                return Err(invalid!(
                    "{}: found no {MANIFEST_FILE} in it or in its folders; make a model folder with stepserve.export",
                    path.display()
                ));
            }
        }
        if self.name.is_some() && found.len() > 1 {
            return Err(invalid!("--name names a single model, but there are {}; remove it", found.len()));
        }
        let mut models = BTreeMap::new();
        for folder in found {
            let name = self.name.clone().unwrap_or_else(|| name_of(&folder));
            if let Some(other) = models.insert(name.clone(), folder.clone()) {
                let (first, second) = (other.display(), folder.display());
                return Err(invalid!(
                    "{first} and {second} would both be named {}; rename one",
                    quoted(&name)
                ));
            }
        }
        Ok(models)
    }
}

/// A model without numbered folders is version 1. A numbered folder may have a manifest of its own.
pub fn versions(model: &Path) -> Result<Vec<VersionFolder>> {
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
        versions.push(VersionFolder { number, manifest, folder });
    }
    if versions.is_empty() {
        versions.push(VersionFolder {
            number: 1,
            manifest: model.join(MANIFEST_FILE),
            folder: model.to_owned(),
        });
    }
    Ok(versions)
}

fn is_model(folder: &Path) -> bool {
    let has_manifest = |folder: &Path| folder.join(MANIFEST_FILE).is_file();
    has_manifest(folder)
        || subfolders(folder)
            .iter()
            .flatten()
            .any(|inner| version_number(inner).is_some() && has_manifest(inner))
}

fn version_number(folder: &Path) -> Option<u64> {
    folder.file_name()?.to_str().filter(|name| name.bytes().all(|byte| byte.is_ascii_digit()))?.parse().ok()
}

/// The name as typed, so that a link keeps its own. Only `.` and `..` need resolving.
fn name_of(folder: &Path) -> String {
    let resolved = folder.canonicalize().unwrap_or_default();
    folder.file_name().or(resolved.file_name()).unwrap_or_default().to_string_lossy().into_owned()
}

/// Sorted, and without hidden ones such as `.git` and a ConfigMap's `..data`.
fn subfolders(folder: &Path) -> Result<Vec<PathBuf>> {
    let entries = fs::read_dir(folder).map_err(|error| {
        invalid!("{}: {error}; expected a model folder, or a folder of them", folder.display())
    })?;
    let visible = entries.flatten().filter(|entry| !entry.file_name().as_encoded_bytes().starts_with(b"."));
    let mut folders: Vec<_> = visible.map(|entry| entry.path()).filter(|path| path.is_dir()).collect();
    folders.sort();
    Ok(folders)
}
