//! Runs one language model on the worker: the token scheduler's decisions, carried out.

use std::mem;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::model::{Backend, ModelError, Segment};
use super::reserved_memory::ReservedMemory;
use super::sampling::Scratch;
use super::task::Task;
use super::{GeneratedToken, LanguageModel, TextJob, TextSubmission};
use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::memory::Purpose;
use crate::schedule::{Chunk, Overdue, RequestKey, TokenScheduler};
use crate::telemetry::{TextMetrics, Timing, note_batch};
use crate::torch::Fault;
use crate::worker::{Context, Executor, ExecutorStatus, Fatal, Launch};

/// How often a cache that is below its full size looks for room. It polls, since no one event says that memory is free.
const GROWTH_INTERVAL: Duration = Duration::from_millis(50);

pub struct TextExecutor {
    model: Arc<LanguageModel>,
    scheduler: TokenScheduler<Task>,
    backend: Box<dyn Backend>,
    scratch: Scratch,
    metrics: TextMetrics,
    /// When the cache may next try to grow. `None` once this version has been replaced.
    grow_at: Option<Instant>,
    /// Dropped after `backend`, so that the memory is free before the ledger says so.
    memory: ReservedMemory,
}

impl Executor for TextExecutor {
    type Job = TextJob;

    fn submit(&mut self, mut job: TextJob, context: &mut Context) {
        let (prompt, TextSubmission { rank, start_by, .. }) =
            (mem::take(&mut job.submission.prompt), &job.submission);
        let key = self.scheduler.submit(prompt, *rank, *start_by, Task::new(job));
        self.task(key).replier.bind(key);
        self.notice(key, context);
    }

    fn notice(&mut self, key: RequestKey, context: &mut Context) {
        let Some(task) = self.scheduler.get_mut(key) else { return };
        if task.replier.is_closed() {
            self.cancel(key, context.now);
        } else if task.replier.has_room() {
            self.scheduler.resume(key);
        }
    }

    fn poll(&mut self, context: &mut Context) -> ExecutorStatus {
        while let Some((key, overdue)) = self.scheduler.overdue(context.now) {
            let error = match overdue {
                Overdue::Start => Error::timed_out(),
                Overdue::Reader => Error::Aborted(format!(
                    "the client stayed behind for {:?} (--stall-timeout)",
                    self.model.settings.stall_timeout
                )),
            };
            self.finish(key, Err(error), context.now);
        }
        let grow_at = self.grow_cache(context);
        ExecutorStatus {
            next_step: self.scheduler.can_step().then_some(context.now),
            next_deadline: self.scheduler.next_deadline().into_iter().chain(grow_at).min(),
            has_requests: !self.scheduler.is_empty(),
            empty: self.scheduler.is_empty(),
        }
    }

    fn launch(&mut self, context: &mut Context) -> Result<Launch, Fatal> {
        let chunks = self.scheduler.plan();
        if let Some(gone) = chunks.iter().find(|chunk| !self.task(chunk.key).replier.may_step()) {
            self.cancel(gone.key, context.now);
            return Ok(Launch::Complete);
        }
        self.publish_metrics();
        self.run(&chunks, context).map(|()| Launch::Complete)
    }

    /// The cache shrinks only for a load that has asked for it, since that may cost every cached prefix.
    fn release_memory(&mut self) {
        let least_pages = self.model.limits.least_pages;
        if self.model.limits.asked_to_shrink.swap(false, Relaxed) {
            // Even a back end that fails to shrink has given up the pages.
            if let Err(error) = self.backend.resize_cache(least_pages) {
                tracing::warn!(model = self.model.name, %error, "cannot shrink the KV cache");
            }
            self.cache_resized(least_pages);
        }
    }

    /// A sequence lives only as long as its request, so none is idle.
    fn drop_idle(&mut self, _: &mut Context) {
        self.grow_at = None;
    }

    fn abort(&mut self, reason: &str, context: &mut Context) {
        for key in self.scheduler.keys().collect::<Vec<_>>() {
            let error = Error::stopping(self.task(key).last_token.is_some(), reason);
            self.finish(key, Err(error), context.now);
        }
    }

    #[cfg(test)]
    fn audit(&self, _: &mut crate::schedule::Recount) {
        self.scheduler.audit(self.model.limits.current().pages);
    }
}

/// A planned step, as a back end takes it.
pub(super) fn segments<'a, T>(scheduler: &'a TokenScheduler<T>, chunks: &[Chunk]) -> Vec<Segment<'a>> {
    let segment = |Chunk { key, positions, samples }: &Chunk| Segment {
        tokens: &scheduler.tokens(*key)[positions.clone()],
        start: positions.start,
        pages: scheduler.pages(*key),
        wants_logits: *samples,
    };
    chunks.iter().map(segment).collect()
}

impl TextExecutor {
    pub(super) fn new(
        model: Arc<LanguageModel>,
        backend: Box<dyn Backend>,
        memory: ReservedMemory,
        metrics: TextMetrics,
    ) -> Self {
        let (scheduler, scratch) = (TokenScheduler::new(model.limits.current()), Scratch::default());
        let mut executor =
            Self { model, scheduler, backend, scratch, metrics, grow_at: Some(Instant::now()), memory };
        executor.publish_metrics();
        executor
    }

    fn task(&mut self, key: RequestKey) -> &mut Task {
        self.scheduler.get_mut(key).expect("the scheduler names only live requests")
    }

    /// Returns when to try again, if the cache is still below its full size.
    fn grow_cache(&mut self, context: &mut Context) -> Option<Instant> {
        let (before, full) = (self.model.limits.current().pages, self.model.limits.full.pages);
        let due = self.grow_at.filter(|_| before < full)?;
        if context.now < due {
            return Some(due);
        }
        // A load has counted on the memory that it found free.
        let spare_bytes = if context.is_beside_a_load() { 0 } else { context.budget.spare_bytes() };
        let pages = self.memory.affordable_pages(spare_bytes);
        if pages > before && self.memory.charge(pages) && self.backend.resize_cache(pages).is_ok() {
            context.budget.capacity_bytes -= (pages - before) * self.model.limits.footprint.page_bytes;
            self.cache_resized(pages);
        } else {
            self.memory.set_pages(before);
        }
        self.grow_at = Some(context.now + GROWTH_INTERVAL);
        self.grow_at.filter(|_| self.model.limits.current().pages < full)
    }

    fn cache_resized(&mut self, pages: usize) {
        self.memory.set_pages(pages);
        self.scheduler.resize(pages);
        self.publish_metrics();
        let (model, kv_tokens) = (&self.model, self.model.limits.cache_tokens());
        tracing::info!(model = model.name, version = model.number, kv_tokens, "resized the KV cache");
    }

    fn run(&mut self, chunks: &[Chunk], context: &mut Context) -> Result<(), Fatal> {
        let (began, refusals) = (context.now, self.model.device.memory().refusals);
        let tokens = chunks.iter().map(|chunk| chunk.positions.len()).sum();
        note_batch(&self.model.name, self.model.number, chunks.len(), [[tokens]]);
        let logits = match self.backend.forward(&segments(&self.scheduler, chunks)) {
            Ok(logits) => logits,
            Err(error) => return self.recover(chunks, error, refusals, context),
        };
        context.read_clock();
        let computed = context.now;
        let mut rows = logits.chunks_exact_mut(self.model.vocab_size);
        let sample = |chunk: &Chunk| {
            let task = self.scheduler.get_mut(chunk.key).filter(|_| chunk.samples)?;
            Some(task.next_token(rows.next().expect("there is a row for each that asked"), &mut self.scratch))
        };
        let sampled: Vec<_> = chunks.iter().map(sample).collect();
        context.read_clock();

        self.model.metrics.stepped(&self.model.statistics, chunks.len(), context.now - began);
        self.metrics.stepped(tokens);
        let timing =
            Timing { program: computed - began, output: context.now - computed, ..Timing::default() };
        for chunk in chunks {
            self.scheduler.commit(chunk);
            let task = self.task(chunk.key);
            task.first_step.get_or_insert(began);
            task.timing += timing;
        }
        self.publish_metrics();
        for (chunk, generated) in chunks.iter().zip(sampled) {
            match generated {
                Some(Ok(generated)) => {
                    self.emit(chunk.key, generated, context.now);
                    context.traffic_at = context.now;
                }
                Some(Err(error)) => self.finish(chunk.key, Err(error), context.now),
                None => {}
            }
        }
        Ok(())
    }

    /// Sends a new token, and lines up the next step unless it was the last.
    fn emit(&mut self, key: RequestKey, generated: GeneratedToken, now: Instant) {
        let task = self.task(key);
        let (previous, arrived) = (task.last_token.replace(now), task.submission.arrived);
        match previous {
            None => self.metrics.first_token(now.saturating_duration_since(arrived)),
            Some(previous) => self.metrics.later_token(now - previous),
        }
        if generated.finish.is_some() {
            return self.finish(key, Ok(generated), now);
        }
        self.scheduler.push(key, generated.token);
        let replier = &mut self.task(key).replier;
        replier.send(Ok(generated));
        if !replier.has_room() {
            self.scheduler.pause(key, now + self.model.settings.stall_timeout);
        }
    }

    /// A failed step committed nothing, so it runs again in halves until one sequence is left to blame.
    fn recover(
        &mut self,
        chunks: &[Chunk],
        error: ModelError,
        refusals: u64,
        context: &mut Context,
    ) -> Result<(), Fatal> {
        let (name, device) = (&self.model.name, self.model.device);
        device
            .synchronize()
            .map_err(|fault| Fatal(format!("the device failed in a step of `{name}`: {fault}")))?;
        let (fault, memory) = (Fault::new(error.to_string()), device.memory());
        let out_of_memory = memory.refusals > refusals;
        self.model.metrics.out_of_memory.inc_by(out_of_memory.into());
        context.wants_memory |= out_of_memory;
        if chunks.len() > 1 {
            return chunks.chunks(chunks.len().div_ceil(2)).try_for_each(|half| self.run(half, context));
        }
        let Some(Chunk { key, positions, .. }) = chunks.first() else { return Ok(()) };
        let error = match positions.len() {
            2.. if out_of_memory => {
                let positions = positions.start..positions.start + positions.len() / 2;
                return self.run(&[Chunk { key: *key, positions, samples: false }], context);
            }
            _ if out_of_memory && !self.memory_may_return(context) => {
                let (limit, position) = (show_size(memory.limit_bytes), positions.start);
                Error::TooLarge(format!(
                    "out of memory: the token at position {position} does not fit beside the models in the {limit} of \
                     --memory; raise it, or lower --kv-tokens"
                ))
            }
            _ if out_of_memory => {
                let limit = show_size(memory.limit_bytes);
                let message =
                    format!("out of memory: one token does not fit what is free of the {limit} of --memory");
                Error::interrupted(self.task(*key).last_token.is_some(), message)
            }
            _ => {
                tracing::warn!(
                    model = name,
                    version = self.model.number,
                    text = fault.full_text(),
                    "the model raised"
                );
                Error::Internal(format!("the model raised: {fault}"))
            }
        };
        context.read_clock();
        self.finish(*key, Err(error), context.now);
        Ok(())
    }

    /// Whether anything but the loaded models holds memory: state, graphs, a load, or another version of this one.
    fn memory_may_return(&self, context: &Context) -> bool {
        let is_in_a_reload = self.grow_at.is_none() || self.model.limits.has_predecessor();
        let held_bytes =
            context.budget.held_bytes() + self.model.device.ledger().total_bytes(Purpose::Graphs);
        is_in_a_reload || held_bytes > 0 || context.is_beside_a_load()
    }

    fn cancel(&mut self, key: RequestKey, now: Instant) {
        let error = self.task(key).replier.cancellation_error();
        self.finish(key, Err(error), now);
    }

    /// Every request ends here. Pages and metrics are updated before the client hears, so it never sees stale ones.
    fn finish(&mut self, key: RequestKey, outcome: Result<GeneratedToken>, now: Instant) {
        let Task { submission, replier, timing, first_step, .. } = self.scheduler.finish(key);
        self.publish_metrics();
        let since_arrival = |time: Instant| time.saturating_duration_since(submission.arrived);
        let timing = Timing { queue: since_arrival(first_step.unwrap_or(now)), ..timing };
        let counted = outcome.as_ref().map(|_| (1, timing));
        self.model.metrics.count_request(&self.model.statistics, counted, since_arrival(now));
        replier.finish(outcome, now, self.model.settings.stall_timeout);
    }

    fn publish_metrics(&mut self) {
        self.metrics.publish(
            &self.model.limits.current(),
            self.scheduler.usage(),
            self.scheduler.take_counts(),
        );
    }
}
