//! The bound on host memory held for accepted requests and their answers, or for large messages in transit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use crate::api::units::show_size;
use crate::api::{Error, Result};

/// A request's own bookkeeping, so that tiny requests are bounded too.
const REQUEST_OVERHEAD_BYTES: usize = 4096;

/// A new request must find this share of the queue free, however small it is. Otherwise a queue that is kept
/// full would take small requests as fast as room appeared, and never a large one.
const HEADROOM_DIVISOR: usize = 4;

/// Something that holds room only because its client is slow.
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
    expiries: AtomicU64,
}

/// Holds its bytes until dropped.
pub struct Permit {
    intake: Arc<Intake>,
    bytes: AtomicUsize,
    expiry: OnceLock<Expiry>,
}

impl Intake {
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        let (held_bytes, unread, expiries) = Default::default();
        Arc::new(Self { held_bytes, limit_bytes, unread, expiries })
    }

    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Permit> {
        let (permit, bytes) = (self.empty_permit(), bytes.saturating_add(REQUEST_OVERHEAD_BYTES));
        permit.grow(bytes, self.limit_bytes / HEADROOM_DIVISOR).map_err(Error::Unavailable)?;
        Ok(permit)
    }

    /// Needs only `bytes` free.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Permit> {
        Some(self.empty_permit()).filter(|permit| permit.grow_to(bytes).is_ok())
    }

    /// For memory that is in use already, whatever the limit says.
    pub fn count(self: &Arc<Self>, bytes: usize) -> Permit {
        let permit = self.empty_permit();
        permit.count_at_least(bytes);
        permit
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    fn empty_permit(self: &Arc<Self>) -> Permit {
        Permit { intake: self.clone(), bytes: AtomicUsize::new(0), expiry: OnceLock::new() }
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

    /// Holds its bytes until the result is dropped. From `when` on, a request that needs them calls `revoke`,
    /// which must free them.
    pub fn revocable(self, when: Instant, revoke: impl Fn() + Send + Sync + 'static) -> Arc<dyn Send + Sync> {
        let revocable = Arc::new(Revocable { permit: self, revoke });
        revocable.permit.expire(when, Arc::<Revocable<_>>::downgrade(&revocable));
        revocable
    }

    pub(super) fn grow_to(&self, bytes: usize) -> Result<(), String> {
        self.grow(bytes, 0)
    }

    /// A request that is alone may have any size, since `--max-message` has bounded it already.
    fn grow(&self, bytes: usize, least_free_bytes: usize) -> Result<(), String> {
        let (own, Intake { held_bytes, limit_bytes, .. }) = (self.bytes(), &*self.intake);
        if bytes <= own {
            return Ok(());
        }
        let needed = (bytes - own).max(least_free_bytes);
        let add = |held: usize| {
            held.checked_add(bytes - own)
                .filter(|_| held == own || needed <= limit_bytes.saturating_sub(held))
        };
        while let Err(held) = held_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, add) {
            if !self.intake.discard_one() {
                return Err(format!(
                    "the queue is full: it holds {} of its {} (--max-queue), and this request needs {} free",
                    show_size(held),
                    show_size(*limit_bytes),
                    show_size(needed)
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
        let expiry = self.expiry.get_or_init(|| (when, self.intake.expiries.fetch_add(1, Ordering::Relaxed)));
        self.intake.unread.lock().insert(*expiry, answer);
    }

    pub(super) fn release(&self) {
        self.intake.held_bytes.fetch_sub(self.bytes.swap(0, Ordering::Relaxed), Ordering::Relaxed);
    }
}

struct Revocable<F> {
    permit: Permit,
    revoke: F,
}

impl<F: Fn() + Send + Sync> Unread for Revocable<F> {
    fn discard(&self) {
        (self.revoke)();
        self.permit.release();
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

#[cfg(test)]
mod tests {
    use std::collections::VecDeque;

    use super::*;

    #[test]
    fn a_queue_that_is_kept_full_takes_a_large_request_as_soon_as_a_small_one() {
        let intake = Intake::new(1 << 20);
        let mut accepted = VecDeque::new();
        for _ in 0..1000 {
            accepted.extend(std::iter::from_fn(|| intake.admit(0).ok()));
            accepted.pop_front();
            let large = intake.admit(200 << 10).unwrap();
            assert!(intake.admit(0).is_err() && intake.held_bytes() <= intake.limit_bytes());
            drop(large);
        }
    }
}
