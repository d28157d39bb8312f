//! Budgets of memory, and who holds what of them.

mod host;
mod ledger;

pub use host::{HostBudget, HostReservation, Reclaim};
pub use ledger::{Account, Ledger, Purpose, Reservation};
