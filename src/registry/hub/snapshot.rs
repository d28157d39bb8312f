//! Which files a language model needs, and whether they come from the hub or the cache.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde::Deserialize;

use super::HubModel;
use super::cache::Cache;
use super::client::{Client, FileInfo, Lookup};
use super::download::{Download, disk};
use super::name::{is_commit, is_plain_path};
use super::settings::Settings;
use crate::api::{Error, Result, invalid, quoted};
use crate::llm::{LanguageModel, is_language_model};

const CONFIG: &str = "config.json";
const TOKENIZER: &str = "tokenizer.json";
const WEIGHTS: &str = "model.safetensors";
const SHARD_INDEX: &str = "model.safetensors.index.json";
const OPTIONAL: [&str; 4] =
    ["generation_config.json", "tokenizer_config.json", "special_tokens_map.json", "chat_template.jinja"];

pub fn fetch(model: &HubModel, settings: &Settings) -> Result<PathBuf> {
    let cache = Cache::new(&settings.cache, &model.repo);
    if settings.offline {
        return cached(model, &cache).map_err(|error| error.about("HF_HUB_OFFLINE is set"));
    }
    download(model, &cache, settings).or_else(|error| {
        let folder = cached(model, &cache).map_err(|_| error.clone())?;
        tracing::warn!("{model}: {error}; using the cached copy");
        Ok(folder)
    })
}

fn cached(model: &HubModel, cache: &Cache) -> Result<PathBuf> {
    let commit = cache.commit(&model.revision);
    let commit =
        commit.ok_or_else(|| Error::NotFound(format!("it is not cached in {}", cache.folder.display())))?;
    let folder = cache.snapshot(&commit);
    let has = |file: &str| Ok(folder.join(file).is_file());
    gather(&folder, has).map_err(|error| error.about(folder.display()))?;
    Ok(folder)
}

fn download(model: &HubModel, cache: &Cache, settings: &Settings) -> Result<PathBuf> {
    let client = Client::new(settings, &model.repo);
    // Every file comes from this one commit, even if the branch moves meanwhile.
    let commit = if is_commit(&model.revision) {
        model.revision.clone()
    } else {
        let describe = || client.describe(&model.revision, CONFIG);
        // With a copy to fall back on, don't hold up the start.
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
            Lookup::Absent { for_good } => {
                if for_good {
                    cache.mark_absent(&commit, file);
                }
                return Ok(false);
            }
        };
        let download = Download { client: &client, cache, file, info: &info, show_bar: settings.show_bar };
        download.run().map(|()| true).map_err(|error| error.about(file))
    };
    gather(&folder, obtain)?;
    // Last, so that an update that fails leaves the revision at its older, complete snapshot.
    cache.set_commit(&model.revision, &commit).map_err(disk(cache))?;
    Ok(folder)
}

/// Calls `obtain`, which says whether a file is now in `folder`, for each file of the model. The weights go
/// last: a snapshot that has them is complete, and a model that can't be served is refused before them.
fn gather(folder: &Path, obtain: impl Fn(&str) -> Result<bool>) -> Result<()> {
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
