//! The bound on host memory held for requests that were accepted and are not yet answered.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::api::units::show_size;
use crate::api::{Error, Result};

/// A request's own bookkeeping, so that tiny requests are bounded too.
const REQUEST_OVERHEAD_BYTES: usize = 4096;

pub struct Intake {
    held_bytes: AtomicUsize,
    limit_bytes: usize,
}

/// Holds its bytes until dropped.
pub struct Permit {
    intake: Arc<Intake>,
    bytes: usize,
}

impl Intake {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Arc::new(Self { held_bytes: AtomicUsize::new(0), limit_bytes })
    }

    /// A request is let in alone whatever its size, since `--max-message` has bounded it already.
    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Permit> {
        let bytes = bytes.saturating_add(REQUEST_OVERHEAD_BYTES);
        let add =
            |held: usize| held.checked_add(bytes).filter(|&total| held == 0 || total <= self.limit_bytes);
        match self.held_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            Ok(_) => Ok(Permit { intake: self.clone(), bytes }),
            Err(held) => Err(Error::Unavailable(format!(
                "the queue is full: it holds {} of its {} (--max-queue), and this request needs {}",
                show_size(held),
                show_size(self.limit_bytes),
                show_size(bytes)
            ))),
        }
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.intake.held_bytes.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}
