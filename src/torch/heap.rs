//! The process's memory beyond tensors: what the system sees, and the heaps that hold on to freed pages.

use std::fs;

/// Zero where the system does not say.
pub fn resident_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let figure = status.lines().find_map(|line| line.strip_prefix("VmRSS:")?.split_whitespace().next());
    figure.and_then(|kibibytes| kibibytes.parse::<usize>().ok()).unwrap_or_default() << 10
}

/// libtorch allocates from glibc, and messages come from mimalloc. Left alone, mimalloc gives pages
/// back only during later allocations, which an idle server never makes.
pub fn trim() {
    // SAFETY: neither function has preconditions.
    unsafe {
        libc::malloc_trim(0);
        mimalloc::sys::mi_collect(true);
    }
}
