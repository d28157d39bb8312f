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
    pub _route: Option<Arc<dyn Any + Send + Sync>>,
}

impl LiveSequence {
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
