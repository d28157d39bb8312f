//! Seeded simulations of a language model without its transport. The real worker loop, executor, token scheduler,
//! ledger and allocator run a `toy` back end with a cramped cache, on a simulated clock.
//!
//! The `driver` plays the clients, checks each token that they get, and audits the books after every turn. Seeds count
//! up from `STEPSERVE_SIMULATION_SEED`, or from 0.

mod driver;
mod toy;

use std::env;
use std::process::Command;

use self::driver::{MEMORY_BYTES, Simulation};
use crate::telemetry::Metrics;
use crate::text::testing::sentencepiece;
use crate::torch::{self, Device, DeviceChoice};

const SEED_VARIABLE: &str = "STEPSERVE_SIMULATION_SEED";
const CHILD_VARIABLE: &str = "STEPSERVE_SIMULATION_CHILD";

/// Runs the test of this name again in a process of its own, because the allocator and its budget are global.
fn in_own_process(name: &str, test: impl FnOnce(Device)) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return test(torch::prepare(DeviceChoice::Cpu, 1, Some(MEMORY_BYTES), 0).unwrap().cpu);
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", &format!("llm::simulation::{name}"), "--nocapture"]).env(CHILD_VARIABLE, "1");
    let output = child.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let replay = stdout.lines().rfind(|line| line.starts_with(SEED_VARIABLE)).unwrap_or_default();
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stderr}\nreplay it with {replay}");
}

/// Prints each seed as it is taken, so that even a crash names it.
fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let first: u64 = env::var(SEED_VARIABLE).map_or(0, |seed| seed.parse().expect("a seed is a number"));
    (0..count)
        .map(move |index| first.wrapping_add(index))
        .inspect(|seed| println!("\n{SEED_VARIABLE}={seed}"))
}

#[test]
fn page_books_balance_and_no_sequence_reads_anothers_tokens() {
    in_own_process("page_books_balance_and_no_sequence_reads_anothers_tokens", |device| {
        let (metrics, tokenizer) = (Metrics::new(device), sentencepiece());
        for seed in seeds(100) {
            Simulation::new(device, &metrics, tokenizer.clone(), seed).run(300);
        }
        let page = metrics.render();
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
