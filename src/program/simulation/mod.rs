//! Seeded simulations of a server without its transport: the real worker loop, executor, scheduler, ledger and
//! allocator run a `toy` program on a simulated clock.
//!
//! The `driver` plays the clients and audits the books after every turn. At the end, each answer is checked against a
//! plain `reference` model. Seeds count up from `STEPSERVE_SIMULATION_SEED`, or from 0.

mod driver;
mod reference;
mod toy;

use std::env;
use std::process::Command;

use self::driver::{MEMORY_BYTES, Simulation};
use crate::torch::{self, Device, DeviceChoice};

const SEED_VARIABLE: &str = "STEPSERVE_SIMULATION_SEED";
const CHILD_VARIABLE: &str = "STEPSERVE_SIMULATION_CHILD";

/// Runs the test of this name again in a process of its own, because the allocator and its budget are global.
fn in_own_process(name: &str, test: impl FnOnce(Device)) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return test(torch::prepare(DeviceChoice::Cpu, 1, Some(MEMORY_BYTES), 0).unwrap().cpu);
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", &format!("program::simulation::{name}"), "--nocapture"]).env(CHILD_VARIABLE, "1");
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
fn books_balance_and_every_answer_is_right_whatever_goes_wrong() {
    in_own_process("books_balance_and_every_answer_is_right_whatever_goes_wrong", |device| {
        let errors: Vec<_> =
            seeds(12).flat_map(|seed| Simulation::new(device, seed).run_with_faults(1500)).collect();
        // Or the simulation has stopped testing these.
        for cause in [
            "the program raised",
            "it is unknown",
            "its `timeout` passed",
            "(stall_timeout)",
            "rows of max_sequences",
            "and max_sequences is",
            "client-driven sequences hold what --memory allows",
            "a step of one row needs at least",
        ] {
            assert!(
                errors.iter().any(|error| error.to_string().contains(cause)),
                "no request ended with: {cause}"
            );
        }
    });
}

#[test]
fn no_size_priority_or_model_starves_among_clients_that_never_pause() {
    in_own_process("no_size_priority_or_model_starves_among_clients_that_never_pause", |device| {
        for seed in seeds(3) {
            Simulation::new(device, seed).run_steady_clients(2000);
        }
    });
}
