//! Whether a model's files come from the hub or the cache.

use std::cell::Cell;
use std::path::PathBuf;

use super::cache::RepoCache;
use super::client::{FileInfo, HubClient, Lookup};
use super::download::{Download, write_error};
use super::files::{first_file, not_found, obtain_all};
use super::integrity::{Cached, IF_DELIBERATE, Verifier};
use super::name::{HubModel, is_commit};
use super::settings::HubSettings;
use crate::api::{Error, Result, invalid};

/// Returns the model's snapshot folder or GGUF file, after downloading the files that it lacks or that are damaged. Blocks.
///
/// Threads and processes may call it at the same time, even for the same model.
pub fn fetch(model: &HubModel) -> Result<PathBuf> {
    let settings = HubSettings::read(|name| std::env::var(name).ok(), std::env::home_dir());
    let mut path =
        settings.and_then(|settings| fetch_with(model, &settings)).map_err(|error| error.about(model))?;
    path.extend(&model.gguf);
    Ok(path)
}

/// Returns the snapshot's folder.
pub fn fetch_with(model: &HubModel, settings: &HubSettings) -> Result<PathBuf> {
    let fetch = Fetch {
        model,
        settings,
        cache: RepoCache::new(&settings.cache, &model.repo),
        client: HubClient::new(settings, &model.repo),
        verifier: Verifier::default(),
        hub_has_failed: Cell::new(false),
    };
    if settings.offline {
        let cached = fetch.cached().map_err(|error| error.about("HF_HUB_OFFLINE is set"))?;
        return cached.map_err(|damage| {
            invalid!("{damage}: unset HF_HUB_OFFLINE to download it again, {IF_DELIBERATE}")
        });
    }
    fetch.download().or_else(|error| match fetch.cached() {
        Ok(Ok(folder)) => {
            tracing::warn!("{model}: {error}; using the cached copy");
            Ok(folder)
        }
        Ok(Err(damage)) => Err(error.about(format!("{damage}, and downloading it again failed"))),
        Err(_) => Err(error),
    })
}

struct Fetch<'a> {
    model: &'a HubModel,
    settings: &'a HubSettings,
    cache: RepoCache,
    client: HubClient<'a>,
    verifier: Verifier,
    /// So that files without links don't each wait for a hub that is down.
    hub_has_failed: Cell<bool>,
}

impl Fetch<'_> {
    fn gguf(&self) -> Option<&str> {
        self.model.gguf.as_deref()
    }

    /// The cached snapshot. The inner error names a damaged file.
    fn cached(&self) -> Result<Result<PathBuf, String>> {
        let missing = || Error::NotFound(format!("it is not cached in {}", self.cache.folder.display()));
        let commit = self.cache.commit(&self.model.revision).ok_or_else(missing)?;
        let folder = self.cache.snapshot(&commit);
        let checked =
            self.verifier.check_model(&folder, self.gguf(), |file| self.find_blob(&commit, file, false));
        Ok(checked.map_err(|error| error.about(folder.display()))?.map(|()| folder))
    }

    fn download(&self) -> Result<PathBuf> {
        // Every file comes from this one commit, even if the branch moves meanwhile.
        let commit = self.current_commit()?;
        let folder = self.cache.snapshot(&commit);
        obtain_all(&folder, self.gguf(), |file| self.obtain(&commit, file))?;
        // Last, so that an update that fails leaves the revision at its older, complete snapshot.
        self.cache.set_commit(&self.model.revision, &commit).map_err(write_error(&self.cache))?;
        Ok(folder)
    }

    fn current_commit(&self) -> Result<String> {
        let revision = &self.model.revision;
        if is_commit(revision) {
            return Ok(revision.clone());
        }
        // If there is a cached copy to fall back on, retries would only delay the start.
        match self
            .client
            .describe(revision, first_file(self.gguf()), || !matches!(self.cached(), Ok(Ok(_))))?
        {
            Lookup::Found(file) => Ok(file.commit),
            Lookup::Absent { .. } => Err(not_found(self.gguf())),
        }
    }

    /// Returns whether the commit has the file.
    fn obtain(&self, commit: &str, file: &str) -> Result<bool> {
        let Self { cache, client, verifier, settings, .. } = self;
        match verifier.inspect(&cache.snapshot(commit).join(file), || self.find_blob(commit, file, true)) {
            Cached::Usable => return Ok(true),
            Cached::Missing if cache.is_known_absent(commit, file) => return Ok(false),
            Cached::Missing => {}
            Cached::Damaged(damage) => tracing::warn!("{damage}; downloading it again"),
        }
        let info = match client.describe(commit, file, || true)? {
            Lookup::Found(info) => FileInfo { commit: commit.into(), ..info },
            Lookup::Absent { .. } if cache.snapshot(commit).join(file).exists() => {
                return Err(Error::NotFound(format!("the hub has no {file}")));
            }
            Lookup::Absent { is_permanent } => {
                if is_permanent {
                    cache.mark_absent(commit, file);
                }
                return Ok(false);
            }
        };
        let download = Download { client, cache, verifier, settings, file, info: &info };
        download.run().map(|()| true).map_err(|error| error.about(file))
    }

    /// The blob that a file without a link stands for. `None` for a file that the user added, too.
    fn find_blob(&self, commit: &str, file: &str, may_ask_hub: bool) -> Option<PathBuf> {
        let listed = self.cache.listed_blob(commit, file);
        if listed.is_some() || self.cache.is_known_absent(commit, file) {
            return listed;
        }
        if may_ask_hub && !self.hub_has_failed.get() {
            match self.client.describe(commit, file, || false) {
                Ok(Lookup::Found(info)) => return Some(self.cache.blob(&info.etag)),
                Ok(Lookup::Absent { .. }) => return None,
                Err(_) => self.hub_has_failed.set(true),
            }
        }
        let path = self.cache.snapshot(commit).join(file);
        tracing::warn!(
            "{} is not checked: it is no link to a blob, so only the hub has its hash",
            path.display()
        );
        None
    }
}
