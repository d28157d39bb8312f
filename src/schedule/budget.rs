//! The books of who holds state: bytes across a device, and rows within a model.
//!
//! Steps run one at a time and a batch can shrink to one row. So everything that has been admitted can finish as
//! long as the state leaves free the largest step of one row that any of it needs. Those sizes are estimates, so a
//! request whose step does not fit after all is deferred until rollouts have ended.

use std::collections::BTreeMap;

use super::Rank;
use super::wait_list::{Ticket, WaitList};

/// What a request needs before its first step.
#[derive(Debug, Clone, Copy, Default)]
pub struct Demand {
    /// Rows that will hold state. A lone step outside a sequence holds none.
    pub rows: usize,
    pub state_bytes: usize,
    /// The working memory of a step of one row, on top of the state.
    pub step_bytes: usize,
    pub max_sequences: usize,
}

/// What a sequence holds, or what is wanted of sequences.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Room {
    pub rows: usize,
    pub bytes: usize,
}

impl Room {
    pub const ALL: Self = Self { rows: usize::MAX, bytes: usize::MAX };

    pub fn plus(self, other: Self) -> Self {
        Self { rows: self.rows + other.rows, bytes: self.bytes + other.bytes }
    }

    pub fn less(self, other: Self) -> Self {
        Self { rows: self.rows.saturating_sub(other.rows), bytes: self.bytes.saturating_sub(other.bytes) }
    }
}

/// Why a request must end without its answer.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Refusal {
    TimedOut,
    Stalled,
    /// Client-driven sequences hold the rows, or the bytes, that it needs.
    RowsHeld,
    BytesHeld,
    /// It needs more than there is.
    NeverRows,
    NeverBytes,
}

/// The rows and bytes that a rollout or a sequence has been given.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Grant {
    pub rows: usize,
    pub bytes: usize,
    /// Kept free for its steps, and shared with everyone else's.
    pub step_bytes: usize,
}

impl Grant {
    /// A sequence keeps its old state until the request commits, so its grant cannot shrink yet.
    pub fn widened(self, demand: &Demand) -> Self {
        Self {
            rows: self.rows.max(demand.rows),
            bytes: self.bytes.max(demand.state_bytes),
            step_bytes: self.step_bytes.max(demand.step_bytes),
        }
    }
}

/// Rollouts end by themselves, so their room is worth waiting for. Clients may keep theirs for ever.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Rollout,
    Client,
}

/// One figure for each kind of holder.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct ByHolder<T> {
    pub rollouts: T,
    pub clients: T,
}

impl<T> ByHolder<T> {
    pub fn of(&mut self, holder: Holder) -> &mut T {
        match holder {
            Holder::Rollout => &mut self.rollouts,
            Holder::Client => &mut self.clients,
        }
    }
}

/// One model's rows, which `max_sequences` bounds.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct RowCounts {
    pub held: ByHolder<usize>,
    /// Set aside for requests that now wait only for bytes.
    pub promised: usize,
}

impl RowCounts {
    pub fn total_held(&self) -> usize {
        self.held.rollouts + self.held.clients
    }

    /// True if the rows fit now, and false if they will once running rollouts have ended.
    pub fn fit(&self, demand: &Demand, own: Grant) -> Result<bool, Refusal> {
        let added = own.widened(demand).rows - own.rows;
        if demand.rows > demand.max_sequences {
            Err(Refusal::NeverRows)
        } else if added > 0 && self.held.clients + added > demand.max_sequences {
            Err(Refusal::RowsHeld)
        } else {
            Ok(added == 0 || self.total_held() + self.promised + added <= demand.max_sequences)
        }
    }
}

/// How many holders need each size of step. Zero is not counted.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct StepSizes(BTreeMap<usize, usize>);

impl StepSizes {
    pub fn exchange(&mut self, before_bytes: usize, after_bytes: usize) {
        match self.0.get_mut(&before_bytes) {
            Some(1) => _ = self.0.remove(&before_bytes),
            Some(holders) => *holders -= 1,
            None => assert_eq!(before_bytes, 0, "room for a step is given up once"),
        }
        if after_bytes > 0 {
            *self.0.entry(after_bytes).or_default() += 1;
        }
    }

    fn largest(&self) -> usize {
        self.0.last_key_value().map_or(0, |(&bytes, _)| bytes)
    }
}

/// The bytes of some grants.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct GrantedBytes {
    state: usize,
    steps: StepSizes,
}

impl GrantedBytes {
    pub fn exchange(&mut self, before: Grant, after: Grant) {
        self.state = self.state - before.bytes + after.bytes;
        if before.step_bytes != after.step_bytes {
            self.steps.exchange(before.step_bytes, after.step_bytes);
        }
    }
}

/// A device's memory for state and steps, shared by its models.
#[derive(Debug, Default)]
pub struct StateBudget {
    /// The device's budget less its weights.
    pub capacity_bytes: usize,
    /// What a load in progress will take of the capacity. New state waits for these bytes as for a rollout's.
    pub load_bytes: usize,
    pub(super) held: ByHolder<GrantedBytes>,
    /// The state of the rollouts that are deferred, which will not end unless others do.
    pub(super) deferred_bytes: usize,
    /// What steps that did not fit have turned out to need. Each claim ends with its request.
    pub(super) claims: StepSizes,
    /// The requests of every model that wait for bytes, each with the state that it would add.
    pub(super) waiting: WaitList<usize>,
    pub(super) changes: u64,
}

impl StateBudget {
    pub fn held_bytes(&self) -> usize {
        self.held.rollouts.state + self.held.clients.state
    }

    /// What the capacity could lose with everything that was admitted still able to finish.
    pub fn spare_bytes(&self) -> usize {
        self.unpromised_bytes().saturating_sub(self.load_bytes)
    }

    /// What a load may take without stopping a rollout. A load does not wait for sequences, which may never end.
    pub fn loadable_bytes(&self) -> usize {
        if self.held.rollouts.state == 0 { usize::MAX } else { self.unpromised_bytes() }
    }

    /// Counts changes to grants and to the wait list. After one, a model that has been polled may be able to go on.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// True if the bytes fit now, and false if they will once running rollouts have ended. `own` is what the
    /// request holds already.
    pub(super) fn fits(&self, demand: &Demand, own: Grant) -> Result<bool, Refusal> {
        if demand.state_bytes.saturating_add(demand.step_bytes) > self.capacity_bytes {
            return Err(Refusal::NeverBytes);
        }
        let added = own.widened(demand).bytes - own.bytes;
        let fits_beside = |state: usize, largest_step: usize| {
            let headroom = match (added, state - own.bytes) {
                // It takes nothing from the others' steps.
                (0, _) => 0,
                (_, 0) => largest_step,
                // A quarter stays free so that batches can be large. A request that is alone may use it.
                _ => largest_step.max(self.capacity_bytes / 4),
            };
            (state + added).saturating_add(headroom.max(demand.step_bytes)) <= self.capacity_bytes
        };
        let clients = &self.held.clients;
        if fits_beside(clients.state, clients.steps.largest()) {
            let load_bytes = if added > 0 { self.load_bytes } else { 0 };
            Ok(fits_beside(self.held_bytes() + load_bytes, self.largest_step()))
        } else if added == 0 && own.rows > 0 {
            // Its step has grown or the room has shrunk. A live sequence may still try, and can always be ended.
            Ok(true)
        } else {
            Err(Refusal::BytesHeld)
        }
    }

    /// Whether a request that fits may skip the wait list. It may if no number of such requests could keep the head out.
    pub(super) fn may_pass(&self, demand: &Demand, own: Grant) -> bool {
        let Some((_, &wanted_bytes)) = self.waiting.head() else { return true };
        let left_bytes = self.capacity_bytes.saturating_sub(self.held.clients.state + wanted_bytes);
        demand.state_bytes <= own.bytes && demand.step_bytes <= own.step_bytes.max(left_bytes)
    }

    /// The free bytes needed by a step that lacked `shortfall_bytes`, or `None` if waiting for other rollouts cannot
    /// help. `own_bytes` is the state of its own rollout.
    pub(super) fn claim_for(&self, own_bytes: usize, shortfall_bytes: usize) -> Option<usize> {
        let others_bytes = self.held.rollouts.state - own_bytes;
        (others_bytes >= shortfall_bytes && others_bytes > self.deferred_bytes)
            .then(|| self.capacity_bytes.saturating_sub(self.held_bytes()) + shortfall_bytes.max(1))
    }

    /// Whether a deferred request's step now has its room, or there is no running rollout left to wait for.
    pub(super) fn ends_deferral(&self, claimed_bytes: usize) -> bool {
        self.held_bytes() + claimed_bytes <= self.capacity_bytes
            || self.held.rollouts.state == self.deferred_bytes
    }

    pub(super) fn exchange_claim(&mut self, before_bytes: usize, after_bytes: usize) {
        if before_bytes != after_bytes {
            self.claims.exchange(before_bytes, after_bytes);
            self.changes += 1;
        }
    }

    pub(super) fn join(&mut self, rank: Rank, demand: &Demand, own: Grant) -> Ticket {
        self.waiting.join(rank, own.widened(demand).bytes - own.bytes)
    }

    pub(super) fn leave(&mut self, ticket: Ticket) {
        self.waiting.leave(ticket);
        self.changes += 1;
    }

    pub(super) fn exchange(&mut self, holder: Holder, before: Grant, after: Grant) {
        if before != after {
            self.held.of(holder).exchange(before, after);
            self.changes += 1;
        }
    }

    pub(super) fn has_room_for_every_step(&self) -> bool {
        self.held_bytes() + self.largest_step() <= self.capacity_bytes
    }

    fn unpromised_bytes(&self) -> usize {
        self.capacity_bytes.saturating_sub(self.held_bytes() + self.largest_step())
    }

    fn largest_step(&self) -> usize {
        self.held.rollouts.steps.largest().max(self.held.clients.steps.largest()).max(self.claims.largest())
    }
}

/// What the schedulers of a device say that they hold, for checking its budget.
#[cfg(test)]
#[derive(Default)]
pub struct Recount {
    pub(super) held: ByHolder<GrantedBytes>,
    pub(super) deferred_bytes: usize,
    pub(super) claims: StepSizes,
    pub(super) tickets: std::collections::BTreeSet<Ticket>,
}

#[cfg(test)]
impl StateBudget {
    pub fn audit(&self, Recount { held, deferred_bytes, claims, tickets }: Recount) {
        assert_eq!((&self.held, self.deferred_bytes), (&held, deferred_bytes));
        assert_eq!((&self.claims, self.waiting.tickets()), (&claims, tickets));
        // A live sequence is left out: its step may have outgrown the room, and it may still try.
        assert!(self.held_bytes() + held.rollouts.steps.largest() <= self.capacity_bytes, "no room to step");
    }
}
