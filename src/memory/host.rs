//! The budget for host memory outside tensors: messages, answers, streams, tokenizing and records.
//!
//! It is what the process's limit leaves beside its base and its tensors. An eighth is set aside for small
//! reservations, so that they go on whatever large ones hold. The rest is the general share. A large
//! reservation that finds it full waits in line, and nobody may take the room that the first in line needs.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::api::Error;
use crate::api::units::show_size;

/// Covers a streamed request with small tensors, and all of its unread answer.
const SMALL_BYTES: usize = 512 << 10;
const SMALL_SHARE_DIVISOR: usize = 8;
/// The heap keeps freed pages for a while. Less than this is not worth a purge.
const LEAST_PURGE_BYTES: usize = 8 << 20;
/// The base grows when a model loads.
const MEASURE_INTERVAL: Duration = Duration::from_secs(10);
/// A waiter that has not asked for this long is no longer being polled, and loses its claim.
const CLAIM_LIFETIME: Duration = Duration::from_secs(1);
const UNLIMITED_BYTES: usize = usize::MAX / 4;

/// Holds memory that it gives up when others need it, such as answers that nobody reads.
pub trait Reclaim: Send + Sync {
    /// False when it has nothing to give.
    fn reclaim(&self) -> bool;
}

/// Purges the heap, and gives the budget's size. It is told how much of the process the budget holds.
type Measure = Box<dyn Fn(usize) -> usize + Send + Sync>;

pub struct HostBudget {
    limit_bytes: AtomicUsize,
    small_bytes: AtomicUsize,
    general_bytes: AtomicUsize,
    /// Released since the last purge, and so perhaps still resident.
    freed_bytes: AtomicUsize,
    measure: OnceLock<Measure>,
    measured_at: Mutex<Option<Instant>>,
    waiters: Mutex<Waiters>,
    reclaimers: Mutex<Vec<Weak<dyn Reclaim>>>,
}

#[derive(Default)]
struct Waiters {
    claims: BTreeMap<u64, Claim>,
    joined: u64,
}

struct Claim {
    held_bytes: usize,
    lacking_bytes: usize,
    asked: Instant,
    /// When it joined, or when one that had joined before it last got its room.
    advanced: Instant,
}

/// The number of the one waiter that may already hold much. It goes first, since the others wait for that too.
const FRONT: u64 = 0;

impl HostBudget {
    /// It has no limit until [`Self::set_limit`].
    pub fn new() -> Arc<Self> {
        Arc::new(Self {
            limit_bytes: UNLIMITED_BYTES.into(),
            small_bytes: 0.into(),
            general_bytes: 0.into(),
            freed_bytes: 0.into(),
            measure: OnceLock::new(),
            measured_at: Mutex::default(),
            waiters: Mutex::default(),
            reclaimers: Mutex::default(),
        })
    }

    pub fn set_limit(&self, measure: impl Fn(usize) -> usize + Send + Sync + 'static) {
        self.limit_bytes.store(measure(0).min(UNLIMITED_BYTES), Relaxed);
        _ = self.measure.set(Box::new(measure));
    }

    pub fn add_reclaimer(&self, reclaimer: Weak<dyn Reclaim>) {
        self.reclaimers.lock().push(reclaimer);
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes.load(Relaxed)
    }

    /// The most that one reservation can have.
    pub fn largest_bytes(&self) -> usize {
        self.limit_bytes() - self.limit_bytes() / SMALL_SHARE_DIVISOR
    }

    /// The size of a budget in which one reservation can have `bytes`.
    pub const fn limit_for(bytes: usize) -> usize {
        bytes.div_ceil(SMALL_SHARE_DIVISOR - 1) * SMALL_SHARE_DIVISOR
    }

    pub fn held_bytes(&self) -> usize {
        self.small_bytes.load(Relaxed) + self.general_bytes.load(Relaxed)
    }

    pub fn empty(self: &Arc<Self>) -> HostReservation {
        HostReservation { budget: self.clone(), small_bytes: 0.into(), general_bytes: 0.into() }
    }

    /// For memory that is in use already, whatever the limit says.
    pub fn count(self: &Arc<Self>, bytes: usize) -> HostReservation {
        let reservation = self.empty();
        reservation.resize(bytes);
        reservation
    }

    /// For what may be held indefinitely, such as an open stream. It leaves requests half of the small share.
    pub fn reserve_lasting(self: &Arc<Self>, bytes: usize) -> Result<HostReservation, Error> {
        let reservation = self.empty();
        if !reservation.take_small(bytes, self.limit_bytes() / SMALL_SHARE_DIVISOR / 2) {
            reservation.grow_general(bytes, 0, None)?;
        }
        Ok(reservation)
    }

    /// Makes sure that the pages of what was released do not stay beside `bytes` of new ones.
    fn purge_for(&self, bytes: usize) {
        let Some(measure) = self.measure.get() else { return };
        let freed = self.freed_bytes.load(Relaxed);
        let is_tight = freed >= LEAST_PURGE_BYTES && self.held_bytes() + freed + bytes > self.limit_bytes();
        if !is_tight && bytes <= SMALL_BYTES {
            return;
        }
        let mut measured_at = self.measured_at.lock();
        if is_tight || measured_at.is_none_or(|when| when.elapsed() >= MEASURE_INTERVAL) {
            self.freed_bytes.store(0, Relaxed);
            let held = self.held_bytes();
            let limit = measure(held).min(UNLIMITED_BYTES);
            // What is reserved may not have been written yet, which makes the base look smaller than it is.
            if held <= LEAST_PURGE_BYTES || limit < self.limit_bytes() {
                self.limit_bytes.store(limit, Relaxed);
            }
            *measured_at = Some(Instant::now());
        }
    }

    fn reclaim(&self) -> bool {
        let reclaimers: Vec<_> = self.reclaimers.lock().iter().filter_map(Weak::upgrade).collect();
        reclaimers.iter().any(|reclaimer| reclaimer.reclaim())
    }

    fn too_large(&self, bytes: usize) -> Error {
        Error::TooLarge(format!(
            "it needs {} of host memory, and the memory limit leaves {} beside --memory and the server itself; \
             send or ask for less at once, lower --memory, or raise the limit",
            show_size(bytes),
            show_size(self.largest_bytes())
        ))
    }

    fn full(&self, bytes: usize) -> Error {
        Error::Unavailable(format!(
            "host memory is full: it needs {}, and others hold or wait for the {} that the memory limit leaves \
             beside --memory and the server itself",
            show_size(bytes),
            show_size(self.largest_bytes())
        ))
    }
}

/// Holds its bytes until dropped. One thread at a time may grow it.
pub struct HostReservation {
    budget: Arc<HostBudget>,
    small_bytes: AtomicUsize,
    general_bytes: AtomicUsize,
}

impl HostReservation {
    pub fn bytes(&self) -> usize {
        self.small_bytes.load(Relaxed) + self.general_bytes.load(Relaxed)
    }

    /// The error is `TooLarge` if it can never fit, and otherwise `Unavailable`.
    pub fn grow_to(&self, bytes: usize) -> Result<(), Error> {
        self.grow_with_ticket(bytes, 0, None)
    }

    /// The same, from a place in line if it has one. It also wants `spare_bytes` free, as far as they can be.
    pub fn grow_with_ticket(
        &self,
        bytes: usize,
        spare_bytes: usize,
        ticket: Option<&WaitTicket>,
    ) -> Result<(), Error> {
        let more = bytes.saturating_sub(self.bytes());
        let small_share = self.budget.limit_bytes() / SMALL_SHARE_DIVISOR;
        if more == 0 || bytes <= SMALL_BYTES && self.take_small(more, small_share) {
            return Ok(());
        }
        self.grow_general(bytes, spare_bytes, ticket)
    }

    /// Sets it to what is in use, whatever the limit says.
    pub fn resize(&self, bytes: usize) {
        let (budget, own) = (&*self.budget, self.bytes());
        if bytes > own {
            let small_share = budget.limit_bytes() / SMALL_SHARE_DIVISOR;
            if bytes > SMALL_BYTES || !self.take_small(bytes - own, small_share) {
                budget.general_bytes.fetch_add(bytes - own, Relaxed);
                self.general_bytes.fetch_add(bytes - own, Relaxed);
            }
            return;
        }
        let give = |own: &AtomicUsize, total: &AtomicUsize, most: usize| {
            let less = |held: usize| (held.min(most) > 0).then(|| held.saturating_sub(most));
            let Ok(held) = own.try_update(Relaxed, Relaxed, less) else { return 0 };
            total.fetch_sub(held.min(most), Relaxed);
            held.min(most)
        };
        let freed = give(&self.general_bytes, &budget.general_bytes, own - bytes);
        if freed > 0 {
            budget.freed_bytes.fetch_add(freed, Relaxed);
        }
        give(&self.small_bytes, &budget.small_bytes, own - bytes - freed);
    }

    /// A place in line for growing to `bytes`. Small reservations get none, since refusing them loses little.
    /// Nor does a second one that holds much already: the two could wait for each other.
    pub fn join_waiters(&self, bytes: usize) -> Option<WaitTicket> {
        let mut waiters = self.budget.waiters.lock();
        waiters.joined += 1;
        let number = if self.bytes() > SMALL_BYTES { FRONT } else { waiters.joined };
        if bytes <= SMALL_BYTES || waiters.claims.contains_key(&number) {
            return None;
        }
        let (held_bytes, now) = (self.bytes(), Instant::now());
        let lacking_bytes = bytes.saturating_sub(held_bytes);
        waiters.claims.insert(number, Claim { held_bytes, lacking_bytes, asked: now, advanced: now });
        Some(WaitTicket { budget: self.budget.clone(), number })
    }

    /// Whether it could grow to `bytes` only once the front of the line had gone, and that only once it had.
    pub fn would_deadlock(&self, bytes: usize) -> bool {
        let largest = self.budget.largest_bytes();
        self.budget
            .waiters
            .lock()
            .claims
            .get(&FRONT)
            .is_some_and(|front| front.held_bytes + (self.bytes() + front.lacking_bytes).min(bytes) > largest)
    }

    fn take_small(&self, more: usize, limit_bytes: usize) -> bool {
        let add = |held: usize| held.checked_add(more).filter(|&held| held <= limit_bytes);
        let is_taken = self.budget.small_bytes.try_update(Relaxed, Relaxed, add).is_ok();
        if is_taken {
            self.small_bytes.fetch_add(more, Relaxed);
        }
        is_taken
    }

    fn grow_general(
        &self,
        bytes: usize,
        spare_bytes: usize,
        ticket: Option<&WaitTicket>,
    ) -> Result<(), Error> {
        let (budget, more) = (&*self.budget, bytes.saturating_sub(self.bytes()));
        if bytes <= budget.largest_bytes() {
            budget.purge_for(more);
        }
        let largest = budget.largest_bytes();
        let slack = largest.checked_sub(bytes).ok_or_else(|| budget.too_large(bytes))?;
        let needed = more + spare_bytes.min(slack / 2);
        let claimed = {
            let (mut waiters, now) = (budget.waiters.lock(), Instant::now());
            if let Some(claim) = ticket.and_then(|ticket| waiters.claims.get_mut(&ticket.number)) {
                (claim.lacking_bytes, claim.asked) = (needed, now);
            }
            // One that holds much came before all who wait, and frees it soonest by going on.
            let own_number = ticket.map_or(u64::MAX, |ticket| ticket.number);
            let mut ahead =
                waiters.claims.range(..if self.bytes() > SMALL_BYTES { FRONT } else { own_number });
            let first = ahead.find(|(_, claim)| now - claim.asked < CLAIM_LIFETIME);
            first.map_or(0, |(_, claim)| claim.lacking_bytes)
        };
        let add = |held: usize| (held + needed + claimed <= largest).then_some(held + more);
        let take = || budget.general_bytes.try_update(Relaxed, Relaxed, add).is_ok();
        if !(take() || budget.reclaim() && take()) {
            return Err(budget.full(bytes));
        }
        self.general_bytes.fetch_add(more, Relaxed);
        // The front can be taken again and again, so that is no progress for the others.
        if let Some(ticket) = ticket.filter(|ticket| ticket.number != FRONT) {
            let now = Instant::now();
            budget
                .waiters
                .lock()
                .claims
                .range_mut(ticket.number..)
                .for_each(|(_, claim)| claim.advanced = now);
        }
        Ok(())
    }
}

impl Drop for HostReservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

/// A place in line, which is given up when dropped.
pub struct WaitTicket {
    budget: Arc<HostBudget>,
    number: u64,
}

impl WaitTicket {
    /// Since when the line ahead of it has stood still.
    pub fn advanced(&self) -> Instant {
        self.budget.waiters.lock().claims[&self.number].advanced
    }
}

impl Drop for WaitTicket {
    fn drop(&mut self) {
        self.budget.waiters.lock().claims.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// Its general share is 70 MiB.
    fn budget() -> Arc<HostBudget> {
        let budget = HostBudget::new();
        budget.set_limit(|_| 80 * MIB);
        budget
    }

    fn reserve(budget: &Arc<HostBudget>, bytes: usize) -> Result<HostReservation, Error> {
        let reservation = budget.empty();
        reservation.grow_to(bytes).map(|()| reservation)
    }

    #[test]
    fn small_reservations_go_on_beside_the_largest() {
        let budget = budget();
        assert!(matches!(reserve(&budget, 70 * MIB + 1), Err(Error::TooLarge(_))));
        let large = reserve(&budget, 70 * MIB).unwrap();
        assert!(matches!(reserve(&budget, MIB), Err(Error::Unavailable(_))));
        let small: Vec<_> = std::iter::from_fn(|| reserve(&budget, MIB / 4).ok()).collect();
        assert_eq!((small.len(), budget.held_bytes()), (40, 80 * MIB));
        drop((large, small));
        assert_eq!(budget.held_bytes(), 0);
    }

    #[test]
    fn the_first_in_line_gets_the_room_that_others_free() {
        let budget = budget();
        let mut others: Vec<_> = std::iter::from_fn(|| reserve(&budget, 10 * MIB).ok()).collect();
        let large = budget.empty();
        let ticket = large.join_waiters(60 * MIB).unwrap();
        while large.grow_with_ticket(60 * MIB, 0, Some(&ticket)).is_err() {
            others.pop();
            assert!(reserve(&budget, 10 * MIB).is_err());
        }
        assert_eq!(others.len(), 1);
    }

    #[test]
    fn only_one_that_holds_much_may_wait_for_more() {
        let budget = budget();
        let [first, second] = [(); 2].map(|()| reserve(&budget, 30 * MIB).unwrap());
        let _earlier = budget.empty().join_waiters(70 * MIB).unwrap();
        let ticket = first.join_waiters(60 * MIB).unwrap();
        assert!(second.join_waiters(60 * MIB).is_none());
        drop(second);
        assert_eq!(first.grow_with_ticket(60 * MIB, 0, Some(&ticket)), Ok(()));
    }

    #[test]
    fn two_holders_deadlock_only_if_each_is_in_the_others_way() {
        let budget = budget();
        let [first, second] = [(); 2].map(|()| reserve(&budget, 20 * MIB).unwrap());
        assert!(!second.would_deadlock(60 * MIB));
        let ticket = first.join_waiters(51 * MIB).unwrap();
        assert!(second.would_deadlock(51 * MIB) && !second.would_deadlock(50 * MIB));
        drop(ticket);
        let _ticket = first.join_waiters(50 * MIB).unwrap();
        assert!(!second.would_deadlock(51 * MIB));
    }

    #[test]
    fn a_waiter_advances_only_when_one_ahead_of_it_gets_its_room() {
        let budget = budget();
        let waiters = [(); 3].map(|()| budget.empty());
        let tickets = waiters.each_ref().map(|waiter| waiter.join_waiters(10 * MIB).unwrap());
        let joined = tickets.each_ref().map(WaitTicket::advanced);
        std::thread::sleep(Duration::from_millis(1));
        waiters[1].grow_with_ticket(10 * MIB, 0, Some(&tickets[1])).unwrap();
        assert!(tickets[0].advanced() == joined[0] && tickets[2].advanced() > joined[2]);
    }

    #[test]
    fn freed_pages_are_purged_before_new_ones_would_pass_the_limit() {
        let (budget, purges) = (HostBudget::new(), Arc::new(AtomicUsize::new(0)));
        let counter = purges.clone();
        budget.set_limit(move |_| (counter.fetch_add(1, Relaxed), 80 * MIB).1);
        drop(reserve(&budget, 30 * MIB));
        let before = purges.load(Relaxed);
        drop(reserve(&budget, 30 * MIB));
        assert_eq!(purges.load(Relaxed), before);
        drop(reserve(&budget, 30 * MIB));
        assert_eq!(purges.load(Relaxed), before + 1);
    }
}
