//! What the executors' simulations share. Seeds count up from `STEPSERVE_SIMULATION_SEED`, or from 0.

use std::cell::Cell;
use std::process::Command;
use std::time::{Duration, Instant};
use std::{env, thread};

use super::{Worker, WorkerLoop, WorkerSettings};
use crate::torch::{self, Device, DeviceChoice};

const SEED_VARIABLE: &str = "STEPSERVE_SIMULATION_SEED";
const CHILD_VARIABLE: &str = "STEPSERVE_SIMULATION_CHILD";

thread_local! {
    /// Far ahead of the real clock, by which the queue would discard unread answers.
    pub static NOW: Cell<Instant> = Cell::new(Instant::now() + Duration::from_hours(24));
    static TICK: Cell<Duration> = Cell::default();
}

/// A worker to be turned by hand. Each reading of its clock adds `tick` to `NOW`, so a step takes some time.
pub fn simulated_worker(device: Device, tick: Duration) -> (Worker, WorkerLoop) {
    TICK.set(tick);
    Worker::new(device, WorkerSettings::default(), || {
        NOW.set(NOW.get() + TICK.get());
        NOW.get()
    })
}

/// Runs the calling test again in a process of its own, because the allocator and its budget are global.
pub fn in_own_process(memory_bytes: usize, test: impl FnOnce(Device)) {
    if env::var_os(CHILD_VARIABLE).is_some() {
        return test(torch::prepare(DeviceChoice::Cpu, 1, Some(memory_bytes), 0).unwrap().cpu);
    }
    let mut child = Command::new(env::current_exe().unwrap());
    child.args(["--exact", thread::current().name().unwrap(), "--nocapture"]).env(CHILD_VARIABLE, "1");
    let output = child.output().unwrap();
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let replay = stdout.lines().rfind(|line| line.starts_with(SEED_VARIABLE)).unwrap_or_default();
    assert!(output.status.success() && stdout.contains(" 1 passed"), "{stderr}\nreplay it with {replay}");
}

/// Prints each seed as it is taken, so that even a crash names it.
pub fn seeds(count: u64) -> impl Iterator<Item = u64> {
    let first: u64 = env::var(SEED_VARIABLE).map_or(0, |seed| seed.parse().expect("a seed is a number"));
    (0..count)
        .map(move |index| first.wrapping_add(index))
        .inspect(|seed| println!("\n{SEED_VARIABLE}={seed}"))
}
