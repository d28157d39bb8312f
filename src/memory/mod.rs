//! Budgets of memory, and who holds what of them.

mod ledger;

pub use ledger::{Account, Ledger, Purpose, Reservation};
