//! Durable sequences, as one executor has them. Its thread never waits for the store.
//!
//! Before a request opens, its `gate` confirms, loads and claims what it needs. Afterwards the `writer` has the
//! sequence, and turns it into a `snapshot` from time to time and when it leaves memory.

mod gate;
mod mailbox;
mod snapshot;
mod writer;

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

pub use self::gate::Durable;
pub use self::writer::Event;
use super::version::Version;

/// The versions of a model that are being served, on any device.
pub type ServedVersions = Arc<Mutex<BTreeMap<u64, Weak<Version>>>>;
