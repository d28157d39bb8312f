//! libtorch behind a safe face: devices, programs, rows of state and memory accounting.

#![allow(unsafe_code)]

mod allocator;
mod clock;
mod cuda;
mod device;
mod fault;
mod file;
mod heap;
pub mod memcheck;
mod program;
mod rows;
mod shim;
mod training;

pub use allocator::Charge;
pub use clock::thread_time;
pub use device::{Device, DeviceChoice, Memory, exit, prepare};
pub use fault::Fault;
pub use file::Format;
pub use heap::resident_bytes;
pub use program::{Mode, Program, load_operators};
pub use rows::{HostRows, Row, Rows, Source, supports};
pub use shim::torch_version;
pub use training::Training;
