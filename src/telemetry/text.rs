//! The metrics that only language models have. Their names are public: docs/text.md lists them.

use std::time::Duration;

use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;

use super::families::{Counters, GaugeShare, Gauges, Histograms, Labels, add, histograms};
use crate::schedule::{CacheUsage, TokenCounts, TokenLimits};

pub(super) struct TextFamilies {
    first_token_seconds: Histograms,
    token_gap_seconds: Histograms,
    batch_tokens: Histograms,
    prompt_tokens: Counters,
    generated_tokens: Counters,
    prefix_hit_tokens: Counters,
    preemptions: Counters,
    speculated_tokens: Counters,
    accepted_tokens: Counters,
    kv_used: Gauges,
    kv_cached: Gauges,
    kv_capacity: Gauges,
}

impl TextFamilies {
    pub fn new(to: &mut Registry) -> Self {
        let sizes = || Histogram::new(exponential_buckets(1.0, 2.0, 14));
        let seconds = || Histogram::new(exponential_buckets(5e-4, 2.0, 19));
        Self {
            first_token_seconds: histograms(
                to,
                "time_to_first_token_seconds",
                "Time from arrival to the first token",
                seconds,
            ),
            token_gap_seconds: histograms(
                to,
                "time_between_tokens_seconds",
                "Time from one token to the next",
                seconds,
            ),
            batch_tokens: histograms(to, "batch_tokens", "Tokens computed in a step", sizes),
            prompt_tokens: add(to, "prompt_tokens", "Tokens in the prompts begun"),
            generated_tokens: add(to, "generated_tokens", "Tokens sampled"),
            prefix_hit_tokens: add(to, "prefix_hit_tokens", "Prompt tokens found in the cache"),
            preemptions: add(to, "preemptions", "Times a sequence gave up its pages"),
            speculated_tokens: add(to, "speculated_tokens", "Guessed tokens that a step checked"),
            accepted_tokens: add(to, "speculation_accepted", "Guessed tokens that were right"),
            kv_used: add(to, "kv_used_tokens", "KV cache that sequences hold"),
            kv_cached: add(to, "kv_cached_tokens", "Free KV cache that holds a prefix"),
            kv_capacity: add(to, "kv_capacity_tokens", "The size of the KV cache"),
        }
    }

    pub fn of_model(&self, labels: &Labels, sequences_active: Gauge) -> TextMetrics {
        let share = |family: &Gauges| GaugeShare::of(family.get_or_create_owned(labels));
        TextMetrics {
            first_token_seconds: self.first_token_seconds.get_or_create_owned(labels),
            token_gap_seconds: self.token_gap_seconds.get_or_create_owned(labels),
            batch_tokens: self.batch_tokens.get_or_create_owned(labels),
            prompt_tokens: self.prompt_tokens.get_or_create_owned(labels),
            generated_tokens: self.generated_tokens.get_or_create_owned(labels),
            prefix_hit_tokens: self.prefix_hit_tokens.get_or_create_owned(labels),
            preemptions: self.preemptions.get_or_create_owned(labels),
            speculated_tokens: self.speculated_tokens.get_or_create_owned(labels),
            accepted_tokens: self.accepted_tokens.get_or_create_owned(labels),
            sequences_active: GaugeShare::of(sequences_active),
            kv_used: share(&self.kv_used),
            kv_cached: share(&self.kv_cached),
            kv_capacity: share(&self.kv_capacity),
        }
    }
}

/// One executor's metrics.
pub struct TextMetrics {
    first_token_seconds: Histogram,
    token_gap_seconds: Histogram,
    batch_tokens: Histogram,
    prompt_tokens: Counter,
    generated_tokens: Counter,
    prefix_hit_tokens: Counter,
    preemptions: Counter,
    speculated_tokens: Counter,
    accepted_tokens: Counter,
    sequences_active: GaugeShare,
    kv_used: GaugeShare,
    kv_cached: GaugeShare,
    kv_capacity: GaugeShare,
}

impl TextMetrics {
    pub fn stepped(&self, tokens: usize) {
        self.batch_tokens.observe(tokens as f64);
    }

    pub fn speculated(&self, guesses: usize, accepted: u32) {
        self.speculated_tokens.inc_by(guesses as u64);
        self.accepted_tokens.inc_by(accepted.into());
    }

    pub fn first_token(&self, since_arrival: Duration) {
        self.generated_tokens.inc();
        self.first_token_seconds.observe(since_arrival.as_secs_f64());
    }

    /// It came with its request's first token, which has been timed.
    pub fn first_token_of_another_choice(&self) {
        self.generated_tokens.inc();
    }

    pub fn later_token(&self, since_previous: Duration) {
        self.generated_tokens.inc();
        self.token_gap_seconds.observe(since_previous.as_secs_f64());
    }

    pub fn publish(&mut self, limits: &TokenLimits, usage: CacheUsage, counts: TokenCounts) {
        self.prompt_tokens.inc_by(counts.prompt_tokens);
        self.prefix_hit_tokens.inc_by(counts.prefix_hit_tokens);
        self.preemptions.inc_by(counts.preemptions);
        self.sequences_active.set(usage.sequences);
        self.kv_used.set(usage.held_pages * limits.page_tokens);
        self.kv_cached.set(usage.idle_pages * limits.page_tokens);
        self.kv_capacity.set(limits.cache_tokens());
    }
}
