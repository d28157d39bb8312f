//! `--watch`: follows the model folders. It polls, since change notifications miss network volumes and the
//! links that Kubernetes swaps.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::JoinHandle;

use super::discover::{ModelSource, visible_entries};
use super::load::Versions;
use super::start::Progress;
use super::state::Registry;
use crate::api::{Error, Result};

/// Deep enough for a model, its versions and their subfolders. The bound also ends a loop of links.
const MAX_DEPTH: usize = 4;
/// A load that lacked memory is retried after this many polls. The wait then doubles, because each try takes
/// memory from running steps, and the model may never fit.
const FIRST_WAIT_POLLS: u64 = 30;
const LONGEST_WAIT_POLLS: u64 = 960;

/// Each file's path, identity, size and time of last change.
type Fingerprint = Vec<(PathBuf, [u64; 3], [i64; 2])>;

/// A model, and the thread that is still loading it.
type StuckLoad = (String, JoinHandle<Result<()>>);

#[derive(Default)]
pub struct Watcher {
    /// What each model was last loaded from, or failed to load from.
    loaded_from: BTreeMap<String, Fingerprint>,
    last_seen: BTreeMap<String, Fingerprint>,
    last_error: Option<Error>,
    polls: u64,
    retries: BTreeMap<String, Retry>,
    stuck: Vec<StuckLoad>,
}

#[derive(Clone, Copy)]
struct Retry {
    at_poll: u64,
    wait_polls: u64,
}

impl Watcher {
    /// To be called before the models first load, so that no change is missed.
    pub fn new(registry: &Registry) -> Result<Self> {
        let loaded_from = fingerprints(&registry.paths.models()?);
        Ok(Self { last_seen: loaded_from.clone(), loaded_from, ..Self::default() })
    }

    /// Blocks while it loads what has changed, unless a load is stuck. It acts on a folder once two polls agree, so a
    /// copy in progress is left alone.
    pub fn poll(&mut self, registry: &Arc<Registry>) {
        let sources = match registry.paths.models() {
            Ok(sources) => sources,
            // A volume that has gone away is no reason to stop serving.
            Err(error) => {
                if self.last_error.replace(error.clone()).as_ref() != Some(&error) {
                    tracing::warn!(%error, "cannot watch the models");
                }
                return;
            }
        };
        self.last_error = None;
        self.polls += 1;
        let seen = fingerprints(&sources);
        let names: BTreeSet<_> = seen.keys().chain(self.loaded_from.keys()).cloned().collect();
        for name in names {
            let fingerprint = seen.get(&name);
            let changed = fingerprint != self.loaded_from.get(&name);
            let due =
                self.retries.get(&name).copied().filter(|retry| !changed && retry.at_poll <= self.polls);
            if !(changed || due.is_some()) || fingerprint != self.last_seen.get(&name) {
                continue;
            }
            self.retries.remove(&name);
            let Some(fingerprint) = fingerprint else {
                self.loaded_from.remove(&name);
                log_change(&name, &registry.unload(&name));
                continue;
            };
            self.loaded_from.insert(name.clone(), fingerprint.clone());
            let (model, source) = (name.clone(), sources[&name].clone());
            let progress = registry.unless_stuck(move |registry, on_stuck| {
                let outcome = match changed {
                    true => Some(registry.load_from(&model, &source, Versions::All, on_stuck)),
                    false => registry.retry_load(&model, &source, on_stuck),
                };
                outcome.inspect(|outcome| log_change(&model, outcome)).unwrap_or(Ok(()))
            });
            if let Progress::Stuck(thread) = progress {
                self.stuck.push((name, thread));
            } else if matches!(progress, Progress::Ended(Err(Error::Unavailable(_)))) {
                let wait_polls =
                    due.map_or(FIRST_WAIT_POLLS, |last| LONGEST_WAIT_POLLS.min(2 * last.wait_polls));
                self.retries.insert(name.clone(), Retry { at_poll: self.polls + wait_polls, wait_polls });
            }
        }
        for name in self.stuck.extract_if(.., |(_, thread)| thread.is_finished()).filter_map(lacked_memory) {
            let retry = Retry { at_poll: self.polls + FIRST_WAIT_POLLS, wait_polls: FIRST_WAIT_POLLS };
            self.retries.entry(name).or_insert(retry);
        }
        self.last_seen = seen;
    }
}

fn lacked_memory((name, thread): StuckLoad) -> Option<String> {
    matches!(thread.join(), Ok(Err(Error::Unavailable(_)))).then_some(name)
}

fn log_change(model: &str, outcome: &Result<()>) {
    match outcome {
        Ok(()) => tracing::info!(model, "followed a change"),
        Err(error) => tracing::error!(model, %error, "a changed model did not load"),
    }
}

/// A model from the hub stays as it was fetched.
fn fingerprints(sources: &BTreeMap<String, ModelSource>) -> BTreeMap<String, Fingerprint> {
    let folders = sources.iter().filter_map(|(name, source)| match source {
        ModelSource::Local(path) => Some((name.clone(), fingerprint(path, MAX_DEPTH))),
        ModelSource::Hub(_) => None,
    });
    folders.collect()
}

/// Links are followed, so a ConfigMap's swap shows as files with new identities.
fn fingerprint(path: &Path, depth: usize) -> Fingerprint {
    match fs::metadata(path) {
        Ok(file) if file.is_file() => {
            vec![(path.to_owned(), [file.dev(), file.ino(), file.len()], [file.ctime(), file.ctime_nsec()])]
        }
        Ok(folder) if folder.is_dir() && depth > 0 => {
            visible_entries(path).iter().flatten().flat_map(|inner| fingerprint(inner, depth - 1)).collect()
        }
        _ => Fingerprint::new(),
    }
}
