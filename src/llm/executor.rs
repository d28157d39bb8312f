//! Runs one language model on the worker: the token scheduler's decisions, carried out.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use super::live::{LiveRequests, Sampled};
use super::model::{Backend, ModelError, Segment};
use super::reserved_memory::ReservedMemory;
use super::{LanguageModel, TextJob};
use crate::api::units::show_size;
use crate::api::{Error, Result};
use crate::memory::Purpose;
use crate::schedule::{AnswerKey, Chunk, Overdue, RequestKey, TokenScheduler};
use crate::telemetry::{TextMetrics, Timing, note_batch};
use crate::torch::Fault;
use crate::worker::{Context, Executor, ExecutorStatus, Fatal, Launch, Wakeup};

/// How often a cache that is below its full size looks for room. It polls, since no one event says that memory is free.
const GROWTH_INTERVAL: Duration = Duration::from_millis(50);

pub struct TextExecutor {
    model: Arc<LanguageModel>,
    live: LiveRequests,
    backend: Box<dyn Backend>,
    /// When the cache may next try to grow. `None` once this version has been replaced.
    grow_at: Option<Instant>,
    /// Whether the other models were asked to free their graphs for the step that is being tried.
    has_asked_for_memory: bool,
    /// Dropped after `backend`, so that the memory is free before the ledger says so.
    memory: ReservedMemory,
}

impl Executor for TextExecutor {
    type Job = TextJob;

    fn submit(&mut self, job: TextJob, context: &mut Context) {
        let key = self.live.add(job);
        self.notice(key, context);
    }

    fn bind(&mut self, wakeup: Wakeup) {
        self.live.wakeup = wakeup;
    }

    fn notice(&mut self, key: RequestKey, context: &mut Context) {
        self.live.notice(key, context.now);
    }

    fn poll(&mut self, context: &mut Context) -> ExecutorStatus {
        let sampled = self.live.sample_unmasked();
        self.emit(sampled, context);
        while let Some((key, overdue)) = self.live.scheduler.overdue(context.now) {
            let error = match overdue {
                Overdue::Start => Error::timed_out(),
                Overdue::Reader => Error::Aborted(format!(
                    "the client stayed behind for {:?} (--stall-timeout)",
                    self.model.settings.stall_timeout
                )),
            };
            self.live.finish(self.request_of(key), Err(error), context.now);
        }
        let grow_at = self.grow_cache(context);
        ExecutorStatus {
            next_step: self.live.scheduler.can_step().then_some(context.now),
            next_deadline: self.live.scheduler.next_deadline().into_iter().chain(grow_at).min(),
            has_requests: !self.live.scheduler.is_empty(),
            empty: self.live.scheduler.is_empty(),
        }
    }

    fn launch(&mut self, context: &mut Context) -> Result<Launch, Fatal> {
        let mut chunks = self.live.scheduler.plan();
        for chunk in &chunks {
            let request = self.request_of(chunk.key);
            if !self.live.tasks[request].replier.may_step() {
                self.live.cancel(request, context.now);
                return Ok(Launch::Complete);
            }
        }
        self.live.add_guesses(&mut chunks);
        self.live.publish_metrics();
        self.run(&chunks, context).map(|()| Launch::Complete)
    }

    /// The cache shrinks only for a load that has asked for it, since that may cost every cached prefix.
    fn release_memory(&mut self) {
        self.backend.release_memory();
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
        for key in self.live.tasks.keys().collect::<Vec<_>>() {
            let error = Error::stopping(self.live.tasks[key].has_tokens, reason);
            self.live.finish(key, Err(error), context.now);
        }
    }

    #[cfg(test)]
    fn audit(&self, _: &mut crate::schedule::Recount) {
        self.live.scheduler.audit(self.model.limits.current().pages);
    }
}

/// A planned step, as a back end takes it.
pub(super) fn segments<'a, T>(scheduler: &'a TokenScheduler<T>, chunks: &'a [Chunk]) -> Vec<Segment<'a>> {
    let segment = |chunk: &'a Chunk| Segment {
        tokens: scheduler.tokens_of(chunk),
        start: chunk.positions.start,
        pages: scheduler.pages(chunk.key),
        logit_rows: chunk.logit_rows(),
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
        let mut live = LiveRequests::new(model.clone(), metrics);
        live.publish_metrics();
        Self { model, live, backend, grow_at: Some(Instant::now()), has_asked_for_memory: false, memory }
    }

    fn request_of(&self, key: AnswerKey) -> RequestKey {
        self.live.request_of(key).expect("the scheduler names only live choices")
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
        self.live.scheduler.resize(pages);
        self.live.publish_metrics();
        let (model, kv_tokens) = (&self.model, self.model.limits.cache_tokens());
        tracing::info!(model = model.name, version = model.number, kv_tokens, "resized the KV cache");
    }

    fn run(&mut self, chunks: &[Chunk], context: &mut Context) -> Result<(), Fatal> {
        if chunks.is_empty() {
            return Ok(());
        }
        let (began, refusals) = (context.now, self.model.device.memory().refusals);
        let tokens = chunks.iter().map(Chunk::tokens).sum();
        note_batch(&self.model.name, self.model.number, chunks.len(), [[tokens]]);
        let draws = self.live.draws(chunks);
        let predictions = match self.backend.predict(&segments(&self.live.scheduler, chunks), &draws) {
            Ok(predictions) => predictions,
            Err(error) => return self.recover(chunks, error, refusals, context),
        };
        self.has_asked_for_memory = false;
        context.read_clock();
        let computed = context.now;
        let sampled = self.live.commit(chunks, predictions);
        context.read_clock();

        self.model.metrics.stepped(&self.model.statistics, chunks.len(), context.now - began);
        self.live.metrics.stepped(tokens);
        let timing =
            Timing { program: computed - began, output: context.now - computed, ..Timing::default() };
        self.live.add_timing(chunks, began, timing);
        self.live.publish_metrics();
        self.emit(sampled, context);
        Ok(())
    }

    fn emit(&mut self, sampled: Vec<Sampled>, context: &mut Context) {
        for token in sampled {
            self.live.emit(token, context.now);
            context.traffic_at = context.now;
        }
    }

    /// A failed step committed nothing, so it runs again: with the memory that graphs held, without its guesses, and then
    /// in halves until one sequence is left to blame.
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
        if out_of_memory && self.backend.release_memory() {
            return self.run(chunks, context);
        }
        let others_have_graphs = device.ledger().total_bytes(Purpose::Graphs) > 0;
        if out_of_memory && others_have_graphs && !std::mem::replace(&mut self.has_asked_for_memory, true) {
            // The worker frees them once this returns, and the step is then planned again.
            return Ok(());
        }
        if chunks.iter().any(|chunk| !chunk.guesses().is_empty()) {
            return self.run(&chunks.iter().map(Chunk::without_guesses).collect::<Vec<_>>(), context);
        }
        if chunks.len() > 1 {
            return chunks.chunks(chunks.len().div_ceil(2)).try_for_each(|half| {
                // A choice in the first half may have failed, and ended the others of its request.
                let is_live = |chunk: &&Chunk| self.live.request_of(chunk.key).is_some();
                self.run(&half.iter().filter(is_live).cloned().collect::<Vec<_>>(), context)
            });
        }
        let (request, positions) = (self.request_of(chunks[0].key), &chunks[0].positions);
        let error = match positions.len() {
            2.. if out_of_memory => return self.run(&[chunks[0].first_half()], context),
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
                Error::interrupted(self.live.tasks[request].has_tokens, message)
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
        self.live.finish(request, Err(error), context.now);
        Ok(())
    }

    /// Whether anything but the loaded models holds memory: state, graphs, a load, or another version of this one.
    fn memory_may_return(&self, context: &Context) -> bool {
        let is_in_a_reload = self.grow_at.is_none() || self.model.limits.has_predecessor();
        let held_bytes =
            context.budget.held_bytes() + self.model.device.ledger().total_bytes(Purpose::Graphs);
        is_in_a_reload || held_bytes > 0 || context.is_beside_a_load()
    }
}
