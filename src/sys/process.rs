//! Loading code into this process, its threads' priority, and how processes end.

use std::error::Error;
use std::io::Write;
use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::ExitStatus;

use libloading::os::unix::{Library, RTLD_GLOBAL, RTLD_NOW};

/// Loads a shared library for good, and lets later ones use its symbols. The error is the dynamic linker's.
///
/// # Safety
/// The library's initialisers run, so it must be trusted.
pub unsafe fn load_library(path: &Path) -> Result<(), String> {
    // SAFETY: the caller's promise. It is never unloaded, so its finalisers do not matter.
    let library = unsafe { Library::open(Some(path), RTLD_NOW | RTLD_GLOBAL) };
    library.map(std::mem::forget).map_err(|error| error.source().unwrap_or(&error).to_string())
}

/// Ends the process without running libtorch's static destructors, which would free what a running step needs.
pub fn exit(code: u8) -> ! {
    _ = std::io::stdout().flush();
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code.into()) }
}

/// How a child process ended, as a phrase such as "crashed with signal 11 (SIGSEGV)".
pub fn describe_exit(status: ExitStatus) -> String {
    match status.signal() {
        Some(libc::SIGKILL) => "was killed, perhaps for lack of memory,".into(),
        Some(_) => format!("crashed with {}", status.to_string().replace("signal: ", "signal ")),
        None => format!("exited with {}", status.code().unwrap_or_default()),
    }
}

/// Makes the calling thread give way to the others when cores are short. It cannot be undone.
pub fn lower_thread_priority() {
    // SAFETY: `nice` has no preconditions. On Linux it affects only this thread, and a failure changes nothing.
    unsafe { libc::nice(10) };
}
