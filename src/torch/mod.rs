//! libtorch behind a safe face: devices, programs, rows of state and memory accounting.

#![allow(unsafe_code)]

mod allocator;
mod cuda;
mod device;
mod fault;
mod format;
mod graph;
pub mod memcheck;
mod meter;
mod poison;
mod program;
mod rows;
mod shim;
mod state;
// benches/bare_loop.rs includes this module without `crate::sys`.
#[allow(clippy::duplicate_mod)]
#[path = "../sys/mod.rs"]
mod sys;
mod training;

pub use allocator::Charge;
pub use device::{Device, DeviceChoice, Devices, Memory, prepare};
pub use fault::{Fault, FaultReason, uncaught_exception};
pub use format::{Format, compiled_for};
pub use graph::{Graph, between_captures};
pub use meter::MemoryMeter as Meter;
pub use poison::survive_poisoned_frees;
pub use program::{Effects, Mode, Output, Program, load_operators};
pub use rows::{HostRows, Location, Rows, Source, scalar, supports};
pub use shim::torch_version;
pub use state::{Group, Row, StateStore};
pub use sys::{CoreTime, resident_bytes, team_core_time, thread_time};
pub use training::TrainingLayers;
