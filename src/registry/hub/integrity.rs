//! Checks the files that are already in the cache against the hub's hashes.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fs;
use std::iter::successors;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::cache::RepoCache;
use super::name::HubModel;
use super::{files, hash};
use crate::api::{Result, invalid};

/// The bound ends a loop of links.
const MAX_LINKS: usize = 8;

pub enum Cached {
    Missing,
    Usable,
    /// Names the file and what is wrong with it.
    Damaged(String),
}

/// A file's device, inode, size and time of change, and the hash that it should have.
type Comparison = ([u64; 3], [i64; 2], String);

/// Remembers what it learns, so that one load reads no file twice.
#[derive(Default)]
pub struct Verifier {
    mismatches: RefCell<HashMap<Comparison, Option<String>>>,
    unlinked: RefCell<HashMap<PathBuf, Option<PathBuf>>>,
}

impl Verifier {
    /// Judges a snapshot's file. If it is no link to a blob, `find_blob` says which blob it stands for.
    pub fn inspect(&self, path: &Path, find_blob: impl FnOnce() -> Option<PathBuf>) -> Cached {
        let damaged = |cause| Cached::Damaged(format!("{} is damaged ({cause})", path.display()));
        if let Some(blob) = linked_blob(path) {
            return self.mismatch(path, &blob).map_or(Cached::Usable, damaged);
        }
        if !path.is_file() {
            return Cached::Missing;
        }
        let blob = self.unlinked.borrow_mut().entry(path.to_owned()).or_insert_with(find_blob).clone();
        let Some(blob) = blob else { return Cached::Usable };
        match self.mismatch(path, &blob) {
            None => Cached::Usable,
            // Replacing a link leaves its blob behind, while a cache without links has moved the blob here.
            Some(cause) if blob.exists() || path.is_symlink() => {
                tracing::warn!(
                    "{} has been replaced ({cause}), and is used as it is; delete it to get the hub's file",
                    path.display()
                );
                Cached::Usable
            }
            Some(cause) => damaged(cause),
        }
    }

    /// Says how the file differs from what the name of `blob` promises, if it does.
    pub fn mismatch(&self, path: &Path, blob: &Path) -> Option<String> {
        let etag = blob.file_name()?.to_str()?;
        let unreadable = |error| Some(format!("cannot read it: {error}"));
        let file = match fs::metadata(path) {
            Ok(file) => file,
            Err(error) => return unreadable(error),
        };
        let key = ([file.dev(), file.ino(), file.len()], [file.mtime(), file.mtime_nsec()], etag.to_owned());
        let compare = || hash::mismatch(path, etag).unwrap_or_else(unreadable);
        self.mismatches.borrow_mut().entry(key).or_insert_with(compare).clone()
    }

    /// Checks a model's files with no help from the hub. The inner error names a damaged one.
    pub fn check_model(
        &self,
        folder: &Path,
        gguf: Option<&str>,
        find_blob: impl Fn(&str) -> Option<PathBuf>,
    ) -> Result<Result<(), String>> {
        let mut damage = None;
        let complete = files::obtain_all(folder, gguf, |file| {
            match self.inspect(&folder.join(file), || find_blob(file)) {
                Cached::Missing => Ok(false),
                Cached::Usable => Ok(true),
                Cached::Damaged(found) => Err(invalid!("{}", damage.insert(found))),
            }
        });
        damage.map_or(complete.map(Ok), |damage| Ok(Err(damage)))
    }
}

/// Refuses a language model's folder if it is a damaged snapshot of the cache, or links to damaged blobs.
pub fn verify_folder(folder: &Path) -> Result<()> {
    verify(folder, None)
}

/// The same for a GGUF file.
pub fn verify_file(path: &Path) -> Result<()> {
    let name = path.file_name().and_then(|name| name.to_str());
    name.map_or(Ok(()), |name| verify(&path.with_file_name(""), Some(name)))
}

fn verify(folder: &Path, gguf: Option<&str>) -> Result<()> {
    let snapshot = RepoCache::of_snapshot(folder);
    let find_blob =
        |file: &str| snapshot.as_ref().and_then(|(cache, commit)| cache.listed_blob(commit, file));
    // Whatever else is wrong with the folder is for its load to report.
    let Ok(Err(damage)) = Verifier::default().check_model(folder, gguf, find_blob) else { return Ok(()) };
    let name = match &snapshot {
        Some((cache, commit)) => {
            HubModel { repo: cache.repo(), revision: commit.clone(), gguf: gguf.map(Into::into) }.to_string()
        }
        None => "the model by its hf: name".into(),
    };
    Err(invalid!("{damage}: serve {name} once to download it again, {IF_DELIBERATE}"))
}

pub const IF_DELIBERATE: &str = "or if you changed it yourself, serve a copy of the folder (`cp -rL`)";

/// It stops at the repository's blob, which may itself link to a shared file that is named by another hash.
fn linked_blob(path: &Path) -> Option<PathBuf> {
    let follow = |link: &Path| Some(link.parent()?.join(fs::read_link(link).ok()?));
    let mut targets = successors(follow(path), |link| follow(link)).take(MAX_LINKS);
    targets.find(|target| target.parent().is_some_and(|folder| folder.ends_with("blobs")))
}
