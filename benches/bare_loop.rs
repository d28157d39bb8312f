//! The ceiling for rollouts: the GRU workload's batch of 32, fed straight back with no server around it.
//!
//! `cargo bench --bench bare_loop -- PROGRAM_FILE THREADS SECONDS`

// The library keeps these modules private, so they are compiled in again, and mostly go unused.
#![allow(dead_code, unused_imports, unused_macros)]

#[path = "../src/api/mod.rs"]
mod api;
#[path = "../src/memory/mod.rs"]
mod memory;
#[path = "../src/sys/mod.rs"]
mod sys;
#[path = "../src/torch/mod.rs"]
mod torch;

use std::error::Error;
use std::time::{Duration, Instant};

// For the C++ shim, which is linked through it.
use stepserve as _;
use tch::{Kind, Tensor};
use torch::{DeviceChoice, Mode, Program};

const ROWS: i64 = 32;

fn main() -> Result<(), Box<dyn Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).filter(|argument| argument != "--bench").collect();
    let [program, threads, seconds] = &arguments[..] else {
        return Err("usage: PROGRAM_FILE THREADS SECONDS".into());
    };
    let device = torch::prepare(DeviceChoice::Cpu, threads.parse()?, None, usize::MAX)?.cpu;
    device.attach().map_err(|fault| fault.to_string())?;
    let program = Program::load(program.as_ref(), device)?;

    let batches_per_second = |duration: Duration| -> Result<f64, Box<dyn Error>> {
        let options = (Kind::Float, device.to_tch());
        let mut state = vec![Tensor::f_randn([ROWS, 64], options)?, Tensor::f_zeros([ROWS, 256], options)?];
        let (began, mut batches) = (Instant::now(), 0);
        while began.elapsed() < duration {
            let outputs = program.run(Mode::Inference, state).map_err(|fault| fault.to_string())?;
            state = outputs.into_iter().map(|output| output.tensor).collect();
            batches += 1;
        }
        Ok(f64::from(batches) / began.elapsed().as_secs_f64())
    };
    batches_per_second(Duration::from_millis(200))?;
    let steps_per_second = batches_per_second(Duration::from_secs_f64(seconds.parse()?))? * ROWS as f64;
    println!("{}", serde_json::json!({ "steps_per_second": steps_per_second }));
    Ok(())
}
