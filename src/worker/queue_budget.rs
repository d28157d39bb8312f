//! A cap inside the host budget: on accepted requests and their answers, or on large messages in transit.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock, Weak};
use std::time::Instant;

use parking_lot::Mutex;

use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::memory::{HostBudget, HostReservation, Reclaim};

/// A request's own bookkeeping, so that tiny requests are bounded too.
const REQUEST_OVERHEAD_BYTES: usize = 4096;

/// A request that holds more than this share of the queue is large.
///
/// Any other must find the share free, however small it is, or a queue that is kept full would take small
/// requests as fast as room appeared. Neither kind can shut the other out: a large one gets in if it is the
/// only one, and the others can always have this share between them.
const SHARE_DIVISOR: usize = 4;
/// For refusals on their way to the worker. It is enough for several hundred.
const REFUSALS_BYTES: usize = 4 << 20;

/// Something that holds room only because its client is slow.
pub(super) trait Discardable: Send + Sync {
    /// It may instead ask for a later expiry.
    fn discard(self: Arc<Self>);
}

/// When an unread answer may be discarded, and a number that keeps equal times apart.
type Expiry = (Instant, u64);

pub struct QueueBudget {
    held_bytes: AtomicUsize,
    /// The part of `held_bytes` that large permits hold. It changes under its lock, as they do.
    large_bytes: Mutex<usize>,
    limit_bytes: usize,
    host: Arc<HostBudget>,
    refusals: OnceLock<Arc<QueueBudget>>,
    /// The transport never polls a stream whose client has stopped reading, so nothing else would free these.
    unread: Mutex<BTreeMap<Expiry, Weak<dyn Discardable>>>,
    expiries: AtomicU64,
}

/// A permit that its holder may lose by stalling.
pub type Lease = Arc<dyn Send + Sync>;

/// Holds its bytes until dropped.
pub struct Permit {
    budget: Arc<QueueBudget>,
    bytes: AtomicUsize,
    /// The part of `bytes` that is not for the answer.
    request_bytes: usize,
    memory: HostReservation,
    expiry: Mutex<Option<Expiry>>,
}

impl QueueBudget {
    /// In a host budget of its own.
    pub fn new(limit_bytes: usize) -> Arc<Self> {
        Self::within(&HostBudget::new(), limit_bytes)
    }

    pub fn within(host: &Arc<HostBudget>, limit_bytes: usize) -> Arc<Self> {
        let (held_bytes, large_bytes, refusals, unread, expiries) = Default::default();
        let budget = Arc::new(Self {
            held_bytes,
            large_bytes,
            limit_bytes,
            host: host.clone(),
            refusals,
            unread,
            expiries,
        });
        host.add_reclaimer(Arc::<Self>::downgrade(&budget));
        budget
    }

    pub fn host(&self) -> &Arc<HostBudget> {
        &self.host
    }

    /// What a request that holds `bytes` is charged.
    pub fn charge_for(bytes: usize) -> usize {
        bytes.saturating_add(REQUEST_OVERHEAD_BYTES)
    }

    pub fn admit(self: &Arc<Self>, bytes: usize) -> Result<Permit> {
        self.admit_in(self.host.empty(), bytes, 0)
    }

    /// Admits a request that has brought its `memory`. Of its `bytes`, `input_bytes` are not for its answer.
    pub fn admit_in(
        self: &Arc<Self>,
        memory: HostReservation,
        bytes: usize,
        input_bytes: usize,
    ) -> Result<Permit> {
        let bytes = Self::charge_for(bytes);
        memory.grow_to(bytes)?;
        memory.resize(bytes);
        let permit = self.empty_permit(memory, input_bytes);
        permit.grow(bytes, self.share_bytes()).map_err(Error::Unavailable)?;
        Ok(permit)
    }

    /// As [`Self::admit`], for memory that the caller reserves from the host budget itself.
    pub fn admit_reserved(self: &Arc<Self>, bytes: usize) -> Result<Permit> {
        let permit = self.empty_permit(self.host.empty(), 0);
        permit.grow(Self::charge_for(bytes), self.share_bytes()).map_err(Error::Unavailable)?;
        Ok(permit)
    }

    /// Room for a request that carries nothing but its refusal, however full the queue is.
    pub fn admit_refusal(&self) -> Result<Permit> {
        self.refusals.get_or_init(|| Self::new(REFUSALS_BYTES)).admit(0)
    }

    /// Needs only `bytes` free, or to be alone. It is for memory that the host budget covers already.
    pub fn take(self: &Arc<Self>, bytes: usize) -> Option<Permit> {
        let fits = |held: usize| held == 0 || bytes <= self.limit_bytes.saturating_sub(held);
        let permit = self.empty_permit(self.host.empty(), 0);
        permit.set_if(bytes, |held, _| fits(held)).ok().map(|()| permit)
    }

    /// For memory that is in use already, whatever the limits say.
    pub fn count(self: &Arc<Self>, bytes: usize) -> Permit {
        let permit = self.empty_permit(self.host.empty(), 0);
        permit.settle(bytes);
        permit
    }

    pub fn held_bytes(&self) -> usize {
        self.held_bytes.load(Ordering::Relaxed)
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    fn share_bytes(&self) -> usize {
        self.limit_bytes / SHARE_DIVISOR
    }

    fn empty_permit(self: &Arc<Self>, memory: HostReservation, request_bytes: usize) -> Permit {
        Permit {
            budget: self.clone(),
            bytes: AtomicUsize::new(0),
            request_bytes,
            memory,
            expiry: Mutex::new(None),
        }
    }
}

impl Reclaim for QueueBudget {
    /// Discards one unread answer that has expired.
    fn reclaim(&self) -> bool {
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
    pub fn revocable(self, when: Instant, revoke: impl Fn() + Send + Sync + 'static) -> Lease {
        let revocable = Arc::new(Revocable { permit: self, revoke });
        revocable.permit.expire(when, Arc::<Revocable<_>>::downgrade(&revocable));
        revocable
    }

    /// Covers an answer of `bytes` beside the request.
    pub fn cover_answer(&self, bytes: usize) -> Result<()> {
        let bytes = bytes.saturating_add(self.request_bytes);
        self.memory.grow_to(bytes)?;
        self.grow(bytes, 0).map_err(Error::Unavailable)
    }

    /// The only large request may have any size, since `--max-message` and the host budget have bounded it.
    fn grow(&self, bytes: usize, least_free_bytes: usize) -> Result<(), String> {
        let (own, limit_bytes, share) = (self.bytes(), self.budget.limit_bytes, self.budget.share_bytes());
        if bytes <= own {
            return Ok(());
        }
        let needed = (bytes - own).max(least_free_bytes);
        let fits = |held: usize, other_large_bytes: &dyn Fn() -> usize| {
            needed <= limit_bytes.saturating_sub(held)
                || if bytes > share {
                    other_large_bytes() == 0
                } else {
                    held.saturating_sub(other_large_bytes()) + (bytes - own) <= share
                }
        };
        self.set_if(bytes, fits).map_err(|held| {
            format!(
                "the queue is full: it holds {} of its {} (--max-queue), and this request needs {} free",
                show_size(held),
                show_size(limit_bytes),
                show_size(needed)
            )
        })
    }

    /// Holds `bytes` if `fits` agrees, given what all permits hold and what other large ones do. Unread answers
    /// that have expired make way. The error is what all hold.
    fn set_if(&self, bytes: usize, fits: impl Fn(usize, &dyn Fn() -> usize) -> bool) -> Result<(), usize> {
        let budget = &*self.budget;
        let large_part = |bytes: usize| if bytes > budget.share_bytes() { bytes } else { 0 };
        loop {
            // A small permit takes no lock unless the queue is full.
            let mut large = (large_part(bytes.max(self.bytes())) > 0).then(|| budget.large_bytes.lock());
            let own = self.bytes.swap(0, Ordering::Relaxed);
            let other_large_bytes = || match &large {
                Some(large) => **large - large_part(own),
                None => *budget.large_bytes.lock(),
            };
            let change =
                |held: usize| (held - own).checked_add(bytes).filter(|_| fits(held, &other_large_bytes));
            let outcome = budget.held_bytes.try_update(Ordering::Relaxed, Ordering::Relaxed, change);
            let now = if outcome.is_ok() { bytes } else { own };
            self.bytes.fetch_add(now, Ordering::Relaxed);
            if let Some(mut large) = large.take() {
                *large = *large - large_part(own) + large_part(now);
            }
            match outcome {
                Err(_) if budget.reclaim() => {}
                outcome => return outcome.map(drop),
            }
        }
    }

    /// Holds just the `bytes` that are in use, whatever the limits say.
    pub(super) fn settle(&self, bytes: usize) {
        _ = self.set_if(bytes, |_, _| true);
        self.memory.resize(bytes);
    }

    /// From `when` on, the answer is discarded if another request needs its room.
    pub(super) fn expire(&self, when: Instant, answer: Weak<dyn Discardable>) {
        let expiry = (when, self.budget.expiries.fetch_add(1, Ordering::Relaxed));
        *self.expiry.lock() = Some(expiry);
        self.budget.unread.lock().insert(expiry, answer);
    }

    pub(super) fn release(&self) {
        if self.bytes() > 0 {
            self.settle(0);
        }
    }
}

struct Revocable<F> {
    permit: Permit,
    revoke: F,
}

impl<F: Fn() + Send + Sync> Discardable for Revocable<F> {
    fn discard(self: Arc<Self>) {
        (self.revoke)();
        self.permit.release();
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        if let Some(expiry) = self.expiry.get_mut() {
            self.budget.unread.lock().remove(expiry);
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
        let budget = QueueBudget::new(1 << 20);
        let mut accepted = VecDeque::new();
        for _ in 0..1000 {
            accepted.extend(std::iter::from_fn(|| budget.admit(0).ok()));
            accepted.pop_front();
            let large = budget.admit(200 << 10).unwrap();
            assert!(budget.admit(0).is_err() && budget.held_bytes() <= budget.limit_bytes());
            drop(large);
        }
    }

    #[test]
    fn one_large_request_and_small_ones_never_shut_each_other_out() {
        let budget = QueueBudget::new(1 << 20);
        let fill = || std::iter::from_fn(|| budget.admit(0).ok()).collect::<Vec<_>>();
        let small = fill();
        let large = budget.admit(5 << 20).unwrap();
        assert!(budget.admit(300 << 10).is_err());
        drop(small);
        assert_eq!(fill().len() * REQUEST_OVERHEAD_BYTES, 256 << 10);
        drop(large);
        assert_eq!((budget.held_bytes(), *budget.large_bytes.lock(), budget.host.held_bytes()), (0, 0, 0));
    }
}
