//! Seeded simulations of a language model without its transport. The real worker loop, executor, token scheduler,
//! ledger and allocator run a `toy` back end with a cramped cache, on a simulated clock.
//!
//! The `driver` makes requests, computes masks late, and audits the books after every turn. Each `client` checks the
//! tokens that it gets.

mod client;
mod driver;
mod toy;

use std::sync::Arc;

use self::driver::{MEMORY_BYTES, Simulation};
use self::toy::POISON;
use crate::telemetry::Metrics;
use crate::text::Tokenizer;
use crate::text::testing::{folder, sentencepiece_json};
use crate::worker::simulation::{in_own_process, seeds};

#[test]
fn page_books_balance_and_no_sequence_reads_anothers_tokens() {
    in_own_process(MEMORY_BYTES, |device| {
        let (json, config) = (sentencepiece_json().to_string(), format!(r#"{{"eos_token_id": {POISON}}}"#));
        let tokenizer =
            Tokenizer::load(folder(&[("tokenizer.json", &json), ("config.json", &config)]).path());
        let (metrics, tokenizer) = (Metrics::default(), Arc::new(tokenizer.unwrap()));
        Simulation::new(device, &metrics, tokenizer.clone(), 1).check_charges_of_a_constraint();
        for seed in seeds(100) {
            Simulation::new(device, &metrics, tokenizer.clone(), seed).run(300);
        }
        let page = metrics.render(std::iter::empty());
        let metric = |name: &str, label: &str| {
            let line = page.lines().find(|line| line.starts_with(name) && line.contains(label));
            line.and_then(|line| line.rsplit(' ').next()?.parse::<u64>().ok())
        };
        for gauge in
            ["stepserve_sequences_active", "stepserve_kv_used_tokens", "stepserve_kv_capacity_tokens"]
        {
            assert_eq!(metric(gauge, ""), Some(0), "{gauge}");
        }
        // If one of these is rare, the simulation has stopped testing it.
        for (counter, label, least) in [
            ("stepserve_prefix_hit_tokens", "", 200),
            ("stepserve_preemptions", "", 200),
            ("stepserve_speculated_tokens", "", 600),
            ("stepserve_speculation_accepted", "", 200),
            ("stepserve_out_of_memory", "", 1),
            ("stepserve_requests_total", "\"ok\"", 200),
            ("stepserve_requests_total", "internal", 20),
            ("stepserve_requests_total", "unavailable", 20),
            ("stepserve_requests_total", "aborted", 20),
            ("stepserve_requests_total", "cancelled", 20),
        ] {
            let count = metric(counter, label);
            assert!(count >= Some(least), "{counter} {label} is {count:?}");
        }
    });
}
