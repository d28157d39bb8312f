//! The operating system: the process's limits, clocks, memory, libraries and environment.

#![allow(unsafe_code)]

mod clock;
mod cpu;
mod crash;
mod environment;
mod limits;
mod memory;
mod process;
mod shared_memory;
mod signals;
mod temporary;

pub use clock::{CoreTime, team_core_time, thread_core_time, thread_time};
pub use cpu::has_cpu_feature;
pub use crash::{SignalStack, report_crashes, thread_name};
pub use environment::spinning_is_set_by_user;
pub use limits::Limits;
pub use memory::{resident_bytes, trim_heaps, trim_rust_heap};
pub use process::{describe_exit, exit, load_library, lower_thread_priority};
pub use shared_memory::SharedFile;
pub use signals::{StopSignal, StopSignals, survive_file_size_limit};
pub use temporary::TemporaryFolder;
