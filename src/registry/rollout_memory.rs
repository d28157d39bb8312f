//! Keeps a load from taking the memory that running rollouts need to finish.

use std::thread::sleep;
use std::time::{Duration, Instant};

use super::turn::Turn;
use crate::api::{Error, Result, quoted};
use crate::torch::Device;
use crate::worker::Loader;

/// Short, because new rollouts are held back while a load waits.
const MAX_WAIT: Duration = Duration::from_secs(10);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// A model's size is known only once it has loaded. If it leaves too little for the running rollouts, it is
/// dropped, and loaded again when enough of them have ended.
///
/// `freed_bytes` is what replacing the old versions would free on a device.
pub(super) fn load_beside_rollouts<T>(
    turn: &mut Turn,
    freed_bytes: impl Fn(Device) -> usize,
    mut load: impl FnMut(&mut Turn) -> Result<T>,
) -> Result<T> {
    let (name, loaders) = (turn.model, turn.loaders);
    let has_room = |loader: &Loader| loader.has_room(freed_bytes(loader.device()));
    let mut first_refusal = None;
    loop {
        turn.begin_attempt();
        let loaded = load(turn).inspect(|_| loaders.iter().for_each(Loader::claim));
        if loaded.is_err() || loaders.iter().all(has_room) {
            return loaded;
        }
        drop(loaded);
        turn.end_attempt();
        tracing::info!(model = name, "waiting for rollouts to leave room for a load");
        let since = *first_refusal.get_or_insert_with(Instant::now);
        loop {
            sleep(POLL_INTERVAL);
            if since.elapsed() > MAX_WAIT {
                return Err(no_memory_error(name));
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
