//! From a file to jobs that are ready to send, on a thread of its own.

mod exchanges;
mod expiries;
mod fingerprint;
mod history;
mod jobs;
mod resume;

use std::io::{IsTerminal, stderr};

use rustc_hash::FxHashMap;
use tokio::sync::mpsc;

use self::fingerprint::ResultFingerprint;
pub use self::jobs::{JobList, Selection, Shard};
pub use self::resume::Resumption;
use super::amend;
use super::catalog::Catalog;
use super::job::Job;
use crate::api::{Error, Result};
use crate::wire::AnyRequest;

/// Jobs change threads in batches, since waking a thread costs more than a small request does.
const BATCH_BYTES: usize = 64 << 10;

pub enum JobBatch {
    Jobs(Vec<Job>),
    End { warnings: Vec<String>, error: Option<Error> },
}

/// Dropping it stops the reading.
pub struct JobReader(mpsc::Receiver<JobBatch>);

impl JobReader {
    pub fn start(jobs: JobList, resumption: Resumption, catalog: Catalog) -> Result<Self> {
        // Only the progress bar needs the count.
        if stderr().is_terminal() {
            jobs.measure();
        }
        let (sender, receiver) = mpsc::channel(2);
        let source = JobSource { list: jobs, resumption, catalog, models: FxHashMap::default() };
        let spawned = std::thread::Builder::new().name("reader".into()).spawn(move || source.run(&sender));
        spawned.map_err(|error| Error::Internal(format!("cannot start a thread: {error}")))?;
        Ok(Self(receiver))
    }

    pub async fn next(&mut self) -> JobBatch {
        let died = || JobBatch::End {
            warnings: Vec::new(),
            error: Some(Error::Internal("the reader failed".into())),
        };
        self.0.recv().await.unwrap_or_else(died)
    }
}

struct JobSource {
    list: JobList,
    resumption: Resumption,
    catalog: Catalog,
    /// By sequence number: the model chosen for a sequence's first line. Later ones may have no inputs to choose by.
    models: FxHashMap<u64, String>,
}

impl JobSource {
    fn run(mut self, sender: &mpsc::Sender<JobBatch>) -> Option<()> {
        // A pipe's next line may be long in coming, and must not hold back those before it.
        let batch_bytes = if self.list.file.is_file() { BATCH_BYTES } else { 0 };
        let (mut jobs, mut bytes) = (Vec::new(), 0);
        let error = loop {
            match self.next() {
                Ok(Some(job)) => {
                    bytes += job.bytes();
                    jobs.push(job);
                }
                end => break end.err(),
            }
            if bytes >= batch_bytes {
                sender.blocking_send(JobBatch::Jobs(std::mem::take(&mut jobs))).ok()?;
                bytes = 0;
            }
        };
        sender.blocking_send(JobBatch::Jobs(jobs)).ok()?;
        sender.blocking_send(JobBatch::End { warnings: self.list.warnings(), error }).ok()
    }

    fn next(&mut self) -> Result<Option<Job>> {
        while let Some(job) = self.list.next()? {
            if let Some(mut job) = self.resumption.filter(job) {
                let stored = self.resumption.flags.is_some().then(|| fingerprint::of_request(&job));
                self.name_model(&mut job)
                    .and_then(|()| self.catalog.apply_types(&mut job))
                    .map_err(|error| error.about(job.title()).about(self.list.file.display()))?;
                if let Some((request, flags)) = stored.as_deref().zip(self.resumption.flags.as_deref()) {
                    let model = self.catalog.fingerprint(&job.model, &job.request);
                    job.fingerprint = ResultFingerprint { request, model, flags }.to_string();
                }
                amend::prepare(&mut job, &self.catalog);
                return Ok(Some(job));
            }
        }
        Ok(None)
    }

    fn name_model(&mut self, job: &mut Job) -> Result<()> {
        let is_unnamed = job.request.model().is_empty() && job.recorded.is_none();
        let sequence_number = job.sequence_number.filter(|_| is_unnamed);
        let of_source =
            job.source_number.filter(|_| is_unnamed).and_then(|number| self.models.get(&number).cloned());
        job.model = match of_source.or(sequence_number.and_then(|number| self.models.remove(&number))) {
            Some(earlier) => earlier,
            None => self.catalog.model_of(job)?.to_owned(),
        };
        if let Some(number) = sequence_number.filter(|_| !job.closes) {
            self.models.insert(number, job.model.clone());
        }
        match &mut job.request {
            AnyRequest::Infer(request) if is_unnamed => request.model_name = job.model.clone(),
            AnyRequest::Generate(request) if is_unnamed => request.model = job.model.clone(),
            AnyRequest::Generate(request) if request.model.is_empty() => {
                request.model = self.catalog.name.clone().unwrap_or_default();
            }
            _ => {}
        }
        Ok(())
    }
}
