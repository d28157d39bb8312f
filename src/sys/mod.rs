//! The operating system: the process's limits, clocks, memory, libraries and environment.

#![allow(unsafe_code)]
// `torch` uses its own copy of this module.
#![allow(unused)]

mod clock;
mod environment;
mod limits;
mod memory;
mod process;

pub use clock::{CoreTime, team_core_time, thread_core_time, thread_time};
pub use environment::spinning_is_set_by_user;
pub use limits::{Limits, cpu_flags};
pub use memory::{resident_bytes, trim_heaps, trim_rust_heap};
pub use process::{describe_exit, exit, load_library};
