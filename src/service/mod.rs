//! What the server does for a caller, whatever the transport. [`Call`] is the life of one request.

mod admin;
mod admit;
mod call;
mod models;
mod order;
mod record;
pub mod wait;
mod warning_log;

use std::sync::Arc;
use std::time::Duration;

pub use call::{Call, Origin, Received};
pub use order::OrderedCalls;
use tokio::sync::Mutex;
use warning_log::WarningLog;

use crate::recording::Recorder;
use crate::registry::{Registry, ServerState};

pub struct ServiceSettings {
    /// Callers may load, unload and trim.
    pub admin: bool,
    /// A step that takes this long fails the probes.
    pub stuck_after: Duration,
    pub recorder: Option<Arc<Recorder>>,
}

impl Default for ServiceSettings {
    fn default() -> Self {
        Self { admin: false, stuck_after: Duration::MAX, recorder: None }
    }
}

pub struct Service {
    pub registry: Arc<Registry>,
    settings: ServiceSettings,
    /// Held until the worker has trimmed, so that calls cannot pile up in its inbox.
    trimming: Arc<Mutex<()>>,
    warning_log: WarningLog,
}

impl Service {
    pub fn new(registry: Arc<Registry>, settings: ServiceSettings) -> Arc<Self> {
        Arc::new(Self { registry, settings, trimming: Arc::default(), warning_log: WarningLog::default() })
    }

    /// A probe reads the server's state directly, and never queues.
    pub fn is_live(&self) -> bool {
        self.registry.workers.is_running() && self.registry.workers.step_age() < self.settings.stuck_after
    }

    pub fn is_ready(&self) -> bool {
        self.registry.state() == ServerState::Ready && self.is_live()
    }
}
