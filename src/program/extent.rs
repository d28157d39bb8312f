//! How many rows and members a request or a sequence has.
//!
//! Past the plan, each member is a row like any other. A row's members lie side by side.

use crate::api::{Result, invalid};
use crate::kernels::{GAMMA, mix};

/// Counting every member.
pub const MAX_ROWS: usize = 1 << 20;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Extent {
    pub rows: usize,
    /// `None` has no member axis, unlike one member.
    pub members: Option<usize>,
}

impl Extent {
    /// The members of each row, or else 1.
    pub fn width(self) -> usize {
        self.members.unwrap_or(1)
    }

    /// The rows that step.
    pub fn count(self) -> usize {
        self.rows * self.width()
    }

    /// The axes that a value for each of those begins with.
    pub fn axes(self) -> impl Iterator<Item = usize> {
        [self.rows].into_iter().chain(self.members)
    }

    pub fn check(self) -> Result<()> {
        match self.members {
            _ if self.rows.checked_mul(self.width()).is_some_and(|count| (1..=MAX_ROWS).contains(&count)) => {
                Ok(())
            }
            Some(members) if self.rows > 0 => Err(invalid!(
                "parameter `members`: expected at most {MAX_ROWS} members in all, got {} rows of {members}",
                self.rows
            )),
            _ => Err(invalid!("expected 1 to {MAX_ROWS} rows, got {}", self.rows)),
        }
    }

    /// The seed of one of the rows that step. docs/ensembles.md specifies it, so it never changes.
    pub fn seed_of(self, seed: u64, index: usize) -> u64 {
        match self.members {
            None => seed.wrapping_add(index as u64),
            Some(members) => {
                let (row, member) = ((index / members) as u64, (index % members) as u64);
                // 53 bits, which JavaScript holds exactly.
                mix(mix(mix(seed.wrapping_sub(GAMMA)) ^ row) ^ member) >> 11
            }
        }
    }

    /// Which row of a branch's `source` one of its own rows begins as.
    pub fn source_of(self, source: Self, index: usize) -> usize {
        let (row, member) = (index / self.width(), index % self.width());
        row % source.rows * source.width() + member % source.width()
    }

    /// Names one of the rows that step, for a message.
    pub fn describe(self, index: usize) -> String {
        match self.members {
            None => format!("row {index}"),
            Some(members) => format!("row {}, member {}", index / members, index % members),
        }
    }
}
