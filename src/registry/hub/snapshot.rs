//! Which files a language model needs, and whether they come from the hub or the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::cache::RepoCache;
use super::client::{FileInfo, HubClient, Lookup};
use super::download::{Download, write_error};
use super::name::{HubModel, is_commit, is_plain_path};
use super::settings::HubSettings;
use crate::api::{Error, Result, invalid, quoted};
use crate::llm::{LanguageModel, is_language_model};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 4] =
    ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

/// Returns the model's snapshot folder, after downloading the files that it lacks. Blocks.
pub fn fetch(model: &HubModel) -> Result<PathBuf> {
    let settings = HubSettings::read(|name| std::env::var(name).ok(), std::env::home_dir());
    settings.and_then(|settings| fetch_with(model, &settings)).map_err(|error| error.about(model))
}

pub fn fetch_with(model: &HubModel, settings: &HubSettings) -> Result<PathBuf> {
    let cache = RepoCache::new(&settings.cache, &model.repo);
    if settings.offline {
        return cached(model, &cache).map_err(|error| error.about("HF_HUB_OFFLINE is set"));
    }
    download(model, &cache, settings).or_else(|error| {
        let folder = cached(model, &cache).map_err(|_| error.clone())?;
        tracing::warn!("{model}: {error}; using the cached copy");
        Ok(folder)
    })
}

fn cached(model: &HubModel, cache: &RepoCache) -> Result<PathBuf> {
    let commit = cache.commit(&model.revision);
    let commit =
        commit.ok_or_else(|| Error::NotFound(format!("it is not cached in {}", cache.folder.display())))?;
    let folder = cache.snapshot(&commit);
    let has = |file: &str| Ok(folder.join(file).is_file());
    obtain_all(&folder, has).map_err(|error| error.about(folder.display()))?;
    Ok(folder)
}

fn download(model: &HubModel, cache: &RepoCache, settings: &HubSettings) -> Result<PathBuf> {
    let client = HubClient::new(settings, &model.repo);
    // Every file comes from this one commit, even if the branch moves meanwhile.
    let commit = if is_commit(&model.revision) {
        model.revision.clone()
    } else {
        let describe = || client.describe(&model.revision, CONFIG);
        // If there is a cached copy to fall back on, retries would only delay the start.
        let config = if cached(model, cache).is_ok() { describe() } else { client.retrying(describe) };
        let Lookup::Found(config) = config? else { return Err(no_config()) };
        config.commit
    };
    let folder = cache.snapshot(&commit);
    let obtain = |file: &str| {
        if folder.join(file).is_file() {
            return Ok(true);
        }
        if cache.is_known_absent(&commit, file) {
            return Ok(false);
        }
        let info = match client.retrying(|| client.describe(&commit, file))? {
            Lookup::Found(info) => FileInfo { commit: commit.clone(), ..info },
            Lookup::Absent { is_permanent } => {
                if is_permanent {
                    cache.mark_absent(&commit, file);
                }
                return Ok(false);
            }
        };
        let download = Download { client: &client, cache, file, info: &info, show_bar: settings.show_bar };
        download.run().map(|()| true).map_err(|error| error.about(file))
    };
    obtain_all(&folder, obtain)?;
    // Last, so that an update that fails leaves the revision at its older, complete snapshot.
    cache.set_commit(&model.revision, &commit).map_err(write_error(cache))?;
    Ok(folder)
}

/// Calls `obtain` for each file of the model. It returns whether the file is in `folder` afterwards.
///
/// The weights go last, so a snapshot that has them is complete, and an unsupported model is refused early.
fn obtain_all(folder: &Path, obtain: impl Fn(&str) -> Result<bool>) -> Result<()> {
    if !obtain(CONFIG)? {
        return Err(no_config());
    }
    if is_language_model(folder) {
        LanguageModel::check_config(folder)?;
    }
    if !obtain(TOKENIZER)? {
        return Err(invalid!("it has no {TOKENIZER}, and other tokenizer formats are not supported"));
    }
    for file in OPTIONAL {
        obtain(file)?;
    }
    if obtain(WEIGHTS)? {
        return Ok(());
    }
    if !obtain(SHARD_INDEX)? {
        return Err(invalid!(
            "it has neither {WEIGHTS} nor {SHARD_INDEX}: convert other weights with transformers' `save_pretrained`"
        ));
    }
    for shard in shards(&folder.join(SHARD_INDEX)).map_err(|error| error.about(SHARD_INDEX))? {
        if !obtain(&shard)? {
            return Err(invalid!("it has no {shard}, which {SHARD_INDEX} lists"));
        }
    }
    Ok(())
}

fn no_config() -> Error {
    Error::NotFound(format!(
        "found no {CONFIG}: the name or revision is wrong, or it is no transformers model"
    ))
}

fn shards(index: &Path) -> Result<BTreeSet<String>> {
    #[derive(Deserialize)]
    struct Index {
        weight_map: BTreeMap<String, String>,
    }
    let json = std::fs::read(index).map_err(|error| invalid!("{error}"))?;
    let index: Index = serde_json::from_slice(&json).map_err(|error| invalid!("{error}"))?;
    let shards = BTreeSet::from_iter(index.weight_map.into_values());
    match shards.iter().find(|shard| !is_plain_path(shard) || !shard.ends_with(".safetensors")) {
        Some(shard) => Err(invalid!("expected a safetensors file of the repository, got {}", quoted(shard))),
        None => Ok(shards),
    }
}
