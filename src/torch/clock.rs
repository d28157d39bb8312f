//! What a step costs, and who else wants the cores.

use std::time::Duration;
use std::{env, fs};

/// The CPU time that the calling thread has had.
pub fn thread_time() -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: it writes only `time`.
    unsafe { libc::clock_gettime(libc::CLOCK_THREAD_CPUTIME_ID, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

/// How long some threads have run, and how long they were ready to but had no core.
#[derive(Debug, Clone, Copy, Default)]
pub struct CoreTime {
    pub ran: Duration,
    pub waited: Duration,
}

/// The total of the calling thread and its OpenMP threads, which inherit its name. `None` where the system does not say.
pub fn team_core_time() -> Option<CoreTime> {
    let name = fs::read("/proc/thread-self/comm").ok()?;
    let mut total = CoreTime::default();
    for thread in fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.path()) {
        if fs::read(thread.join("comm")).is_ok_and(|theirs| theirs == name) {
            let text = fs::read_to_string(thread.join("schedstat")).unwrap_or_default();
            let mut times = text.split(' ').map_while(|figure| figure.parse().ok()).map(Duration::from_nanos);
            total.ran += times.next().unwrap_or_default();
            total.waited += times.next().unwrap_or_default();
        }
    }
    (!total.ran.is_zero()).then_some(total)
}

/// Whether the user has said how OpenMP's threads wait. `env::var` would also see the default from environment.cpp.
pub fn spinning_is_set_by_user() -> bool {
    env::vars_os().any(|(name, _)| name == "GOMP_SPINCOUNT" || name == "OMP_WAIT_POLICY")
}
