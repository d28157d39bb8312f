//! Where `--resume` goes on from. Results are written in order, so they are the input's first jobs.

use std::collections::BTreeMap;

use rustc_hash::{FxHashMap, FxHashSet};

use super::fingerprint::{self, ResultFingerprint};
use super::jobs::{JobList, Selection};
use crate::api::{Result, invalid, quoted};
use crate::replay::catalog::{Catalog, VERSION_ONLY};
use crate::replay::job::{Job, Role};
use crate::replay::output::EarlierResult;

const OR_START_AGAIN: &str = "or name another --output";

pub struct Resumption {
    selection: Selection,
    /// The flags that change a result. `None` when no results are written.
    pub flags: Option<String>,
    /// The first job for each model and version as the file names them, and each fingerprint that its results had.
    models: BTreeMap<[String; 3], Job>,
    /// Results that do not say enough to tell a change.
    pub unchecked: u64,
    /// A first reading of the input, in step with the results.
    jobs: Option<JobList>,
    pub results: u64,
    pub faults: u64,
    /// Sequences that go on past the results. Their state is gone, so they must run again from the start.
    /// Each with its unit of work, and whether it has had a fault.
    unfinished: FxHashMap<u64, (u64, bool)>,
    /// Those units, once the first reading is over. A branch needs its source again, even one that has ended.
    repeated_units: FxHashSet<u64>,
}

impl Resumption {
    pub fn new(selection: &Selection, flags: Option<String>) -> Self {
        // A run may resume with a lower --limit than has been reached, and then has nothing to do.
        let selection = Selection { verify: false, limit: None, ..selection.clone() };
        let (models, unfinished, repeated_units) = Default::default();
        Self {
            selection,
            flags,
            models,
            unchecked: 0,
            jobs: None,
            results: 0,
            faults: 0,
            unfinished,
            repeated_units,
        }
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
        // Results in MCAP have no place for a chat's id.
        let has_id = |job: &Job| [job.id(), job.request.id()].contains(&earlier.id.as_str());
        let Some(job) = job.take_if(|job| job.number == earlier.number && has_id(job)) else {
            return Err(invalid!(
                "its result {} is not for {}; resume with the same input and --shard, {OR_START_AGAIN}",
                self.results + 1,
                job.map_or("any request of this input".into(), |job| job.title())
            ));
        };
        self.results += 1;
        self.faults += u64::from(earlier.is_fault);
        match job.sequence_number {
            Some(sequence_number) if job.closes => _ = self.unfinished.remove(&sequence_number),
            Some(sequence_number) => {
                self.unfinished.entry(sequence_number).or_insert((job.unit, false)).1 |= earlier.is_fault
            }
            None => {}
        }
        self.compare(job, &earlier.fingerprint)
    }

    fn compare(&mut self, job: Job, stored: &str) -> Result<()> {
        let Some(ResultFingerprint { request, model, flags }) = ResultFingerprint::parse(stored)? else {
            self.unchecked += 1;
            return Ok(());
        };
        let given = self.flags.as_deref().unwrap_or_default();
        if flags != given {
            let [then, now] = [flags, given].map(|flags| match flags {
                "" => "neither --verify nor --length-scale".into(),
                _ => quoted(flags),
            });
            return Err(invalid!(
                "its results were made with {then}, and this run has {now}; give the same flags, {OR_START_AGAIN}"
            ));
        }
        if request != fingerprint::of_request(&job) {
            return Err(invalid!(
                "the input {} has changed at {} since result {} was written; restore it, {OR_START_AGAIN}",
                self.selection.file.display(),
                job.title(),
                self.results
            ));
        }
        self.unchecked += u64::from(model.is_empty() || model.starts_with(VERSION_ONLY));
        if !model.is_empty() {
            self.models
                .entry([job.request.model(), job.request.version(), model].map(String::from))
                .or_insert(job);
        }
        Ok(())
    }

    /// Fails unless the requests that have results would reach the same models now.
    pub fn compare_models(&mut self, catalog: &Catalog) -> Result<()> {
        for ([.., then], job) in std::mem::take(&mut self.models) {
            let model = catalog.model_of(&job).map_err(|error| error.about(job.title()))?;
            let change = match catalog.fingerprint(model, &job.request) {
                now if now == then => continue,
                "" => "it is not loaded".into(),
                now => format!("its fingerprint was {}, and is {}", quoted(&then), quoted(now)),
            };
            return Err(invalid!(
                "model {} has changed since the result of {} was written: {change}; restore it, {OR_START_AGAIN}",
                quoted(model),
                job.title()
            ));
        }
        Ok(())
    }

    /// Takes each job of the second reading, and returns those that must run.
    pub fn filter(&mut self, job: Job) -> Option<Job> {
        if self.jobs.take().is_some() {
            self.repeated_units = self.unfinished.values().map(|&(unit, _)| unit).collect();
        }
        let Some(left) = self.results.checked_sub(1) else { return Some(job) };
        if !job.is_counted() {
            return None;
        }
        self.results = left;
        let number = job.sequence_number.filter(|_| self.repeated_units.contains(&job.unit))?;
        let must_succeed = self.unfinished.get(&number).is_some_and(|&(_, had_fault)| !had_fault);
        Some(Job { role: Role::Repeat { must_succeed }, at: None, ..job })
    }
}
