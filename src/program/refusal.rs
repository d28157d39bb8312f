//! What a client is told when its request lacks room or time, and whether it may try again.

use super::task::Task;
use crate::api::units::show_size;
use crate::api::{Error, quoted};
use crate::memory::Purpose;
use crate::schedule::Refusal;
use crate::torch::Device;
use crate::worker::Context;

/// One row alone did not fit. Whether it ever could depends on how much is others' for a while.
pub fn out_of_memory(task: &Task, shortfall_bytes: usize, context: &Context) -> Error {
    let own_bytes: usize = task
        .rollout
        .iter()
        .flat_map(|rollout| rollout.rows.iter().map(|row| row.state.bytes(rollout.plan.extent)))
        .sum();
    let device = task.version().run_settings.device;
    let (memory, ledger) = (device.memory(), device.ledger());
    let limit = show_size(memory.limit_bytes);
    let holder = if context.is_beside_a_load() {
        "a model that is loading holds"
    } else if ledger.total_bytes(Purpose::State).saturating_sub(own_bytes) > shortfall_bytes {
        "other sequences hold"
    } else {
        let needed = show_size(memory.free_bytes() + own_bytes + shortfall_bytes);
        return Error::TooLarge(format!(
            "out of memory: a step of one row needs at least {needed} with its request's state, and the {limit} of \
             --memory leaves {} beside {}",
            show_size(context.budget.capacity_bytes),
            lasting_holders(device)
        ));
    };
    let message = format!("out of memory: {holder} what a step needs of the {limit} of --memory");
    Error::interrupted(task.committed(), message)
}

pub fn explain(task: &Task, refusal: Refusal, context: &Context) -> Error {
    let manifest = &task.version().manifest;
    let demand = task.rollout.as_ref().map(|rollout| rollout.needs(task.version()).least).unwrap_or_default();
    let (needed, free) =
        (show_size(demand.state_bytes + demand.step_bytes), show_size(context.budget.capacity_bytes));
    let most = manifest.max_sequences;
    match refusal {
        Refusal::TimedOut => Error::timed_out(),
        Refusal::Stalled => Error::Aborted(format!(
            "the client stayed behind for {:?} (stall_timeout)",
            manifest.stall_timeout
        )),
        Refusal::RowsHeld => Error::Unavailable(format!(
            "no room: client-driven sequences hold the {most} rows of max_sequences"
        )),
        Refusal::BytesHeld => Error::Unavailable(format!(
            "no room: it needs {needed}, and client-driven sequences hold what --memory allows"
        )),
        Refusal::NeverRows => {
            Error::TooLarge(format!("it has {} rows, and max_sequences is {most}", demand.rows))
        }
        Refusal::NeverBytes => {
            let holders = lasting_holders(task.version().run_settings.device);
            Error::TooLarge(format!("it needs {needed}, and --memory leaves {free} beside {holders}"))
        }
    }
}

/// What holds the memory that no request can have, naming a program that has kept a noticeable share of it.
fn lasting_holders(device: Device) -> String {
    let ledger = device.ledger();
    let retained = ledger
        .balances()
        .into_iter()
        .filter(|&(_, purpose, bytes)| purpose == Purpose::Retained && bytes > ledger.limit_bytes() / 16);
    match retained.max_by_key(|&(_, _, bytes)| bytes) {
        Some((model, _, bytes)) => {
            format!(
                "the weights and the {} that model {} has kept from its steps",
                show_size(bytes),
                quoted(&model)
            )
        }
        None => "the weights".into(),
    }
}
