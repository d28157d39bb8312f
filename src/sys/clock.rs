//! How long threads have run, and how long they have waited for a core.

use std::fs;
use std::path::Path;
use std::time::Duration;

const THIS_THREAD: &str = "/proc/thread-self";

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

/// The calling thread's times. They are zero where the system does not say.
pub fn thread_core_time() -> CoreTime {
    core_time_of(Path::new(THIS_THREAD))
}

/// The total of the calling thread and its OpenMP threads, which inherit its name. `None` where the system does not say.
pub fn team_core_time() -> Option<CoreTime> {
    let name = fs::read(Path::new(THIS_THREAD).join("comm")).ok()?;
    let mut total = CoreTime::default();
    for thread in fs::read_dir("/proc/self/task").ok()?.flatten().map(|entry| entry.path()) {
        if fs::read(thread.join("comm")).is_ok_and(|theirs| theirs == name) {
            let CoreTime { ran, waited } = core_time_of(&thread);
            total.ran += ran;
            total.waited += waited;
        }
    }
    (!total.ran.is_zero()).then_some(total)
}

fn core_time_of(thread: &Path) -> CoreTime {
    let text = fs::read_to_string(thread.join("schedstat")).unwrap_or_default();
    let mut times = text.split(' ').map_while(|figure| figure.parse().ok()).map(Duration::from_nanos);
    CoreTime { ran: times.next().unwrap_or_default(), waited: times.next().unwrap_or_default() }
}
