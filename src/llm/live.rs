//! The executor's live requests: their choices in the scheduler, the tokens that logits give them, and how they end.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use slotmap::SlotMap;

use super::choice::{Choice, GeneratedToken, PromptToken};
use super::language_model::LanguageModel;
use super::model::Prediction;
use super::sampling::{Draw, Scratch};
use super::speculation::{self, Guesser};
use super::task::{Task, TextJob, TextSubmission};
use crate::api::Result;
use crate::schedule::{AnswerKey, Chunk, RequestKey, TokenScheduler};
use crate::telemetry::{TextMetrics, Timing};
use crate::worker::Wakeup;

/// What a matcher keeps for each token that it has passed.
pub(super) const MATCHER_TOKEN_BYTES: usize = 512;

pub(super) struct Answer {
    pub request: RequestKey,
    choice: Choice,
}

/// A choice's next token, which has yet to be sent.
pub(super) type Sampled = (AnswerKey, Result<GeneratedToken>);

pub(super) struct LiveRequests {
    model: Arc<LanguageModel>,
    pub scheduler: TokenScheduler<Answer>,
    pub tasks: SlotMap<RequestKey, Task>,
    /// Logits that were ready before their masks. Those choices sit steps out meanwhile.
    unmasked: Vec<(AnswerKey, Vec<f32>)>,
    pub wakeup: Wakeup,
    scratch: Scratch,
    pub metrics: TextMetrics,
    steps: u64,
}

impl LiveRequests {
    pub fn new(model: Arc<LanguageModel>, metrics: TextMetrics) -> Self {
        let scheduler = TokenScheduler::new(model.limits.current());
        let (tasks, unmasked, wakeup, scratch, steps) = Default::default();
        Self { model, scheduler, tasks, unmasked, wakeup, scratch, metrics, steps }
    }

    pub fn add(&mut self, job: TextJob) -> RequestKey {
        let request = self.tasks.insert(Task::new(job));
        let Task { submission, replier, answers, prompt_logprobs, .. } = &mut self.tasks[request];
        let TextSubmission { prompt, rank, start_by, choices, constraint, .. } = submission;
        assert!(constraint.is_none(), "a constraint is compiled before its request is queued");
        let (first, answer) = (prompt[0], Answer { request, choice: choices.remove(0) });
        let key = self.scheduler.submit(mem::take(prompt), *rank, *start_by, answer);
        if submission.prompt_logprobs.is_some() {
            self.scheduler.score_prompt(key);
            prompt_logprobs.push(PromptToken { token: first, logprobs: Vec::new() });
        }
        answers.push(key);
        replier.bind(request);
        request
    }

    /// `None` once that choice has ended, as it does when another of its request fails.
    pub fn request_of(&self, key: AnswerKey) -> Option<RequestKey> {
        self.scheduler.get(key).map(|answer| answer.request)
    }

    /// Fills what a planned step has to spare with the guesses that are likely to pay.
    pub fn add_guesses(&mut self, chunks: &mut [Chunk]) {
        let known_tokens = chunks.iter().map(Chunk::tokens).sum();
        let room = speculation::room_beside(known_tokens).min(self.scheduler.spare_tokens(chunks));
        if room == 0 || !self.model.settings.speculate {
            return;
        }
        let offer = |chunk: &Chunk| {
            let most = self.scheduler.spare_slots(chunk).min(room);
            let (Answer { request, choice }, tokens) = self.scheduler.get_mut_with_tokens(chunk.key);
            // Before the first token, the logits are shared with the request's other choices.
            if choice.last_token.is_none() {
                return Vec::new();
            }
            choice.guesser.take_if(|guesser| charge_index(&mut self.tasks[*request], guesser).is_err());
            choice.guesser.as_mut().map(|guesser| guesser.guess(tokens, most)).unwrap_or_default()
        };
        let offers: Vec<_> = chunks.iter().map(offer).collect();
        let counts = speculation::choose(&offers, known_tokens, room);
        for ((chunk, offer), count) in
            chunks.iter_mut().zip(offers).zip(counts).filter(|&(_, count)| count > 0)
        {
            self.scheduler.guess(chunk, offer[..count].iter().map(|guess| guess.token));
        }
    }

    /// For each row of a planned step's logits, the draw that a back end may make in place of returning them.
    pub fn draws(&self, chunks: &[Chunk]) -> Vec<Option<Draw>> {
        let mut draws = Vec::new();
        for chunk in chunks {
            let Answer { request, choice } =
                self.scheduler.get(chunk.key).expect("a step holds only live choices");
            let own_row = draws.len() + chunk.scores.len();
            draws.resize(draws.len() + chunk.logit_rows(), None);
            // The choices that have yet to begin will need the prompt's logits too.
            if chunk.samples && self.tasks[*request].submission.choices.is_empty() {
                draws[own_row] = choice.draw();
            }
        }
        draws
    }

    /// Takes in a step that has been computed.
    pub fn commit(&mut self, chunks: &[Chunk], predictions: Vec<Prediction>) -> Vec<Sampled> {
        let (mut rows, mut sampled) = (predictions.into_iter(), Vec::new());
        let mut next_row = || rows.next().expect("there is a row for each that asked");
        for chunk in chunks {
            self.scheduler.commit(chunk);
            let request = self.request_of(chunk.key).expect("a step holds only live choices");
            let task = &mut self.tasks[request];
            for position in chunk.scores.clone() {
                let (token, top) =
                    (self.scheduler.tokens(chunk.key)[position + 1], task.submission.prompt_logprobs);
                let logprobs = self.scratch.score(next_row().into_logits(), token, top.unwrap_or_default());
                task.prompt_logprobs.push(PromptToken { token, logprobs });
            }
            if !chunk.samples {
                continue;
            }
            // Every choice draws its first token from the prompt's logits.
            let others = mem::take(&mut task.submission.choices).into_iter();
            let forks: Vec<_> =
                others.map(|choice| self.scheduler.fork(chunk.key, Answer { request, choice })).collect();
            task.answers.extend(&forks);
            if forks.is_empty() {
                sampled.extend(self.sample(chunk.key, next_row()));
            } else {
                let row = next_row().into_logits();
                let original = row.to_vec();
                for key in [chunk.key].into_iter().chain(forks) {
                    row.copy_from_slice(&original);
                    sampled.extend(self.sample(key, Prediction::Logits(row)));
                }
            }
            self.check_guesses(chunk, &mut next_row, &mut sampled);
        }
        sampled
    }

    /// Goes on sampling for as long as each token is the one that was guessed. `sampled` ends with the chunk's first.
    fn check_guesses<'a>(
        &mut self,
        chunk: &Chunk,
        mut next_row: impl FnMut() -> Prediction<'a>,
        sampled: &mut Vec<Sampled>,
    ) {
        let choice = &mut self.scheduler.get_mut(chunk.key).expect("a step holds only live choices").choice;
        let mut is_right = true;
        for &guess in chunk.guesses() {
            let row = next_row();
            is_right &=
                matches!(sampled.last(), Some((_, Ok(last))) if last.token == guess && last.finish.is_none());
            if is_right {
                sampled.push((chunk.key, choice.next_token(row, &mut self.scratch)));
                choice.unsent_guesses += 1;
            }
        }
        self.metrics.speculated(chunk.guesses().len(), choice.unsent_guesses);
    }

    /// Adds a step that has just been committed to each of its requests, once.
    pub fn add_timing(&mut self, chunks: &[Chunk], began: Instant, timing: Timing) {
        self.steps += 1;
        for request in chunks.iter().filter_map(|chunk| Some(self.scheduler.get(chunk.key)?.request)) {
            let task = &mut self.tasks[request];
            task.first_step.get_or_insert(began);
            if mem::replace(&mut task.timed_step, self.steps) != self.steps {
                task.timing += timing;
            }
        }
    }

    /// The tokens of those choices whose late masks have come.
    pub fn sample_unmasked(&mut self) -> Vec<Sampled> {
        let is_ready = |(key, _): &mut (AnswerKey, _)| {
            self.scheduler.get(*key).is_none_or(|answer| answer.choice.can_sample(&self.wakeup))
        };
        let ready: Vec<_> = self.unmasked.extract_if(.., is_ready).collect();
        ready
            .into_iter()
            .filter_map(|(key, mut logits)| self.sample(key, Prediction::Logits(&mut logits)))
            .collect()
    }

    fn sample(&mut self, key: AnswerKey, prediction: Prediction) -> Option<Sampled> {
        let choice = &mut self.scheduler.get_mut(key)?.choice;
        if !choice.can_sample(&self.wakeup) {
            self.unmasked.push((key, prediction.into_logits().to_vec()));
            return None;
        }
        Some((key, choice.next_token(prediction, &mut self.scratch)))
    }

    /// Sends a new token, and lines up its choice's next step unless it was the last.
    pub fn emit(&mut self, (key, generated): Sampled, now: Instant) {
        let Some(Answer { request, choice }) = self.scheduler.get_mut(key) else { return };
        let (request, task) = (*request, &mut self.tasks[*request]);
        let mut generated = match generated.and_then(|token| charge_grammar(task, choice).map(|()| token)) {
            Ok(generated) => generated,
            Err(error) => return self.finish(request, Err(error), now),
        };
        // The tokens of one step share its time equally, so that the histogram shows the pace of the stream.
        let gap = choice.last_token.map(|previous| (now - previous) / (choice.unsent_guesses + 1));
        choice.last_token = Some(choice.last_token.zip(gap).map_or(now, |(previous, gap)| previous + gap));
        choice.unsent_guesses = choice.unsent_guesses.saturating_sub(1);
        match (mem::replace(&mut task.has_tokens, true), gap) {
            (false, _) => {
                generated.text.insert_str(0, &mem::take(&mut task.submission.echo));
                generated.prompt_logprobs = mem::take(&mut task.prompt_logprobs);
                self.metrics.first_token(now.saturating_duration_since(task.submission.arrived));
            }
            (true, None) => self.metrics.first_token_of_another_choice(),
            (true, Some(gap)) => self.metrics.later_token(gap),
        }
        if generated.finish.is_none() {
            choice.masks.iter().for_each(|masks| masks.advance(generated.token));
            self.scheduler.push(key, generated.token);
        } else if task.answers.len() > 1 {
            task.answers.retain(|&other| other != key);
            self.scheduler.finish(key);
        } else {
            return self.finish(request, Ok(GeneratedToken { last: true, ..generated }), now);
        }
        task.replier.send(Ok(generated));
        if !task.replier.has_room() {
            let give_up = now + self.model.settings.stall_timeout;
            task.answers.iter().for_each(|&key| self.scheduler.pause(key, give_up));
        }
    }

    /// The client has gone, or has caught up on its reading.
    pub fn notice(&mut self, request: RequestKey, now: Instant) {
        let Some(task) = self.tasks.get_mut(request) else { return };
        if task.replier.is_closed() {
            self.cancel(request, now);
        } else if task.replier.has_room() {
            task.answers.iter().for_each(|&key| self.scheduler.resume(key));
        }
    }

    pub fn cancel(&mut self, request: RequestKey, now: Instant) {
        let error = self.tasks[request].replier.cancellation_error();
        self.finish(request, Err(error), now);
    }

    /// Every request ends here. Pages and metrics are updated before the client hears, so it never sees stale ones.
    pub fn finish(&mut self, request: RequestKey, outcome: Result<GeneratedToken>, now: Instant) {
        let Task { submission, replier, answers, timing, first_step, .. } =
            self.tasks.remove(request).expect("a request finishes once");
        answers.into_iter().for_each(|key| drop(self.scheduler.finish(key)));
        self.publish_metrics();
        let since_arrival = |time: Instant| time.saturating_duration_since(submission.arrived);
        let timing = Timing { queue: since_arrival(first_step.unwrap_or(now)), ..timing };
        let counted = outcome.as_ref().map(|_| (1, timing));
        self.model.metrics.count_request(&self.model.statistics, counted, since_arrival(now));
        replier.finish(outcome, now, self.model.settings.stall_timeout);
    }

    pub fn publish_metrics(&mut self) {
        self.metrics.publish(
            &self.model.limits.current(),
            self.scheduler.usage(),
            self.scheduler.take_counts(),
        );
    }
}

/// It is not charged on admission, since a request that waits or shares a full batch never builds one.
fn charge_index(task: &mut Task, guesser: &Guesser) -> Result<()> {
    let Some(bytes) = guesser.unallocated_bytes() else { return Ok(()) };
    task.replier.reserve(task.submission.bytes() + bytes, task.has_tokens)?;
    task.submission.held_bytes += bytes;
    Ok(())
}

/// A matcher grows with each token, and its grammar's tables grow as they are used.
fn charge_grammar(task: &mut Task, choice: &Choice) -> Result<()> {
    if choice.masks.is_none() {
        return Ok(());
    }
    task.submission.held_bytes += MATCHER_TOKEN_BYTES;
    task.submission.grammar_bytes = task.submission.grammar_bytes.max(choice.grammar_bytes);
    task.replier.reserve(task.submission.bytes(), task.has_tokens)
}
