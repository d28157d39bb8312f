//! Keeps a load from taking the memory that running rollouts need to finish.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::model::Model;
use crate::api::{Error, Result, quoted};
use crate::worker::{Loader, Loading};

/// Short, because new rollouts are held back while a load waits.
const MAX_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A model's size is known only once it has loaded. If it leaves too little for the running rollouts, it is
/// dropped, and loaded again when enough of them have ended.
///
/// Also returns the guards that tell the workers that a load is in progress.
pub fn load_beside_rollouts<'a, T>(
    name: &str,
    loaders: &'a [Loader],
    replaced: Option<&Model>,
    load: impl Fn() -> Result<T>,
) -> (Result<T>, Vec<Loading<'a>>) {
    let has_room =
        |loader: &Loader| loader.has_room(replaced.map_or(0, |old| old.unused_bytes(loader.device())));
    let mut first_refusal = None;
    loop {
        let loading = loaders.iter().map(Loader::begin).collect();
        let loaded = load().inspect(|_| loaders.iter().for_each(Loader::claim));
        if loaded.is_err() || loaders.iter().all(has_room) {
            return (loaded, loading);
        }
        drop(loaded);
        drop(loading);
        tracing::info!(model = name, "waiting for rollouts to leave room for a load");
        let since = *first_refusal.get_or_insert_with(Instant::now);
        loop {
            sleep(POLL_INTERVAL);
            if since.elapsed() > MAX_WAIT {
                return (Err(no_memory_error(name)), Vec::new());
            } else if loaders.iter().all(has_room) {
                break;
            }
        }
    }
}

fn no_memory_error(name: &str) -> Error {
    Error::Unavailable(format!(
        "model {} would take the part of --memory that running rollouts need; there may be room once they have ended",
        quoted(name)
    ))
}
