//! One repository's files in the cache:
//!
//! ```text
//! models--ORG--NAME/blobs/ETAG              a file's contents
//!                   snapshots/COMMIT/FILE   a relative link to its blob
//!                   trees/COMMIT.json       each file's hash, if `snapshot_download` has listed them
//!                   refs/REVISION           a commit
//!                   .no_exist/COMMIT/FILE   marks a file that the commit lacks
//! .locks/models--ORG--NAME/ETAG.lock        held while the blob is written
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use super::hash::is_hash;
use super::name::is_commit;

pub struct RepoCache {
    pub folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub fn new(root: &Path, repo: &str) -> Self {
        let name = format!("models--{}", repo.replace('/', "--"));
        Self { folder: root.join(&name), locks: root.join(".locks").join(name) }
    }

    /// The repository and commit, if `folder` is a snapshot or a link to one.
    pub fn of_snapshot(folder: &Path) -> Option<(Self, String)> {
        let folder = folder.canonicalize().ok()?;
        let commit = folder.file_name()?.to_str().filter(|name| is_commit(name))?;
        let repo = folder.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
        let name = repo.file_name()?.to_str()?.strip_prefix("models--")?;
        Some((Self::new(repo.parent()?, name), commit.to_owned()))
    }

    /// `ORG/NAME`.
    pub fn repo(&self) -> String {
        let name = self.folder.file_name().unwrap_or_default().to_string_lossy();
        name.replacen("models--", "", 1).replace("--", "/")
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub fn blob(&self, etag: &str) -> PathBuf {
        self.folder.join("blobs").join(etag)
    }

    /// The file's blob, according to the commit's listing.
    pub fn listed_blob(&self, commit: &str, file: &str) -> Option<PathBuf> {
        let json = fs::read(self.folder.join("trees").join(format!("{commit}.json"))).ok()?;
        let tree: serde_json::Value = serde_json::from_slice(&json).ok()?;
        let entry = &tree["files"][file];
        let etag = entry["lfs_sha256"].as_str().or(entry["blob_id"].as_str())?;
        (tree["format_version"] == 1 && is_hash(etag)).then(|| self.blob(etag))
    }

    /// The commit that `revision` last stood for.
    pub fn commit(&self, revision: &str) -> Option<String> {
        if is_commit(revision) {
            return Some(revision.into());
        }
        let text = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        is_commit(text.trim()).then(|| text.trim().into())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        if self.commit(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        // Written outside `refs`, where every file counts as a revision.
        let temporary = self.folder.join(format!(".ref-{:x}", fastrand::u64(..)));
        fs::write(&temporary, commit)?;
        fs::rename(temporary, with_parent(&self.folder.join("refs").join(revision))?)
    }

    pub fn is_known_absent(&self, commit: &str, file: &str) -> bool {
        self.absence_marker(commit, file).exists()
    }

    pub fn mark_absent(&self, commit: &str, file: &str) {
        // It only saves a request next time, so a read-only cache does without.
        let _ = with_parent(&self.absence_marker(commit, file)).and_then(File::create);
    }

    fn absence_marker(&self, commit: &str, file: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(file)
    }

    /// Waits until no other process writes this blob. Dropping the file releases the lock.
    /// `None` on a file system without locks.
    pub fn lock(&self, etag: &str) -> io::Result<Option<File>> {
        let path = self.locks.join(format!("{etag}.lock"));
        let file = File::options().create(true).append(true).open(with_parent(&path)?)?;
        match file.try_lock() {
            Ok(()) => {}
            Err(TryLockError::WouldBlock) => {
                tracing::info!("waiting for another download, which holds {}", path.display());
                file.lock()?;
            }
            Err(TryLockError::Error(_)) => return Ok(None),
        }
        Ok(Some(file))
    }

    pub fn link(&self, commit: &str, file: &str, etag: &str) -> io::Result<()> {
        let path = self.snapshot(commit).join(file);
        let target = format!("{}blobs/{etag}", "../".repeat(2 + file.matches('/').count()));
        // A link that is right stays, since a load may be reading through it.
        if fs::read_link(&path).is_ok_and(|old| old != Path::new(&target)) {
            fs::remove_file(&path)?;
        }
        match symlink(target, with_parent(&path)?) {
            // Some mounted volumes have no links.
            Err(error) if error.kind() != ErrorKind::AlreadyExists => fs::rename(self.blob(etag), path),
            _ => Ok(()),
        }
    }
}

/// Creates the parent folder of `path`, and returns `path`.
pub fn with_parent(path: &Path) -> io::Result<&Path> {
    path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
}
