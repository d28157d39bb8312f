//! What the server does for a caller, whatever the transport. [`Call`] is the life of one request.

mod admin;
mod admit;
mod call;
mod client;
mod log;
mod models;
mod order;
mod read;
mod record;
mod shared_memory;
mod tokenize;
pub mod wait;
mod warning_log;

use std::sync::Arc;

pub use call::{Call, Origin, Received, Response};
pub use client::ClientConnection;
use log::RequestLog;
pub use order::OrderedCalls;
pub use shared_memory::Regions;
use tokio::sync::Mutex;
use warning_log::WarningLog;

use crate::api::{Error, Result};
use crate::recording::Recorder;
use crate::registry::{Registry, ServerState};
use crate::wire::describe;
use crate::wire::proto::inference::ServerMetadataResponse;

#[derive(Default)]
pub struct ServiceSettings {
    /// Callers may load, unload and trim.
    pub admin: bool,
    /// Each request gets a line in the log.
    pub access_log: bool,
    pub recorder: Option<Arc<Recorder>>,
    /// Tensors may be in shared memory.
    pub regions: Option<Regions>,
}

pub struct Service {
    pub registry: Arc<Registry>,
    pub log: Arc<RequestLog>,
    settings: ServiceSettings,
    /// Held until the worker has trimmed, so that calls cannot pile up in its inbox.
    trimming: Arc<Mutex<()>>,
    warning_log: WarningLog,
}

impl Service {
    pub fn new(registry: Arc<Registry>, settings: ServiceSettings) -> Arc<Self> {
        let log = RequestLog::new(registry.clone(), settings.access_log);
        Arc::new(Self {
            registry,
            log,
            settings,
            trimming: Arc::default(),
            warning_log: WarningLog::default(),
        })
    }

    pub fn describe(&self) -> ServerMetadataResponse {
        let mut metadata = describe::server();
        metadata.extensions.extend(self.settings.regions.is_some().then(|| "system_shared_memory".into()));
        metadata
    }

    pub fn regions(&self) -> Result<&Regions> {
        let off = || Error::Unsupported("shared memory is off; start the server with --shared-memory".into());
        self.settings.regions.as_ref().ok_or_else(off)
    }

    /// For [`Origin::stream`].
    pub fn number_stream(&self) -> u64 {
        self.settings.recorder.as_deref().map_or(0, Recorder::number_stream)
    }

    /// A probe reads the server's state directly, and never queues.
    pub fn is_live(&self) -> bool {
        self.registry.workers.is_running() && self.registry.workers.step_age() < self.registry.stuck_after
    }

    pub fn is_ready(&self) -> bool {
        self.registry.state() == ServerState::Ready && self.is_live()
    }
}
