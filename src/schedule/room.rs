//! The books of who holds state: bytes across a device, and rows within a model.

use std::ops::{AddAssign, SubAssign};

use super::Refusal;

/// What a request needs before its first step.
#[derive(Debug, Clone, Copy, Default)]
pub struct Demand {
    /// Rows that will hold state. A lone step outside a sequence holds none.
    pub rows: usize,
    pub state_bytes: usize,
    /// What a step of one row needs on top of the state.
    pub step_bytes: usize,
    pub max_sequences: usize,
}

/// Room that is held.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Seat {
    pub rows: usize,
    pub bytes: usize,
}

impl AddAssign for Seat {
    fn add_assign(&mut self, other: Self) {
        self.rows += other.rows;
        self.bytes += other.bytes;
    }
}

impl SubAssign for Seat {
    fn sub_assign(&mut self, other: Self) {
        self.rows -= other.rows;
        self.bytes -= other.bytes;
    }
}

/// Rollouts end by themselves, so their room is worth waiting for. Clients may keep theirs for ever.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    Rollout,
    Client,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Ledger {
    pub rollouts: Seat,
    pub clients: Seat,
}

impl Ledger {
    pub fn of(&mut self, holder: Holder) -> &mut Seat {
        match holder {
            Holder::Rollout => &mut self.rollouts,
            Holder::Client => &mut self.clients,
        }
    }

    pub fn total(&self) -> Seat {
        Seat { rows: self.rollouts.rows + self.clients.rows, bytes: self.rollouts.bytes + self.clients.bytes }
    }
}

/// A device's memory for state, shared by its models.
#[derive(Debug, Default)]
pub struct Room {
    /// The device's budget less its weights.
    pub capacity_bytes: usize,
    pub(super) held: Ledger,
}

impl Room {
    pub fn held_bytes(&self) -> usize {
        self.held.total().bytes
    }

    /// True if the demand fits now, and false if it will once running rollouts have ended. The
    /// requester holds `own` already, and its model's books are `model`.
    pub(super) fn fits(&self, model: &Ledger, demand: &Demand, own: Seat) -> Result<bool, Refusal> {
        if demand.rows > demand.max_sequences {
            return Err(Refusal::NeverRows);
        }
        if demand.state_bytes.saturating_add(demand.step_bytes) > self.capacity_bytes {
            return Err(Refusal::NeverBytes);
        }
        if demand.rows <= own.rows && demand.state_bytes <= own.bytes {
            return Ok(true);
        }
        // State that filled the device would leave no memory to step it in. Alone, a request may try.
        let headroom = demand.step_bytes.max(self.capacity_bytes / 4);
        let rows_fit = |held: Seat| held.rows - own.rows + demand.rows <= demand.max_sequences;
        let bytes_fit = |held: Seat| {
            let others = held.bytes - own.bytes;
            others == 0 || others + demand.state_bytes + headroom <= self.capacity_bytes
        };
        if !rows_fit(model.clients) {
            Err(Refusal::RowsHeld)
        } else if !bytes_fit(self.held.clients) {
            Err(Refusal::BytesHeld)
        } else {
            Ok(rows_fit(model.total()) && bytes_fit(self.held.total()))
        }
    }
}
