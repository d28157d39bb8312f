//! An order of waiting in which priorities count, but can't starve anyone.

use std::collections::{BTreeMap, BTreeSet};

use super::Rank;

/// Once this many have left ahead of the one that has waited longest, that one is next.
pub(super) const MOST_PASSES: u32 = 8;

/// Counts arrivals in one list.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

#[derive(Debug)]
pub(super) struct WaitList<T> {
    by_arrival: BTreeMap<Ticket, (Rank, T)>,
    by_rank: BTreeSet<(Rank, Ticket)>,
    arrivals: u64,
    /// How many have left since the oldest became the oldest.
    passes: u32,
}

impl<T> Default for WaitList<T> {
    fn default() -> Self {
        Self { by_arrival: BTreeMap::new(), by_rank: BTreeSet::new(), arrivals: 0, passes: 0 }
    }
}

impl<T> WaitList<T> {
    pub fn join(&mut self, rank: Rank, item: T) -> Ticket {
        self.arrivals += 1;
        let ticket = Ticket(self.arrivals);
        self.by_arrival.insert(ticket, (rank, item));
        self.by_rank.insert((rank, ticket));
        ticket
    }

    pub fn leave(&mut self, ticket: Ticket) {
        let is_oldest = self.by_arrival.keys().next() == Some(&ticket);
        self.passes = if is_oldest { 0 } else { self.passes.saturating_add(1) };
        let (rank, _) = self.by_arrival.remove(&ticket).expect("a ticket leaves once");
        self.by_rank.remove(&(rank, ticket));
    }

    /// The only one that may be served: letting small requests past it would starve a large one.
    pub fn head(&self) -> Option<(Ticket, &T)> {
        let ticket = match self.passes {
            MOST_PASSES.. => *self.by_arrival.keys().next()?,
            _ => self.by_rank.first()?.1,
        };
        Some((ticket, &self.by_arrival[&ticket].1))
    }

    pub fn is_empty(&self) -> bool {
        self.by_arrival.is_empty()
    }

    #[cfg(test)]
    pub fn tickets(&self) -> BTreeSet<Ticket> {
        assert_eq!(self.by_arrival.len(), self.by_rank.len());
        self.by_arrival.keys().copied().collect()
    }
}
