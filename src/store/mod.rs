//! Snapshots of durable sequences, in a folder or on S3. docs/durable.md describes the format and the layout.
//!
//! Each sequence has a `log` of numbered entries, each a file in one `format`. A replica holds a `claim` on the
//! sequence for as long as the newest entry is its own. The `expiry` deletes logs that nobody touches.

mod claim;
mod expiry;
mod format;
mod log;
mod place;
#[cfg(test)]
pub mod testing;
#[cfg(test)]
mod tests;

pub use claim::{Claim, Ownership};
pub use format::{Key, Snapshot};
pub use log::{Stored, StoredState};
pub use place::{Store, StoreSettings};

use crate::api::Result;

/// Opens the store, and begins to delete what expires in it.
pub fn open(settings: StoreSettings) -> Result<std::sync::Arc<Store>> {
    let store = Store::open(settings)?;
    store.spawn_endless(expiry::run(store.clone()));
    Ok(store)
}
