//! Models from the Hugging Face hub, kept in the cache that `huggingface_hub` uses.

mod cache;
mod client;
mod download;
#[cfg(test)]
mod mock;
mod name;
mod progress;
mod settings;
mod snapshot;
#[cfg(test)]
mod tests;

pub use name::HubModel;
pub use snapshot::fetch;
