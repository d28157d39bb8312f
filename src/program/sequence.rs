//! A client-driven sequence between its requests, and how a branch copies it.

use std::any::Any;
use std::sync::Arc;

use super::extent::Extent;
use super::state::RowProgress;
use super::version::Version;

pub struct LiveSequence {
    pub version: Arc<Version>,
    pub extent: Extent,
    /// One that is done has no state.
    pub rows: Vec<RowProgress>,
    /// The room that it keeps, which covers inputs that still stand at their `init`.
    pub granted_bytes: usize,
    /// That of the rows that are not done.
    pub position: u64,
    pub seed: u64,
    pub is_durable: bool,
    pub _route: Option<Arc<dyn Any + Send + Sync>>,
}

/// A sequence between two steps, whether or not a request is holding it.
#[derive(Clone, Copy)]
pub struct SequenceView<'a> {
    pub version: &'a Version,
    pub extent: Extent,
    pub rows: &'a [RowProgress],
    pub position: u64,
    pub seed: u64,
}

impl LiveSequence {
    pub fn view(&self) -> SequenceView<'_> {
        let Self { extent, position, seed, .. } = *self;
        SequenceView { version: &self.version, extent, rows: &self.rows, position, seed }
    }

    /// The rows of a branch, which share this one's memory. They keep their seeds unless the request has a `seed`, or
    /// makes members of them.
    pub fn branch(&self, extent: Extent, seed: Option<u64>) -> Vec<RowProgress> {
        let adds_members = extent.members != self.extent.members;
        let seed = seed.or(adds_members.then_some(self.seed));
        let copy = |index| {
            let source = &self.rows[extent.source_of(self.extent, index)];
            let state = if adds_members {
                source.state.for_member(|input| self.version.manifest.is_fed(input))
            } else {
                source.state.clone()
            };
            RowProgress {
                state,
                seed: seed.map_or(source.seed, |seed| extent.seed_of(seed, index)),
                ..*source
            }
        };
        (0..extent.count()).map(copy).collect()
    }
}
