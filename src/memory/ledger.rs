//! One device's budget, and the bytes that each model holds of it for each purpose.
//!
//! The device's allocator refuses what would pass the budget. The ledger says whose the bytes are, and so how
//! many are left for state and steps.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Purpose {
    Weights,
    /// An AOTInductor package's, which it allocates for itself.
    PackageWeights,
    State,
    KvCache,
    /// Working memory that a model keeps to itself between steps.
    Scratch,
    /// What a step needs while it runs. Models take turns, so they share these bytes.
    Working,
    Graphs,
    /// The temporaries of a language model's graphs, which the allocator counts as reserved and not as active.
    GraphScratch,
    /// Tensors that a program has made in its steps and not let go.
    Retained,
}

impl Purpose {
    const COUNT: usize = Self::Retained as usize + 1;

    /// Its label in metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Weights => "weights",
            Self::PackageWeights => "package_weights",
            Self::State => "state",
            Self::KvCache => "kv_cache",
            Self::Scratch => "scratch",
            Self::Working => "working",
            Self::Graphs => "graphs",
            Self::GraphScratch => "graph_scratch",
            Self::Retained => "retained",
        }
    }
}

/// The bytes of each version that has an account open.
type ByVersion = BTreeMap<u64, Weak<AtomicUsize>>;

#[derive(Debug)]
pub struct Ledger {
    limit_bytes: usize,
    /// Packages' weights count against a default budget, but not against one that the user has set.
    limits_packages: bool,
    totals: [AtomicUsize; Purpose::COUNT],
    accounts: Mutex<BTreeMap<(String, Purpose), ByVersion>>,
    peak_bytes: AtomicUsize,
}

impl Ledger {
    pub const fn new(limit_bytes: usize, limits_packages: bool) -> Self {
        Self {
            limit_bytes,
            limits_packages,
            totals: [const { AtomicUsize::new(0) }; Purpose::COUNT],
            accounts: Mutex::new(BTreeMap::new()),
            peak_bytes: AtomicUsize::new(0),
        }
    }

    pub fn limit_bytes(&self) -> usize {
        self.limit_bytes
    }

    pub fn limits_packages(&self) -> bool {
        self.limits_packages
    }

    /// The same for every reload of a version.
    pub fn account(&'static self, (model, version): (&str, u64), purpose: Purpose) -> Account {
        let mut accounts = self.accounts.lock();
        let versions = accounts.entry((model.to_owned(), purpose)).or_default();
        versions.retain(|_, bytes| bytes.strong_count() > 0);
        let own = versions.get(&version).and_then(Weak::upgrade).unwrap_or_default();
        versions.insert(version, Arc::downgrade(&own));
        Account { own, total: &self.totals[purpose as usize] }
    }

    /// Across all models.
    pub fn total_bytes(&self, purpose: Purpose) -> usize {
        self.totals[purpose as usize].load(Relaxed)
    }

    /// What loaded models hold of the budget.
    pub fn loaded_bytes(&self) -> usize {
        let package_bytes = if self.limits_packages { self.total_bytes(Purpose::PackageWeights) } else { 0 };
        let own =
            [Purpose::Weights, Purpose::KvCache, Purpose::Scratch].map(|purpose| self.total_bytes(purpose));
        own.iter().sum::<usize>() + package_bytes
    }

    /// Each purpose for which a model has ever had an account, with the bytes of all its versions.
    pub fn balances(&self) -> Vec<(String, Purpose, usize)> {
        let sum = |versions| open_balances(versions).map(|(_, bytes)| bytes).sum();
        let accounts = self.accounts.lock();
        accounts.iter().map(|((model, purpose), versions)| (model.clone(), *purpose, sum(versions))).collect()
    }

    /// Each account that is open, by model and version, with its bytes.
    pub fn version_balances(&self) -> Vec<(String, u64, Purpose, usize)> {
        let accounts = self.accounts.lock();
        let balances = accounts.iter().flat_map(|((model, purpose), versions)| {
            open_balances(versions).map(|(version, bytes)| (model.clone(), version, *purpose, bytes))
        });
        balances.collect()
    }

    /// Notes that `bytes` were in use at some moment, and returns the most that have been.
    pub fn note_peak(&self, bytes: usize) -> usize {
        self.peak_bytes.fetch_max(bytes, Relaxed).max(bytes)
    }

    pub fn reset_peak(&self) {
        self.peak_bytes.store(0, Relaxed);
    }
}

fn open_balances(versions: &ByVersion) -> impl Iterator<Item = (u64, usize)> {
    versions.iter().filter_map(|(&version, bytes)| Some((version, bytes.upgrade()?.load(Relaxed))))
}

/// One version's bytes for one purpose.
#[derive(Debug, Clone)]
pub struct Account {
    own: Arc<AtomicUsize>,
    total: &'static AtomicUsize,
}

impl Account {
    pub fn bytes(&self) -> usize {
        self.own.load(Relaxed)
    }

    pub fn reserve(&self, bytes: usize) -> Reservation {
        let mut reservation = Reservation { account: self.clone(), bytes: 0 };
        reservation.resize(bytes);
        reservation
    }
}

/// Holds its bytes until it is dropped.
#[derive(Debug)]
pub struct Reservation {
    account: Account,
    bytes: usize,
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn resize(&mut self, bytes: usize) {
        let change = bytes.wrapping_sub(std::mem::replace(&mut self.bytes, bytes));
        if change != 0 {
            self.account.own.fetch_add(change, Relaxed);
            self.account.total.fetch_add(change, Relaxed);
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reservations_add_up_by_model_and_purpose_until_they_are_dropped() {
        static LEDGER: Ledger = Ledger::new(100, true);
        let mut first = LEDGER.account(("a", 1), Purpose::State).reserve(10);
        let second = LEDGER.account(("a", 2), Purpose::State).reserve(5);
        let _other = LEDGER.account(("b", 1), Purpose::State).reserve(1);
        first.resize(7);
        assert_eq!(LEDGER.balances(), [("a".into(), Purpose::State, 12), ("b".into(), Purpose::State, 1)]);
        drop(second);
        let open = [("a".into(), 1, Purpose::State, 7), ("b".into(), 1, Purpose::State, 1)];
        assert_eq!(LEDGER.version_balances(), open);
        assert_eq!((LEDGER.total_bytes(Purpose::State), LEDGER.total_bytes(Purpose::Weights)), (8, 0));
    }

    #[test]
    fn a_packages_weights_count_only_against_a_default_limit() {
        static DEFAULT: Ledger = Ledger::new(100, true);
        static EXPLICIT: Ledger = Ledger::new(100, false);
        for (ledger, expected) in [(&DEFAULT, 11), (&EXPLICIT, 1)] {
            let _held = [(Purpose::PackageWeights, 10), (Purpose::Weights, 1)]
                .map(|(purpose, bytes)| ledger.account(("a", 1), purpose).reserve(bytes));
            assert_eq!(ledger.loaded_bytes(), expected);
        }
    }
}
