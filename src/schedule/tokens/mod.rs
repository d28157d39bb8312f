//! Which tokens of which sequences a language model computes next, and in which pages of its cache.
//!
//! A sequence has known tokens and computed ones, and a step spends its budget on the gap between the
//! two. A prompt, a token just sampled and the work lost to a preemption are all such gaps.
//!
//! Sequences are ordered by priority and then arrival. One that lacks pages preempts those after it, so the
//! first sequence always finishes. Only a request's surplus, its choices beyond a share of the rows, steps out of order:
//! it gets what all the others leave.

#[cfg(test)]
mod audit;
mod chunk;
mod guesses;
mod page_pool;
mod sequence;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::mem;
use std::time::Instant;

pub use chunk::{AnswerKey, Chunk};
use page_pool::PagePool;
use sequence::{QueueOrder, Sequence};
use slotmap::SlotMap;

use super::Rank;

/// A step has room for the shares of this many requests.
const SHARES: usize = 4;

#[derive(Debug, Clone, Copy)]
pub struct TokenLimits {
    pub step_tokens: usize,
    /// Sequences in a step, and its rows of logits. At most `step_tokens`, so that decoding rows always leave a prompt something.
    pub step_rows: usize,
    pub page_tokens: usize,
    pub pages: usize,
    /// Up to this many cached pages are kept even if that means using a page that is not yet resident.
    pub idle_pages: usize,
}

impl TokenLimits {
    pub fn cache_tokens(&self) -> usize {
        self.pages * self.page_tokens
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Overdue {
    /// Its queue timeout passed before its first step.
    Start,
    /// It was paused, and its reader never caught up.
    Reader,
}

/// What has happened since the counts were last taken.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct TokenCounts {
    pub prompt_tokens: u64,
    /// Prompt tokens that were found in the prefix cache.
    pub prefix_hit_tokens: u64,
    pub preemptions: u64,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct CacheUsage {
    /// Sequences that hold pages.
    pub sequences: usize,
    pub held_pages: usize,
    /// Free pages that the prefix cache could still use.
    pub idle_pages: usize,
}

pub struct TokenScheduler<T> {
    limits: TokenLimits,
    sequences: SlotMap<AnswerKey, Sequence<T>>,
    /// Those that hold pages.
    running: BTreeMap<QueueOrder, AnswerKey>,
    /// Those that want pages. One that holds none and wants no step is in neither map.
    waiting: BTreeMap<QueueOrder, AnswerKey>,
    deadlines: BTreeSet<(Instant, AnswerKey)>,
    pool: PagePool,
    arrivals: u64,
    /// The last plan was empty, and nothing has changed since. Sequences that await a token hold the pages.
    is_blocked: bool,
    counts: TokenCounts,
}

impl<T> TokenScheduler<T> {
    pub fn new(limits: TokenLimits) -> Self {
        assert!((1..=limits.step_tokens).contains(&limits.step_rows));
        let (sequences, running, waiting, deadlines, counts) = Default::default();
        let pool = PagePool::new(limits.pages, limits.idle_pages);
        Self { limits, sequences, running, waiting, deadlines, pool, arrivals: 0, is_blocked: false, counts }
    }

    /// The caller has refused a sequence that could outgrow [`TokenLimits::cache_tokens`].
    pub fn submit(&mut self, prompt: Vec<u32>, rank: Rank, start_by: Option<Instant>, task: T) -> AnswerKey {
        assert!((1..=self.limits.cache_tokens()).contains(&prompt.len()), "a prompt fits the cache");
        self.arrivals += 1;
        let order = (rank, self.arrivals, 0);
        let key = self.sequences.insert(Sequence::new(task, order, prompt));
        self.requeue(key);
        self.set_deadline(key, start_by);
        key
    }

    /// Asks for the logits of every token of a prompt that has just been submitted.
    pub fn score_prompt(&mut self, key: AnswerKey) {
        let sequence = &mut self.sequences[key];
        sequence.unscored = 0..sequence.tokens.len() - 1;
    }

    /// A copy of a sequence that awaits its token, to be pushed another. It finds their full pages in the prefix cache.
    pub fn fork(&mut self, key: AnswerKey, task: T) -> AnswerKey {
        self.arrivals += 1;
        let Sequence { order: (rank, arrival, _), tokens, .. } = &self.sequences[key];
        let fork = Sequence::new(task, (*rank, *arrival, self.arrivals), tokens.clone());
        self.sequences.insert(Sequence { begun: true, awaits_token: true, ..fork })
    }

    /// The next step: a token for each decoding sequence, and prompts in the rest of the budget.
    /// Nothing counts as computed until [`Self::commit`].
    pub fn plan(&mut self) -> Vec<Chunk> {
        self.grow_running();
        self.admit_waiting();
        let mut rows: Vec<_> = self.with_surplus().collect();
        rows.sort_by_key(|&(.., is_surplus)| is_surplus);
        rows.truncate(self.limits.step_rows);
        rows.sort_by_key(|&(_, sequence, is_surplus)| (is_surplus, sequence.uncomputed_tokens() > 1));
        let (mut tokens, mut logit_rows) = (self.limits.step_tokens, self.limits.step_rows);
        let chunks = rows.into_iter().map_while(|(key, sequence, _)| {
            let chunk = sequence.next_chunk(key, tokens, logit_rows)?;
            tokens -= chunk.positions.len();
            logit_rows -= chunk.logit_rows();
            Some(chunk)
        });
        let mut chunks: Vec<_> = chunks.collect();
        chunks.sort_by_key(|chunk| self.sequences[chunk.key].uncomputed_tokens() > 1);
        self.is_blocked = chunks.is_empty();
        #[cfg(test)]
        self.audit_plan(&chunks);
        chunks
    }

    /// The chunk is in the cache. If it `samples`, the caller goes on to [`Self::push`] or [`Self::finish`].
    /// Other steps may come first.
    pub fn commit(&mut self, chunk: &Chunk) {
        let Chunk { key, positions, scores, samples, .. } = chunk;
        self.advance(*key, positions.end);
        let sequence = &mut self.sequences[*key];
        sequence.awaits_token = *samples;
        sequence.unscored.start += scores.len();
        sequence.guesses.extend(chunk.guesses());
        if !mem::replace(&mut sequence.begun, true) {
            self.counts.prompt_tokens += sequence.tokens.len() as u64;
            self.counts.prefix_hit_tokens += positions.start as u64;
            self.set_deadline(*key, None);
        }
    }

    /// If the token is the next guess, it has been computed already, and the sequence awaits the one after it.
    pub fn push(&mut self, key: AnswerKey, token: u32) {
        let Sequence { tokens, awaits_token, guesses, .. } = &mut self.sequences[key];
        assert!(tokens.len() < self.limits.cache_tokens(), "a sequence fits the cache");
        tokens.push(token);
        if guesses.pop_front() == Some(token) {
            let end = tokens.len();
            return self.advance(key, end);
        }
        guesses.clear();
        *awaits_token = false;
        self.requeue(key);
    }

    /// Leaves a sequence that has begun out of steps. It keeps its pages until another needs them.
    pub fn pause(&mut self, key: AnswerKey, give_up: Instant) {
        if !mem::replace(&mut self.sequences[key].paused, true) {
            self.requeue(key);
            self.set_deadline(key, Some(give_up));
        }
    }

    pub fn resume(&mut self, key: AnswerKey) {
        if mem::take(&mut self.sequences[key].paused) {
            self.requeue(key);
            self.set_deadline(key, None);
        }
    }

    /// Removes a sequence, whatever the reason, and frees its pages.
    pub fn finish(&mut self, key: AnswerKey) -> T {
        self.set_deadline(key, None);
        let sequence = self.sequences.remove(key).expect("a sequence finishes once");
        self.running.remove(&sequence.order);
        self.waiting.remove(&sequence.order);
        self.pool.release(&sequence.pages);
        self.is_blocked = false;
        sequence.task
    }

    /// Changes the cache's size, between two steps. No sequence may outgrow the new one. If that cuts off a page
    /// that has been used, the whole cache is forgotten, and running sequences are computed again.
    pub fn resize(&mut self, pages: usize) {
        (self.limits.pages, self.is_blocked) = (pages, false);
        if self.pool.has_used_beyond(pages) {
            while let Some((_, &key)) = self.running.first_key_value() {
                self.preempt(key);
            }
            self.pool = PagePool::new(pages, self.limits.idle_pages);
        }
        self.pool.set_capacity(pages);
    }

    /// A sequence whose deadline has passed, for the caller to finish.
    pub fn overdue(&self, now: Instant) -> Option<(AnswerKey, Overdue)> {
        let &(_, key) = self.deadlines.first().filter(|&&(due, _)| due <= now)?;
        Some((key, if self.sequences[key].paused { Overdue::Reader } else { Overdue::Start }))
    }

    pub fn next_deadline(&self) -> Option<Instant> {
        self.deadlines.first().map(|&(due, _)| due)
    }

    /// Whether [`Self::plan`] may return anything.
    pub fn can_step(&self) -> bool {
        !self.is_blocked && (!self.waiting.is_empty() || self.runnable().next().is_some())
    }

    pub fn is_empty(&self) -> bool {
        self.sequences.is_empty()
    }

    pub fn get(&self, key: AnswerKey) -> Option<&T> {
        self.sequences.get(key).map(|sequence| &sequence.task)
    }

    pub fn get_mut(&mut self, key: AnswerKey) -> Option<&mut T> {
        self.sequences.get_mut(key).map(|sequence| &mut sequence.task)
    }

    pub fn get_mut_with_tokens(&mut self, key: AnswerKey) -> (&mut T, &[u32]) {
        let Sequence { task, tokens, .. } = &mut self.sequences[key];
        (task, tokens)
    }

    /// The prompt, and all that was pushed after it.
    pub fn tokens(&self, key: AnswerKey) -> &[u32] {
        &self.sequences[key].tokens
    }

    pub fn pages(&self, key: AnswerKey) -> &[u32] {
        &self.sequences[key].pages
    }

    pub fn usage(&self) -> CacheUsage {
        CacheUsage {
            sequences: self.running.len(),
            held_pages: self.pool.held(),
            idle_pages: self.pool.idle(),
        }
    }

    pub fn take_counts(&mut self) -> TokenCounts {
        mem::take(&mut self.counts)
    }

    /// Those that hold pages and want a step, in order.
    fn runnable(&self) -> impl Iterator<Item = (AnswerKey, &Sequence<T>)> {
        self.running
            .values()
            .map(|&key| (key, &self.sequences[key]))
            .filter(|(_, sequence)| sequence.wants_step())
    }

    /// The runnable ones, each with whether earlier choices of its request have used up their share of the rows.
    fn with_surplus(&self) -> impl Iterator<Item = (AnswerKey, &Sequence<T>, bool)> {
        let (share, mut request, mut rows) = (self.limits.step_rows.div_ceil(SHARES), None, 0);
        self.runnable().map(move |(key, sequence)| {
            let (_, arrival, _) = sequence.order;
            rows = if request.replace(arrival) == Some(arrival) { rows + 1 } else { 1 };
            (key, sequence, rows > share)
        })
    }

    /// Counts the tokens before `end` as computed, and lets others share the pages that they fill.
    fn advance(&mut self, key: AnswerKey, end: usize) {
        let (sequence, size) = (&mut self.sequences[key], self.limits.page_tokens);
        for index in mem::replace(&mut sequence.computed, end) / size..end / size {
            let (before, tokens) = (sequence.pages[..index].last(), &sequence.tokens[index * size..][..size]);
            sequence.pages[index] = self.pool.cache_full_page(sequence.pages[index], before.copied(), tokens);
        }
    }

    fn missing_pages(&self, sequence: &Sequence<T>) -> usize {
        sequence.tokens.len().div_ceil(self.limits.page_tokens) - sequence.pages.len()
    }

    /// Finds a page for each sequence that has filled its last.
    fn grow_running(&mut self) {
        loop {
            let short = self.runnable().find(|(_, sequence)| self.missing_pages(sequence) > 0);
            let Some((key, _)) = short else { return };
            if !self.allocate_pages(key) {
                self.preempt(key);
            }
        }
    }

    /// Admits a sequence only if this step has budget left for it. By then it can share the prompts ahead of it.
    fn admit_waiting(&mut self) {
        while let Some((&order, &key)) = self.waiting.first_key_value() {
            let ahead = self.with_surplus().take_while(|(_, sequence, _)| sequence.order < order);
            let (rows, tokens) = ahead
                .filter(|&(.., is_surplus)| !is_surplus)
                .fold((0, 0), |(rows, tokens), (_, other, _)| (rows + 1, tokens + other.uncomputed_tokens()));
            if rows >= self.limits.step_rows || tokens >= self.limits.step_tokens {
                return;
            }
            self.share_prefix(key);
            if !self.allocate_pages(key) {
                return self.release_pages(key);
            }
            self.waiting.remove(&order);
            self.running.insert(order, key);
        }
    }

    fn share_prefix(&mut self, key: AnswerKey) {
        let shareable = self.sequences[key].first_logits();
        let Sequence { tokens, pages, computed, .. } = &mut self.sequences[key];
        for tokens in tokens[..shareable].chunks_exact(self.limits.page_tokens) {
            let Some(page) = self.pool.share(pages.last().copied(), tokens) else { return };
            pages.push(page);
            *computed += tokens.len();
        }
    }

    /// Gives a sequence pages for all its known tokens. If too few are free, it preempts paused and later sequences.
    fn allocate_pages(&mut self, key: AnswerKey) -> bool {
        let (order, missing) = (self.sequences[key].order, self.missing_pages(&self.sequences[key]));
        while self.pool.available() < missing {
            let paused = self.running.values().rfind(|&&other| self.sequences[other].paused);
            let last = self.running.last_key_value().filter(|&(&other, _)| other > order);
            let Some(&victim) = paused.or(last.map(|(_, key)| key)) else { return false };
            self.preempt(victim);
        }
        self.sequences[key].pages.extend((0..missing).map(|_| self.pool.take()));
        true
    }

    /// Its full pages stay cached, so it recomputes only those that are evicted before it is admitted again.
    fn preempt(&mut self, key: AnswerKey) {
        self.release_pages(key);
        self.running.remove(&self.sequences[key].order);
        self.requeue(key);
        self.counts.preemptions += 1;
    }

    /// Brings `waiting` up to date with a change in the sequence.
    fn requeue(&mut self, key: AnswerKey) {
        let sequence = &self.sequences[key];
        if sequence.wants_step() && sequence.pages.is_empty() {
            self.waiting.insert(sequence.order, key);
        } else {
            self.waiting.remove(&sequence.order);
        }
        self.is_blocked = false;
    }

    fn release_pages(&mut self, key: AnswerKey) {
        let sequence = &mut self.sequences[key];
        self.pool.release(&mem::take(&mut sequence.pages));
        sequence.computed = 0;
        sequence.guesses.clear();
    }

    fn set_deadline(&mut self, key: AnswerKey, deadline: Option<Instant>) {
        if let Some(old) = mem::replace(&mut self.sequences[key].deadline, deadline) {
            self.deadlines.remove(&(old, key));
        }
        self.deadlines.extend(deadline.map(|due| (due, key)));
    }
}
