//! libtorch behind a safe face: devices, programs, rows of state and memory accounting.

#![allow(unsafe_code)]

mod allocator;
mod cuda;
mod device;
mod fault;
mod file;
mod graph;
pub mod memcheck;
mod meter;
mod poison;
mod program;
mod rows;
mod shim;
mod state;
mod training;

pub use allocator::Charge;
pub use device::{Device, DeviceChoice, Memory, prepare};
pub use fault::{Fault, FaultReason, uncaught_exception};
pub use file::{Format, compiled_for};
pub use graph::{Graph, between_captures};
pub use meter::Meter;
pub use poison::survive_poisoned_frees;
pub use program::{Effects, Mode, Output, Program, load_operators};
pub use rows::{HostRows, Location, Rows, Source, scalar, supports};
pub use shim::torch_version;
pub use state::{Group, Row, StateStore};
pub use training::Training;

pub use crate::sys::{CoreTime, resident_bytes, team_core_time, thread_time};
