//! KServe serves an `oci://` model through a link that another container makes, perhaps after we have started.

use std::path::PathBuf;
use std::time::{Duration, Instant};

/// Less than the minute after which the runtime's liveness probe would end us with no message.
const LONGEST_WAIT: Duration = Duration::from_secs(45);
const POLL: Duration = Duration::from_millis(50);

/// Waits for the paths to exist, if KServe has asked for that. Those that still don't are reported as usual.
pub fn wait_for_models(paths: &[PathBuf]) {
    if !std::env::var("MODEL_INIT_MODE").is_ok_and(|mode| mode == "async") {
        return;
    }
    let began = Instant::now();
    let is_missing = |path: &PathBuf| path.is_absolute() && matches!(path.try_exists(), Ok(false));
    for path in paths.iter().filter(|path| is_missing(path)) {
        tracing::info!(path = %path.display(), "waiting for the model to appear");
        while is_missing(path) && began.elapsed() < LONGEST_WAIT {
            std::thread::sleep(POLL);
        }
    }
}
