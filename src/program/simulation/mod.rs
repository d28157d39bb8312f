//! Seeded simulations of a server without its transport: the real worker loop, executor, scheduler, ledger and
//! allocator run a `toy` program on a simulated clock.
//!
//! The `driver` plays the clients and audits the books after every turn. At the end, each answer is checked against a
//! plain `reference` model. `replicas` does the same for durable sequences, on two servers that share a store.

mod driver;
mod reference;
mod replicas;
mod toy;

use self::driver::{MEMORY_BYTES, Simulation};
use self::replicas::Cluster;
use crate::worker::simulation::{in_own_process, seeds};

#[test]
fn books_balance_and_every_answer_is_right_whatever_goes_wrong() {
    in_own_process(MEMORY_BYTES, |device| {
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
    in_own_process(MEMORY_BYTES, |device| {
        for seed in seeds(3) {
            Simulation::new(device, seed).run_steady_clients(2000);
        }
    });
}

#[test]
fn no_checkpoint_is_lost_and_no_client_is_rewound_while_replicas_race_crash_and_lose_their_store() {
    in_own_process(4 * MEMORY_BYTES, |device| {
        // Or the simulation has stopped testing these.
        let mut unseen = vec![
            "checkpointed",
            "resumed",
            "the store has a checkpoint",
            "`expect_position` is",
            "another replica has taken",
            "the store must be asked",
            "are not stored",
        ];
        // Some are rare enough for six seeds to miss them.
        for (runs, seed) in (1..).zip(seeds(12)) {
            let outcomes = Cluster::new(device, seed).run(6000);
            unseen.retain(|cause| !outcomes.iter().any(|outcome| outcome.contains(cause)));
            if runs >= 6 && unseen.is_empty() {
                return;
            }
        }
        panic!("no request ended with: {unseen:?}");
    });
}
