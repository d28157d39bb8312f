//! libtorch behind a safe face: devices, programs, rows of state and memory accounting.

#![allow(unsafe_code)]

mod allocator;
mod archive;
mod block;
mod cuda;
mod device;
mod fault;
mod format;
mod gather;
mod graph;
pub mod memcheck;
mod meter;
mod noise;
mod operators;
mod poison;
mod program;
mod rows;
mod shim;
mod state;
mod target;
mod training;
mod unpack;

pub use allocator::HostCharge;
pub use device::{Device, DeviceChoice, Devices, prepare};
pub use fault::{Fault, FaultReason, uncaught_exception};
pub use format::{Format, compiled_for};
pub use gather::RowSource;
pub use graph::{Graph, STEPS_BEFORE_RECAPTURE, between_captures, bucket_size};
pub use meter::MemoryMeter;
pub use noise::NoiseKernel;
pub use operators::load_operators;
pub use poison::survive_poisoned_frees;
pub use program::{Output, Program};
pub use rows::{HostRows, Location, Rows, scalar, supports};
pub use shim::{Effects, Mode, TrainingLayers, torch_version};
pub use state::{Row, RowGroup, StateStore};
