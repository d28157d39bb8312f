//! Log-probabilities of the model's own distribution, before penalties, temperature and filters.

use super::select::{self, Candidate};
use crate::kernels::logits::log_sum_exp;

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Logprob {
    pub token: u32,
    pub logprob: f32,
    /// From 1. Among equals the lower id goes first.
    pub rank: u32,
}

/// Of a row of logits that holds no NaN.
pub struct LogSoftmax<'a> {
    logits: &'a [f32],
    log_total: f32,
}

impl<'a> LogSoftmax<'a> {
    pub fn new(logits: &'a [f32]) -> Self {
        Self { logits, log_total: log_sum_exp(logits) }
    }

    /// Always finite, since JSON has no infinity.
    pub fn logprob(&self, token: u32) -> f32 {
        (self.logits[token as usize] - self.log_total).max(f32::MIN)
    }

    /// `chosen`, then the others among the `count` likeliest in order.
    pub fn report(&self, chosen: u32, count: usize, candidates: &mut Vec<Candidate>) -> Vec<Logprob> {
        select::largest(self.logits, count, candidates);
        candidates.sort_unstable_by(Candidate::order);
        let top = candidates.iter().map(|candidate| candidate.token).zip(1..);
        let first =
            top.clone().find(|&(token, _)| token == chosen).unwrap_or_else(|| (chosen, self.rank(chosen)));
        let ranked = [first].into_iter().chain(top.filter(|&(token, _)| token != chosen));
        ranked.map(|(token, rank)| Logprob { token, logprob: self.logprob(token), rank }).collect()
    }

    fn rank(&self, token: u32) -> u32 {
        let (before, after) = self.logits.split_at(token as usize);
        let own = after[0];
        let ahead_before: u32 = before.iter().map(|&logit| u32::from(logit >= own)).sum();
        let ahead_after: u32 = after.iter().map(|&logit| u32::from(logit > own)).sum();
        1 + ahead_before + ahead_after
    }
}
