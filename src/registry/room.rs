//! Keeps a load from taking the memory that running rollouts need to finish.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::Model;
use crate::api::{Error, Result, quoted};
use crate::worker::{Loader, Loading};

/// New rollouts wait along with the load, so it does not wait long.
const PATIENCE: Duration = Duration::from_secs(10);
const PAUSE: Duration = Duration::from_millis(10);

/// A model's size is known only once it has loaded. One that crowds out rollouts is dropped, and is loaded again when
/// enough of them have ended. Also returns the attempt, if one is still in progress.
pub fn beside_rollouts<'a, T>(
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
            sleep(PAUSE);
            if since.elapsed() > PATIENCE {
                return (Err(no_room(name)), Vec::new());
            } else if loaders.iter().all(has_room) {
                break;
            }
        }
    }
}

fn no_room(name: &str) -> Error {
    Error::Unavailable(format!(
        "model {} would take the part of --memory that running rollouts need; there may be room once they have ended",
        quoted(name)
    ))
}
