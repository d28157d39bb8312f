//! The bound on host memory held for requests that were accepted and are not yet answered.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use crate::api::units::show_size;
use crate::api::{Error, Result};

/// A request's own bookkeeping, so that tiny requests are bounded too.
const REQUEST_OVERHEAD_BYTES: usize = 4096;

/// A finished answer that its client has yet to take.
pub(super) trait Unread: Send + Sync {
    fn discard(&self);
}

/// When an unread answer may be discarded, and a number that keeps equal times apart.
type Expiry = (Instant, u64);

pub struct Intake {
    held_bytes: AtomicUsize,
    limit_bytes: usize,
    /// The transport never polls a stream whose client has stopped reading, so nothing else would free these.
    unread: Mutex<BTreeMap<Expiry, Weak<dyn Unread>>>,
    finished: AtomicU64,
}

/// Holds its bytes until dropped.
pub struct Permit {
    intake: Arc<Intake>,
    bytes: AtomicUsize,
    expiry: OnceLock<Expiry>,
}

impl Intake {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        let (held_bytes, unread, finished) = Default::default();
        Arc::new(Self { held_bytes, limit_bytes, unread, finished })
    }

    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Permit> {
        let permit = Permit { intake: self.clone(), bytes: AtomicUsize::new(0), expiry: OnceLock::new() };
        permit.grow_to(bytes.saturating_add(REQUEST_OVERHEAD_BYTES)).map_err(Error::Unavailable)?;
        Ok(permit)
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    /// False when no unread answer has expired.
    fn discard_one(&self) -> bool {
        let expired = self
            .unread
            .lock()
            .first_entry()
            .filter(|first| first.key().0 <= Instant::now())
            .map(|first| first.remove());
        // Outside the lock, which dropping the answer takes.
        expired.iter().filter_map(Weak::upgrade).for_each(|answer| answer.discard());
        expired.is_some()
    }
}

impl Permit {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// A request that is alone may have any size, since `--max-message` has bounded it already.
    pub(super) fn grow_to(&self, bytes: usize) -> Result<(), String> {
        let (own, Intake { held_bytes, limit_bytes, .. }) = (self.bytes(), &*self.intake);
        if bytes <= own {
            return Ok(());
        }
        let add =
            |held: usize| held.checked_add(bytes - own).filter(|total| held == own || total <= limit_bytes);
        while let Err(held) = held_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            if !self.intake.discard_one() {
                return Err(format!(
                    "the queue is full: it holds {} of its {} (--max-queue), and this request needs {}",
                    show_size(held),
                    show_size(*limit_bytes),
                    show_size(bytes)
                ));
            }
        }
        self.bytes.store(bytes, Ordering::Relaxed);
        Ok(())
    }

    /// For memory that is in use already, whatever the limit says.
    pub(super) fn count_at_least(&self, bytes: usize) {
        let before = self.bytes.fetch_max(bytes, Ordering::Relaxed);
        self.intake.held_bytes.fetch_add(bytes.saturating_sub(before), Ordering::Relaxed);
    }

    /// From `when` on, the answer is discarded if another request needs its room.
    pub(super) fn expire(&self, when: Instant, answer: Weak<dyn Unread>) {
        let expiry = self.expiry.get_or_init(|| (when, self.intake.finished.fetch_add(1, Ordering::Relaxed)));
        self.intake.unread.lock().insert(*expiry, answer);
    }

    pub(super) fn release(&self) {
        self.intake.held_bytes.fetch_sub(self.bytes.swap(0, Ordering::Relaxed), Ordering::Relaxed);
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(expiry) = self.expiry.get() {
            self.intake.unread.lock().remove(expiry);
        }
        self.release();
    }
}
