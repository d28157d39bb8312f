//! The models being served. They are found, loaded, warmed up and swapped here, never on a worker's thread.

mod discover;
mod hub;
mod load;
mod model;
mod placement;
mod rollout_memory;
mod router;
mod state;
mod watch;

pub use discover::{ModelPaths, VersionFolder, versions};
pub use model::{LanguageVersion, Model, Version};
pub use placement::place;
pub use router::Router;
pub use state::{ModelState, Registry, ServerState};
pub use watch::Watcher;
