//! A simulated client, which knows what each token of its answers must be.

use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use super::toy::{POISON, logit_after};
use crate::api::Error;
use crate::llm::{Finish, GeneratedToken, Logprob};
use crate::worker::reply::{MESSAGE_OVERHEAD_BYTES, ReplyItem, ReplyReceiver, WINDOW_BYTES};
use crate::worker::simulation::NOW;

pub const STALL_TIMEOUT: Duration = Duration::from_millis(30);
pub const EVERY_THIRD_IS_1: &str = "start: (<[0-1]> <[0-1]> <[1]>)*";

/// A request that has not ended, and what would excuse its failure.
pub struct Client {
    pub answers: ReplyReceiver<GeneratedToken>,
    pub prompt: Vec<u32>,
    /// What it has read of each.
    pub choices: Vec<Vec<u32>>,
    pub max_tokens: usize,
    /// It asked for its prompt's log-probabilities.
    pub is_scored: bool,
    pub is_constrained: bool,
    pub start_by: Option<Instant>,
    pub reads_slowly: bool,
    /// The most that a step can check for it.
    pub guesses: usize,
    pub last_read: Instant,
    pub lacked_memory: bool,
}

impl Client {
    pub fn withdraw(&mut self) {
        if self.answers.withdraw() {
            self.start_by = Some(NOW.get());
        }
    }

    /// Takes and checks all that has been sent. False once the request has ended.
    pub fn read(&mut self) -> bool {
        let (mut unread_bytes, mut beyond_window) = (0, 0);
        while let Poll::Ready(event) = self.answers.poll_next(&mut Context::from_waker(Waker::noop())) {
            let generated = match event {
                Ok(generated) => generated,
                Err(error) => {
                    assert!(self.excuses(&error, unread_bytes), "{:?} failed: {error}", self.prompt);
                    return false;
                }
            };
            // Other choices and right guesses may have been in the step that filled the window.
            beyond_window += usize::from(unread_bytes >= WINDOW_BYTES);
            assert!(
                beyond_window < self.choices.len() + self.guesses,
                "it stepped for a reader that had fallen behind"
            );
            unread_bytes += generated.bytes() + MESSAGE_OVERHEAD_BYTES;
            self.accept(&generated);
            if generated.is_last() {
                return false;
            }
        }
        self.last_read = NOW.get();
        true
    }

    fn has_tokens(&self) -> bool {
        self.choices.iter().any(|choice| !choice.is_empty())
    }

    fn accept(&mut self, generated: &GeneratedToken) {
        assert!(!self.prompt.contains(&POISON));
        let scored: Vec<_> = generated.prompt_logprobs.iter().map(|entry| entry.token).collect();
        assert_eq!(scored, if self.is_scored && !self.has_tokens() { &self.prompt[..] } else { &[] });
        for (position, entry) in generated.prompt_logprobs.iter().enumerate().skip(1) {
            check(&self.prompt[..position], entry.token, &entry.logprobs);
        }

        let choice = &mut self.choices[generated.index];
        let before = [&self.prompt[..], choice].concat();
        let is_forced = self.is_constrained && choice.len() % 3 == 2;
        assert_eq!(generated.token, u32::from(is_forced || logit_after(&before) > 0.0), "after {before:?}");
        check(&before, generated.token, &generated.logprobs);
        choice.push(generated.token);
        assert_eq!(generated.finish, (choice.len() == self.max_tokens).then_some(Finish::Length));
        assert_eq!(generated.last, self.choices.iter().all(|choice| choice.len() == self.max_tokens));
    }

    fn excuses(&self, error: &Error, unread_bytes: usize) -> bool {
        let now = NOW.get();
        let stalled = unread_bytes >= WINDOW_BYTES && now - self.last_read >= STALL_TIMEOUT;
        match error {
            Error::Internal(_) => self.prompt.contains(&POISON),
            Error::TooLarge(_) => self.lacked_memory,
            Error::Aborted(_) => stalled,
            _ => {
                *error == Error::timed_out()
                    && !self.has_tokens()
                    && self.start_by.is_some_and(|due| due <= now)
            }
        }
    }
}

fn check(before: &[u32], token: u32, logprobs: &[Logprob]) {
    let lead = if token == 1 { logit_after(before) } else { -logit_after(before) };
    let is_right = logprobs[0].token == token && (logprobs[0].logprob + (-lead).exp().ln_1p()).abs() < 1e-5;
    assert!(is_right, "{logprobs:?} is wrong after {before:?}");
}
