//! Models from the Hugging Face hub, kept in the cache that `huggingface_hub` uses.

mod cache;
mod client;
mod download;
mod files;
mod hash;
mod http;
mod integrity;
mod login;
#[cfg(test)]
mod mock;
mod name;
mod progress;
mod proxy;
mod retry;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub use integrity::{verify_file, verify_folder};
pub use name::HubModel;
pub use snapshot::fetch;
