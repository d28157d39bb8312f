//! The process's resident memory, and the two heaps that hold on to freed pages.

use std::fs;

/// Zero where the system does not say.
pub fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let figure = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    figure.and_then(|kibibytes| kibibytes.parse::<usize>().ok()).unwrap_or_default() << 10
}

/// Returns the free pages of both heaps to the system: glibc's, which libtorch uses, and Rust's.
pub fn trim_heaps() {
    // SAFETY: it has no preconditions.
    unsafe { libc::malloc_trim(0) };
    trim_rust_heap();
}

/// Left alone, mimalloc returns pages only during later allocations, which an idle server never makes.
pub fn trim_rust_heap() {
    mimalloc::collect(true);
}
