//! libtorch's own OpenMP threads, for work that happens during a step program's step.
//!
//! Threads of ours would have to share the cores with these, which spin between two operations.

use std::ffi::{CStr, c_void};
use std::mem::transmute;
use std::sync::LazyLock;

/// Looks a function up in the loaded libraries, skipping the binary's own. Null if there is none.
pub fn find(name: &CStr) -> *mut c_void {
    // SAFETY: `name` is a C string.
    unsafe { libc::dlsym(libc::RTLD_NEXT, name.as_ptr()) }
}

type Work<'a> = &'a (dyn Fn(usize, usize) + Sync);

struct OpenMp {
    parallel: unsafe extern "C" fn(extern "C" fn(&Work<'_>), &Work<'_>, u32, u32),
    most_threads: extern "C" fn() -> u32,
    threads: extern "C" fn() -> u32,
    thread: extern "C" fn() -> u32,
}

static OPENMP: LazyLock<Option<OpenMp>> = LazyLock::new(|| {
    let count = |name| {
        // SAFETY: each of these takes nothing and returns an int, and null is `None`.
        unsafe { transmute::<*mut c_void, Option<extern "C" fn() -> u32>>(find(name)) }
    };
    Some(OpenMp {
        // SAFETY: it takes a function, a pointer to pass it, a count of threads and flags.
        parallel: unsafe { transmute::<*mut c_void, Option<_>>(find(c"GOMP_parallel")) }?,
        most_threads: count(c"omp_get_max_threads")?,
        threads: count(c"omp_get_num_threads")?,
        thread: count(c"omp_get_thread_num")?,
    })
});

#[cfg(any(test, target_arch = "x86_64"))]
pub fn is_present() -> bool {
    OPENMP.is_some()
}

/// Calls `work(part, parts)` once for each `part` below `parts`. Work that `is_large` has a part for each of the
/// calling thread's OpenMP threads. Other work is one part, and runs on the calling thread.
pub fn share(is_large: bool, work: impl Fn(usize, usize) + Sync) {
    extern "C" fn part(work: &Work<'_>) {
        let openmp = OPENMP.as_ref().expect("it started this thread");
        work((openmp.thread)() as usize, (openmp.threads)() as usize);
    }
    // Always all the threads or just one, since OpenMP ends the threads that a team does not use.
    if is_large
        && let Some(openmp) = &*OPENMP
        && let threads @ 2.. = (openmp.most_threads)()
    {
        // SAFETY: `work` is `Sync`, and the call returns only when every thread has.
        unsafe { (openmp.parallel)(part, &(&work as Work<'_>), threads, 0) }
    } else {
        work(0, 1);
    }
}
