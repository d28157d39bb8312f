//! The models being served. They are found, loaded, warmed up and swapped here, never on a worker's thread.

mod discover;
mod hub;
mod load;
mod model;
mod placement;
mod rollout_memory;
mod router;
mod start;
mod state;
mod turn;
mod watch;

pub use discover::{ModelPaths, VersionFolder, versions};
pub use model::{LanguageVersion, Model, Version};
pub use placement::place;
pub use router::{Route, Router, SequenceCount};
pub use state::{LoadFailure, ModelState, Registry, ServerState, Storage};
pub use watch::Watcher;
