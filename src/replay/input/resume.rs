//! Where `--resume` goes on from. Results are written in order, so they are the input's first jobs.

use rustc_hash::FxHashMap;

use super::jobs::{JobList, Selection};
use crate::api::{Result, invalid};
use crate::replay::job::{Job, Role};
use crate::replay::output::EarlierResult;

pub struct Resumption {
    selection: Selection,
    /// A first reading of the input, in step with the results.
    jobs: Option<JobList>,
    pub results: u64,
    pub faults: u64,
    /// Sequences that go on past the results. Their state is gone, so they must run again from the start.
    /// Each with whether it has had a fault.
    unfinished: FxHashMap<u64, bool>,
}

impl Resumption {
    pub fn new(selection: &Selection) -> Self {
        // A run may resume with a lower --limit than has been reached, and then has nothing to do.
        let selection = Selection { verify: false, limit: None, ..selection.clone() };
        Self { selection, jobs: None, results: 0, faults: 0, unfinished: FxHashMap::default() }
    }

    /// Takes the output's next result, which must be that of the next job.
    pub fn pass(&mut self, earlier: EarlierResult) -> Result<()> {
        let jobs = match &mut self.jobs {
            Some(jobs) => jobs,
            None if !self.selection.file.is_file() => {
                return Err(invalid!("--resume reads the input twice, so it cannot be a pipe"));
            }
            None => self.jobs.insert(JobList::open(&self.selection)?),
        };
        let mut job = jobs.next()?;
        while let Some(expiry) = job.take_if(|job| !job.is_counted()) {
            expiry.sequence_number.and_then(|sequence_number| self.unfinished.remove(&sequence_number));
            job = jobs.next()?;
        }
        let Some(job) =
            job.as_ref().filter(|job| job.number == earlier.number && job.request.id() == earlier.id)
        else {
            return Err(invalid!(
                "its result {} is not for {}; resume with the same input and --shard, or name another --output",
                self.results + 1,
                job.map_or("any request of this input".into(), |job| job.title())
            ));
        };
        self.results += 1;
        self.faults += u64::from(earlier.is_fault);
        match job.sequence_number {
            Some(sequence_number) if job.closes => _ = self.unfinished.remove(&sequence_number),
            Some(sequence_number) => *self.unfinished.entry(sequence_number).or_default() |= earlier.is_fault,
            None => {}
        }
        Ok(())
    }

    /// Takes each job of the second reading, and returns those that must run.
    pub fn filter(&mut self, job: Job) -> Option<Job> {
        self.jobs = None;
        let Some(left) = self.results.checked_sub(1) else { return Some(job) };
        if !job.is_counted() {
            return None;
        }
        self.results = left;
        let had_fault = *self.unfinished.get(&job.sequence_number?)?;
        Some(Job { role: Role::Repeat { must_succeed: !had_fault }, at: None, ..job })
    }
}
