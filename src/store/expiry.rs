//! Deletes the logs that nobody has touched for `--state-ttl`. Every replica does so, which is harmless.

use std::path::Path as FilePath;
use std::sync::Arc;
use std::time::Duration;

use futures_util::TryStreamExt;
use object_store::ObjectStoreExt;
use object_store::path::Path;

use super::log::{SEQUENCES, age, if_found, is_ours};
use super::place::{Store, failed, patiently};
use crate::api::Result;

const LONGEST_PAUSE: Duration = Duration::from_secs(3600);

pub async fn run(store: Arc<Store>) {
    let ttl = store.settings.ttl;
    loop {
        if let Err(error) = delete_expired(&store).await {
            tracing::warn!(%error, "cannot delete expired state");
        }
        if let Some(folder) = store.folder.clone() {
            _ = tokio::task::spawn_blocking(move || delete_partial_files(&folder, ttl.min(LONGEST_PAUSE)))
                .await;
        }
        tokio::time::sleep((ttl / 4).min(LONGEST_PAUSE)).await;
    }
}

async fn delete_expired(store: &Store) -> Result<()> {
    let (ttl, mut files, mut last) = (store.settings.ttl, store.objects.list(Some(&SEQUENCES.into())), None);
    while let Some(file) = patiently(0, files.try_next()).await?.map_err(failed)? {
        if age(&file) <= ttl || !is_ours(&file.location) {
            continue;
        }
        let folder = Path::from_iter(file.location.parts().take(2));
        if last.replace(folder.clone()).as_ref() == Some(&folder) {
            continue;
        }
        let mut log = store.list(&folder).await?;
        if log.iter().all(|file| age(file) > ttl) {
            // Oldest first, so that what is left of it is never an older state.
            log.sort_by(|first, second| first.location.cmp(&second.location));
            for file in log.iter().filter(|file| is_ours(&file.location)) {
                if_found(patiently(0, store.objects.delete(&file.location)).await?)?;
            }
        }
    }
    Ok(())
}

/// A process that is killed in a write leaves `NAME#N` behind, which object_store neither lists nor deletes.
fn delete_partial_files(folder: &FilePath, least_age: Duration) {
    for file in walkdir::WalkDir::new(folder.join(SEQUENCES)).min_depth(2).max_depth(2).into_iter().flatten()
    {
        let is_old = || Some(file.metadata().ok()?.modified().ok()?.elapsed().ok()? > least_age);
        if file.file_name().to_string_lossy().contains(".safetensors#") && is_old() == Some(true) {
            _ = std::fs::remove_file(file.path());
            _ = file.path().parent().map(std::fs::remove_dir);
        }
    }
}
