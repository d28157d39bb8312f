//! Keeps idle models out of the worker's loop, so that they cost a busy one nothing.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Instant;

use super::inbox::ExecutorId;

/// Each member is active, or else is idle until it is activated or its deadline comes.
pub(super) struct ActiveSet<T> {
    active: BTreeMap<ExecutorId, Box<T>>,
    idle: BTreeMap<ExecutorId, (Box<T>, Option<Instant>)>,
    deadlines: BTreeSet<(Instant, ExecutorId)>,
}

/// What becomes of an active member.
pub(super) enum Activity {
    Active,
    IdleUntil(Option<Instant>),
    Remove,
}

impl<T> ActiveSet<T> {
    pub fn new() -> Self {
        Self { active: BTreeMap::new(), idle: BTreeMap::new(), deadlines: BTreeSet::new() }
    }

    pub fn insert(&mut self, id: ExecutorId, member: T) {
        self.active.insert(id, Box::new(member));
    }

    pub fn activate(&mut self, id: ExecutorId) -> Option<&mut T> {
        if !self.active.contains_key(&id) {
            let (member, deadline) = self.idle.remove(&id)?;
            if let Some(deadline) = deadline {
                self.deadlines.remove(&(deadline, id));
            }
            self.active.insert(id, member);
        }
        self.active.get_mut(&id).map(Box::as_mut)
    }

    /// Shows `judge` each member that is active, or whose deadline has come.
    pub fn review(&mut self, now: Instant, mut judge: impl FnMut(&mut T) -> Activity) {
        while let Some(&(_, id)) = self.deadlines.first().filter(|&&(deadline, _)| deadline <= now) {
            self.activate(id);
        }
        let mut leaving = Vec::new();
        for (&id, member) in &mut self.active {
            match judge(member) {
                Activity::Active => {}
                activity => leaving.push((id, activity)),
            }
        }
        for (id, activity) in leaving {
            if let (Some(member), Activity::IdleUntil(deadline)) = (self.active.remove(&id), activity) {
                self.deadlines.extend(deadline.map(|deadline| (deadline, id)));
                self.idle.insert(id, (member, deadline));
            }
        }
    }

    /// The soonest of the idle members'.
    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(deadline, _)| deadline)
    }

    pub fn active(&self) -> impl Iterator<Item = (ExecutorId, &T)> {
        self.active.iter().map(|(&id, member)| (id, member.as_ref()))
    }

    #[cfg(test)]
    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.active.values().chain(self.idle.values().map(|(member, _)| member)).map(Box::as_ref)
    }

    pub fn activate_all(&mut self) -> impl Iterator<Item = &mut T> {
        self.deadlines.clear();
        self.active.extend(std::mem::take(&mut self.idle).into_iter().map(|(id, (member, _))| (id, member)));
        self.active.values_mut().map(Box::as_mut)
    }
}
