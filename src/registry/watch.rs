//! `--watch`: follows the model folders. It polls, since change notices miss network volumes and the
//! links that Kubernetes swaps.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::Registry;
use super::discover::{Source, visible_entries};
use crate::api::{Error, Result};

/// A model, a version, and folders of its own. The bound also ends a loop of links.
const DEPTH: usize = 4;
/// A load that found no room is tried again this many looks later. Each try takes memory from running steps,
/// and the model may never fit, so the wait doubles.
const FIRST_WAIT_LOOKS: u64 = 30;
const LONGEST_WAIT_LOOKS: u64 = 960;

/// Each file's path, identity, size and time of last change.
type Stamp = Vec<(PathBuf, [u64; 3], [i64; 2])>;

#[derive(Default)]
pub struct Watcher {
    /// What each model was last loaded from, or failed to load from.
    settled: BTreeMap<String, Stamp>,
    last_seen: BTreeMap<String, Stamp>,
    last_error: Option<Error>,
    looks: u64,
    retries: BTreeMap<String, Retry>,
}

#[derive(Clone, Copy)]
struct Retry {
    at_look: u64,
    wait_looks: u64,
}

impl Watcher {
    /// To be called before the models first load, so that no change is missed.
    pub fn new(registry: &Registry) -> Result<Self> {
        let settled = stamps(&registry.roots.models()?);
        Ok(Self { last_seen: settled.clone(), settled, ..Self::default() })
    }

    /// Blocks while it loads what has changed. It acts on a folder once two looks agree, so a copy in
    /// progress is left alone.
    pub fn look(&mut self, registry: &Registry) {
        let sources = match registry.roots.models() {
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
        self.looks += 1;
        let seen = stamps(&sources);
        let names: BTreeSet<_> = seen.keys().chain(self.settled.keys()).cloned().collect();
        for name in names {
            let stamp = seen.get(&name);
            let changed = stamp != self.settled.get(&name);
            let due =
                self.retries.get(&name).copied().filter(|retry| !changed && retry.at_look <= self.looks);
            if !(changed || due.is_some()) || stamp != self.last_seen.get(&name) {
                continue;
            }
            self.retries.remove(&name);
            let outcome = match stamp {
                Some(_) if !changed => match registry.load_again(&name, &sources[&name]) {
                    Some(outcome) => outcome,
                    None => continue,
                },
                Some(stamp) => {
                    self.settled.insert(name.clone(), stamp.clone());
                    registry.load_from(&name, &sources[&name])
                }
                None => {
                    self.settled.remove(&name);
                    registry.unload(&name)
                }
            };
            if matches!(outcome, Err(Error::Unavailable(_))) {
                let wait_looks =
                    due.map_or(FIRST_WAIT_LOOKS, |last| LONGEST_WAIT_LOOKS.min(2 * last.wait_looks));
                self.retries.insert(name.clone(), Retry { at_look: self.looks + wait_looks, wait_looks });
            }
            match outcome {
                Ok(()) => tracing::info!(model = name, "followed a change"),
                Err(error) => tracing::error!(model = name, %error, "a changed model did not load"),
            }
        }
        self.last_seen = seen;
    }
}

/// A model from the hub stays as it was fetched.
fn stamps(sources: &BTreeMap<String, Source>) -> BTreeMap<String, Stamp> {
    let folders = sources.iter().filter_map(|(name, source)| match source {
        Source::Folder(folder) => Some((name.clone(), stamp(folder, DEPTH))),
        Source::Hub(_) => None,
    });
    folders.collect()
}

/// Links are followed, so a ConfigMap's swap shows as files with new identities.
fn stamp(folder: &Path, depth: usize) -> Stamp {
    let mut files = Stamp::new();
    for path in visible_entries(folder).unwrap_or_default() {
        match fs::metadata(&path) {
            Ok(file) if file.is_file() => {
                files.push((path, [file.dev(), file.ino(), file.len()], [file.ctime(), file.ctime_nsec()]));
            }
            Ok(inner) if inner.is_dir() && depth > 1 => files.extend(stamp(&path, depth - 1)),
            _ => {}
        }
    }
    files
}
