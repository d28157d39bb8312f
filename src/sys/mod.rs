//! The operating system: the process's limits, clocks, memory, signals and environment.
